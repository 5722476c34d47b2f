"""Machines: from a template to a named guest that runs jobs, and back to nothing."""
