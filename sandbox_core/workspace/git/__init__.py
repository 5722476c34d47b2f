"""What a copy needs to know of git."""
