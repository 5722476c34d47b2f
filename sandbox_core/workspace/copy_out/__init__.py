"""From a machine to the workspace."""
