"""The one process that owns a home, and the socket through which every front reaches it."""
