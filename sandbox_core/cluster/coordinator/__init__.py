"""The `Host` that stands for all the nodes of a cluster."""
