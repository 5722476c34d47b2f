"""Preparing a host: its packages, Firecracker, and a diagnosis of what is wrong."""
