"""What the daemon tells the launcher. Both import this, and the launcher little else."""

from typing import TypedDict

TAP = "tap0"
# Fixed, so that the neighbour cache in a restored guest is still right.
TAP_MAC = "02:fc:00:00:00:01"
GUEST_MAC = "02:fc:00:00:00:02"

# The program gets its standard streams, then these.
TAP_DESCRIPTOR = 3
EXTRA_DESCRIPTOR = 4

# The two orders. The first comes with a connection for the slot and one for the listeners; the
# second with a connection for the listeners and the pidfd of a guest's running process.
NEW_SLOT = b"n"
LISTEN_AGAIN = b"l"

MAX_MESSAGE_BYTES = 256 * 1024


class Bind(TypedDict):
    source: str
    target: str
    writable: bool


class Plan(TypedDict):
    argv: list[str]
    # Who may attach to the tap.
    uid: int
    # Whether to hand the tap over open, or leave it for the program to find by name.
    pass_tap: bool
    # A directory to cover with a tmpfs, and what to mount within it. Only the program sees them.
    stage: str
    binds: list[Bind]
    # Opened after those mounts, and left at its end.
    stdin: str
    # What the program can read from EXTRA_DESCRIPTOR, in hex.
    extra: str
    max_file_bytes: int
    # The files by which it joins its cgroups.
    cgroups: list[str]
