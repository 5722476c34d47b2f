"""One knob that stretches every deadline on a VMM, a guest or the daemon.

Firecracker nested inside an emulator runs some hundred times slower than on hardware. Deadlines
that suit it would be useless elsewhere, so its test lane stretches them instead.
"""

import os

_SCALE = float(os.environ.get("FIRECELL_DEADLINE_SCALE", "1"))


def scaled(seconds: float) -> float:
    return seconds * _SCALE
