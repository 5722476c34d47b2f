"""`firecell policy`. None of these commands starts the daemon."""
