"""A daemon as a node of a cluster. Its store remains the truth for its machines."""
