"""What a guest boots from, built on this host and kept in the cache."""
