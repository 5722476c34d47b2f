"""What each tenant may do, has used, and has under way."""
