"""What copies have recorded for a machine. Everything here blocks.

Both records are files of the bundle. Bundles share them by hard link, so they are only ever
replaced.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from sandbox_core.api.trees import MAX_BASELINE_BYTES
from sandbox_core.errors import FirecellError


def read(file: Path) -> dict[str, str]:
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        return {}


def update(file: Path, changes: Mapping[str, str | None]) -> None:
    if not changes:
        return
    records = {key: value for key, value in {**read(file), **changes}.items() if value is not None}
    content = json.dumps(records, separators=(",", ":")).encode()
    if len(content) > MAX_BASELINE_BYTES:
        raise FirecellError(
            "limit_reached",
            "Too many files have been copied for this machine to keep track of. Copy fewer, by "
            "`exclude`, or use another machine.",
        )
    draft = file.with_suffix(".draft")
    try:
        with draft.open("wb") as written:
            written.write(content)
            written.flush()
            os.fsync(written.fileno())  # Or a power cut could leave the name on an empty file.
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
