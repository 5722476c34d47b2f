"""A virtual machine's disk and memory, stored so that a save costs only what has changed.

docs/storage.md has the format. The launcher imports this package, so it imports little else.
"""
