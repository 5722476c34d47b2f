"""The names of a virtual machine's files in its bundle.

A saved bundle has `memory`, `state` and `disk` from one instant. In a live one, the VMM maps
`memory` copy-on-write and writes only to `disk`. Those two are mostly kept in layers.
"""

KERNEL = "kernel"
INITRAMFS = "initramfs"
MEMORY = "memory"
STATE = "state"
DISK = "disk.img"
LAYERED = (MEMORY, DISK)
# In the order in which the guest finds them, from /dev/vda on.
DISKS = ("runtime.img", "agent.img", "image.img", DISK)
BOOT_FILES = (KERNEL, INITRAMFS, *DISKS[:-1])
# Where a VMM writes when it is saved. It cannot make or replace a file that the daemon reads.
NEW_MEMORY = "new-memory"
NEW_STATE = "new-state"
