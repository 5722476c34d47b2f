"""What copies have recorded about a machine's files. Everything here blocks.

It is a file of the bundle, so it goes back with the files that it describes when a machine is
restored. Bundles share it by hard link, so it is only ever replaced.
"""

import json
from collections.abc import Mapping

from sandbox_core.api.trees import MAX_BASELINE_BYTES
from sandbox_core.errors import FirecellError
from sandbox_core.vmm.bundle import BASELINE, Bundle


def read(bundle: Bundle) -> dict[str, str]:
    try:
        return dict(json.loads((bundle / BASELINE).read_bytes()))
    except FileNotFoundError:
        return {}


def update(bundle: Bundle, changes: Mapping[str, str | None]) -> None:
    records = {
        key: value for key, value in {**read(bundle), **changes}.items() if value is not None
    }
    content = json.dumps(records, separators=(",", ":")).encode()
    if len(content) > MAX_BASELINE_BYTES:
        raise FirecellError(
            "limit_reached",
            "Too many files have been copied for this machine to keep track of. Copy fewer, by "
            "`exclude`, or use another machine.",
        )
    draft = bundle / f"{BASELINE}.draft"
    draft.write_bytes(content)
    draft.replace(bundle / BASELINE)
