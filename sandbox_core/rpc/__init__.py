"""The socket through which every client reaches the daemon: both of its ends."""
