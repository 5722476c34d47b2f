"""Changing files that people also edit, so that their comments and settings stay."""
