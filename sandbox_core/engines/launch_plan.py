"""What the daemon tells the launcher. Both import this, and the launcher little else."""

from typing import NotRequired, TypedDict

# The link to the guest, whether it is a tap or one end of a veth.
TAP = "tap0"
# Fixed, so that the neighbour cache in a restored guest is still right.
TAP_MAC = "02:fc:00:00:00:01"
GUEST_MAC = "02:fc:00:00:00:02"

# In a bundle, the directory that its plan's `stage` covers.
STAGE = "jail"
# In a root of its own, a program also has this, of which nothing is covered.
WHOLE_PROC = "/whole-proc"
# And this, a small tmpfs, where it can write even when the host's disk is full.
RUN = "/run"

# The program gets its standard streams, then these. With a veth, the first is instead the network
# namespace of the other end, which would otherwise have no process to keep it.
TAP_DESCRIPTOR = 3
EXTRA_DESCRIPTOR = 4

# The orders. One for a slot comes with a connection for the slot and one for the listeners. One to
# listen again comes with a connection for the listeners and the pidfd of a guest's running process.
TAP_SLOT = b"t"
VETH_SLOT = b"v"
LISTEN_AGAIN = {TAP_SLOT: b"T", VETH_SLOT: b"V"}

MAX_MESSAGE_BYTES = 256 * 1024


class Bind(TypedDict):
    source: str
    target: str
    writable: bool


class Served(TypedDict):
    """A layered file of a bundle, and where in its stage that is to look like a plain one."""

    source: str
    target: str
    # Whether the program maps it as a guest's memory.
    mapped: bool


class OwnRoot(TypedDict):
    """For a slot with a veth, whose program gets the stage as its root. Keys are paths in there."""

    programs: dict[str, str]
    texts: dict[str, str]
    # Named pipes, for its stdin and stdout.
    pipes: tuple[str, str]


class Plan(TypedDict):
    argv: list[str]
    # Who may attach to the tap.
    uid: int
    # Whether to hand the tap over open, or leave it for the program to find by name.
    pass_tap: bool
    # A directory to cover with a tmpfs, and what to mount within it. Only the program sees them.
    stage: str
    binds: list[Bind]
    served: NotRequired[list[Served]]
    # Opened after those mounts, and left at its end.
    stdin: str
    # A seccomp filter, in hex, for the program to read from EXTRA_DESCRIPTOR. In a root of its
    # own, it is installed already.
    extra: str
    max_file_bytes: int
    # The files by which it joins its cgroups.
    cgroups: list[str]
    root: NotRequired[OwnRoot]
