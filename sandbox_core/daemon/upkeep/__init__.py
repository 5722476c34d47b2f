"""What the daemon does unasked, again and again."""
