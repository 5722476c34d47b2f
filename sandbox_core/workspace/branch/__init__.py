"""Bringing a machine's commits out, as a branch of a repository on the host or as a bundle."""
