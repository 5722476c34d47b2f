"""Machines: their states, their jobs, their saved states and where new ones come from."""
