"""Copies of a tree as a tar stream, for callers that have no workspace."""
