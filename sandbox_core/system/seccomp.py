"""Programs for seccomp(2)."""

import struct

INSTRUCTION = struct.Struct("HBBI")
_FIRST_ARGUMENT_OFFSET = 16


def pretend_success(call: int, *, argument: int, value: int) -> bytes:
    """A filter by which that call, with that value in that argument, does nothing and returns 0."""
    instructions = (
        (0x20, 0, 0, 0),  # Load the number of the call.
        (0x15, 0, 3, call),  # Unless it is that one, allow.
        (0x20, 0, 0, _FIRST_ARGUMENT_OFFSET + 8 * argument),  # Load the argument.
        (0x15, 0, 1, value),  # Unless it is exactly that, allow.
        (0x06, 0, 0, 0x00050000),  # SECCOMP_RET_ERRNO with 0.
        (0x06, 0, 0, 0x7FFF0000),  # SECCOMP_RET_ALLOW.
    )
    return b"".join(INSTRUCTION.pack(*each) for each in instructions)
