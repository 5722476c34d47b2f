"""`firecell image`. `keeping` has the group of commands, and `making` adds to it."""
