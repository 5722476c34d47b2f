"""What host and agent agree on, beyond the shape of a frame.

The host asks and the agent answers, in any order. A request has an `id` and an `op`, which names
a method of `operations.Operations`. Its answer has that `id` and either `ok` or `refused`. Every
request is safe to repeat, since a save can break the connection at any time. One that would not be
safe by itself has a random `once`, and a repeat of it only gets the first answer. Any request
can bring the time, as `time_ns`, which saves a guest that has just woken a round trip.
"""

VSOCK_PORT = 1024

# Of each stream of a job, this much of the start and this much of the end are kept.
KEPT_HEAD_BYTES = 512 * 1024
KEPT_TAIL_BYTES = 512 * 1024

MAX_RUNNING_JOBS = 64
# Ended jobs whose processes live on, and whose output is still kept. That of any more is discarded.
MAX_LEFTOVERS = 16
MAX_SHELLS = 100
MAX_PENDING_STDIN_BYTES = 1024 * 1024
# Of each stream of a job that has readers. The job waits while this much is unread.
MAX_UNREAD_BYTES = 512 * 1024
# Of each stream, in one answer.
MAX_CHUNK_BYTES = 1024 * 1024
MAX_READERS = 32
# A reader that has said nothing for this long has left.
ATTACHMENT_LEASE_S = 120
# A job that is started without a reader loses no output to one that comes within this time.
FIRST_READER_WAIT_S = 30
# Linux passes at most 128 KiB in one argument or variable.
MAX_ARGUMENT_BYTES = 100_000
# For each MiB of memory. gVisor keeps 2 KiB of its own for each file, and 5 KiB during a save.
GVISOR_FILES_PER_MIB = 400
MAX_WATCHES = 32
MAX_WATCHED_DIRECTORIES = 20_000
# A watch that has not been read for this long makes way for a new one, if its place is needed.
WATCH_LEASE_S = 300
MAX_LISTED_PROCESSES = 10
MAX_EFFECT_LINES = 15
MAX_CHANGES_PER_ANSWER = 5000

MAX_CONTEXTS = 16
# A cell that is being stopped has this long to heed its interrupts. Then its context is killed.
INTERRUPT_GRACE_S = 4
# Of one line of a cell's events.
MAX_EVENT_BYTES = 8 * 1024 * 1024
# Of its last value, and of each part of its error, in the report of its end.
MAX_CELL_TEXT_CHARS = 16_000
# Of one cell for a model, and of those together, which is under the 5 MB that model APIs accept.
MAX_PICTURES = 8
MAX_PICTURE_BYTES = 3_500_000
PICTURE_CHUNK_BYTES = 512 * 1024

# The mark that every journal of changes has: the image, untouched.
ORIGIN = "origin"
# Of a file's signature. They count writes since the boot that left its size and time as they were.
WRITE_COUNT_BITS = 0xFF

# How the name of a file begins while it is being written.
UPLOAD_PREFIX = ".firecell-upload-"

# Every guest has the same addresses, so a copy of one needs no renumbering.
GUEST_ADDRESS = "100.127.255.2"
HOST_ADDRESS = "100.127.255.1"
PREFIX_LENGTH = 30
# At HOST_ADDRESS. The agent connects here, and sends a token, to let a connection in.
GATEWAY_PORT = 1024
TOKEN_BYTES = 16
# Stands for the host's loopback, on the ports that a run forwards.
FORWARD_ADDRESS = "100.127.255.5"

# Where the host's `GuestSetup` goes.
SETUP_DIRECTORY = "/run/firecell"
# Before a name in it, for a variable of every command instead of a file.
VARIABLE_MARK = "$"
# The same for one of the machine's own `env`, which also replaces the image's.
MACHINE_VARIABLE_MARK = "="
AUTHORITY_FILE = "ca.crt"
# Not a file, but the forwarded ports, joined by spaces.
FORWARDS = "forwards"
# The command line of a run that may delegate.
COMMAND_FILE = "firecell"
# bash and busybox, which need nothing of the image.
TOOLS = f"{SETUP_DIRECTORY}/bin"
# What an image may say of itself, in JSON: `env`, `cwd` and `systemd`.
IMAGE_SETTINGS = "/.firecell.json"
# For firecell's own commands, in which a profile's PATH or functions could replace any program.
NO_PROFILES = {"BASH_ENV": ""}

# What a kernel says when it is asked to restart, and not when it panics.
REBOOT_LINE = b"reboot: Restarting system"

USER_IDS = {"root": 0, "agent": 1000}
HOMES = {"root": "/root", "agent": "/home/agent"}


class RefusedError(Exception):
    """The agent cannot do what was asked. `reason` is a word that the host acts on."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail
