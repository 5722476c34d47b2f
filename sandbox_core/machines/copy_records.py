"""What copies have recorded for a machine. Everything here blocks.

Both records are files of the bundle. Bundles share them by hard link, so they are only ever
replaced.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from sandbox_core.api.trees import CopyRecords
from sandbox_core.engines.bundle import COPY_RECORDS, DELIVERIES, Bundle
from sandbox_core.errors import limit_reached

_MAX_FILE_BYTES = 16 * 1024 * 1024
_Changes = Mapping[str, str | None]


def read(bundle: Bundle) -> CopyRecords:
    return CopyRecords(records=_read(bundle / COPY_RECORDS), deliveries=_read(bundle / DELIVERIES))


def update(bundle: Bundle, records: _Changes, deliveries: _Changes) -> None:
    _update(bundle / DELIVERIES, deliveries)
    _update(bundle / COPY_RECORDS, records)


def _read(file: Path) -> dict[str, str]:
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        return {}


def _update(file: Path, changes: _Changes) -> None:
    if not changes:
        return
    kept = {key: value for key, value in {**_read(file), **changes}.items() if value is not None}
    content = json.dumps(kept, separators=(",", ":")).encode()
    if len(content) > _MAX_FILE_BYTES:
        raise limit_reached(
            "Too many files have been copied for this machine to keep track of. Copy fewer, by "
            "`exclude`, or use another machine."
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
