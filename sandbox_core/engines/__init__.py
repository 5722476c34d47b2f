"""The programs that run guests, Firecracker and QEMU, and the jail around each."""
