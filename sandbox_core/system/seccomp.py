"""Programs for seccomp(2)."""

import struct
from typing import NamedTuple

INSTRUCTION = struct.Struct("HBBI")
_FIRST_ARGUMENT_OFFSET = 16


class Call(NamedTuple):
    """A system call, when it has that value in that argument."""

    number: int
    argument: int
    value: int


def pretend_success(*calls: Call) -> bytes:
    """A filter by which those calls do nothing and return 0."""
    instructions = []
    for call in calls:
        instructions += [
            (0x20, 0, 0, 0),  # Load the number of the call.
            (0x15, 0, 3, call.number),  # Unless it is that one, go on to the next.
            (0x20, 0, 0, _FIRST_ARGUMENT_OFFSET + 8 * call.argument),  # Load the argument.
            (0x15, 0, 1, call.value),  # Unless it is exactly that, go on to the next.
            (0x06, 0, 0, 0x00050000),  # SECCOMP_RET_ERRNO with 0.
        ]
    instructions.append((0x06, 0, 0, 0x7FFF0000))  # SECCOMP_RET_ALLOW.
    return b"".join(INSTRUCTION.pack(*each) for each in instructions)
