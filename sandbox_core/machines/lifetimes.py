"""When a machine expires, and what its user is told of that."""

import math
from datetime import UTC, datetime

from sandbox_core.store.tables import MachineRow

NEVER = math.inf
WARNING_S = 600


def shown(expires_at: float) -> datetime | None:
    return None if expires_at == NEVER else datetime.fromtimestamp(int(expires_at), UTC)


def shown_birth(created_at: float) -> datetime:
    """To the millisecond, since programs sort machines by it."""
    return datetime.fromtimestamp(round(created_at, 3), UTC)


def warnings(row: MachineRow, now: float) -> list[str]:
    left_s = row.expires_at - now
    if left_s > WARNING_S:
        return []
    return [
        f"`{row.name}` expires in {max(0, left_s):.0f} s, and is then destroyed with its files. "
        "Call extend_machine, or copy out what you need."
    ]


def kept_for_its_work(row: MachineRow) -> str:
    return (
        f"`{row.name}` has expired and reaches nothing. It is kept until the work of its run has "
        "been brought out, or the run is removed. See `firecell runs`."
    )
