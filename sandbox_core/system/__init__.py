"""Thin wrappers over Linux. Nothing here knows what a machine is."""
