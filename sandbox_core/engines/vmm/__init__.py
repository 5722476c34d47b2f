"""The engines that run a virtual machine, Firecracker and QEMU, and what the two share."""
