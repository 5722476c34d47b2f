"""Secrets that are leased to one job, and that a guest knows only by a placeholder."""
