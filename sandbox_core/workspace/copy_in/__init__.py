"""From the workspace to a machine."""
