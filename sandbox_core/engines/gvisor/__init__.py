"""The gVisor engine, whose guests run on a kernel in user space and need no KVM."""
