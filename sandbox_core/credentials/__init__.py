"""Secrets that are lent to one job, and that a guest knows only by a placeholder."""
