"""The names of a gVisor guest's files in its bundle. gVisor chooses those that it saves.

A save has two parts. Only the release that saved the processes can load them, but any later one
can load the files. In a live bundle the contents of the guest's files are in `FILESTORE`, and
their names are in gVisor's memory, so they last only as long as its process.
"""

RUNTIME = "runtime.erofs"
AGENT = "agent.erofs"
IMAGE = "image.erofs"
BOOT_FILES = (RUNTIME, AGENT, IMAGE)

SAVED_PROCESSES = ("checkpoint.img", "pages.img", "pages_meta.img")
FILES_PREFIX = "fs"
SAVED_FILES = tuple(
    f"{FILES_PREFIX}_{name}"
    for name in ("fscheckpoint.pb", "multitar.img", "pages.img", "pages_meta.img")
)
SAVED_CONTENTS = f"{FILES_PREFIX}_pages.img"
SAVED = (*SAVED_PROCESSES, *SAVED_FILES)

CONTAINER = "guest"
# runsc writes each save here. The sandbox itself cannot see it.
WORK = "work"
FILESTORE = f"{WORK}/.gvisor.filestore.{CONTAINER}"
# Named pipes, which are the agent's stdin and stdout.
TO_AGENT = "to-agent"
FROM_AGENT = "from-agent"
