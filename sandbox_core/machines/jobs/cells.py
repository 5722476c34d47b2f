"""What a cell's result has beyond a command's, made fit for a model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from policies.output import Report, clean_line, image_type, show_text
from sandbox_core.api.jobs import CellError, Picture
from sandbox_core.errors import FirecellError
from sandbox_core.guest.agent.protocol import MAX_PICTURE_BYTES, MAX_PICTURES, RefusedError
from sandbox_core.guest.client import Agent, CellEnd
from sandbox_core.machines.sanitizing import sanitize_in_thread
from sandbox_core.machines.supervisor import Supervisor

_RESULT_CHARS = 5000
_TRACEBACK_CHARS = 3000
_ERROR_VALUE_CHARS = 500
_ERROR_NAME_CHARS = 80

_LOST = (
    "The context was LOST, with its variables: its process has ended, or was killed because the "
    "cell could not be interrupted. Files are kept, and the next cell starts afresh."
)
_WAS_LOST = "The context's process had ended since the last cell, so this one began with no state."
_NEVER_RAN = "This cell did not run."
_NO_MODULE = (
    'To get a module, allow the egress ["@pip"] and run `!pip install NAME`. The image `data` has '
    "those for analysis and plots."
)
_REDECLARED = "A later cell can declare a name again only with the same keyword as before."
_LEFT_OUT = (
    f"Some images are not shown. A cell can show {MAX_PICTURES} whole PNGs or JPEGs, of "
    f"{MAX_PICTURE_BYTES} bytes together and at most 8000 pixels a side."
)
_GONE = "The machine no longer has this cell's images."


def text_size_chars(cell: CellEnd) -> int:
    return len(cell.result or "") + sum(len(text) for _, text in cell.error or ())


def show_cell(cell: CellEnd, secrets: Sequence[str]) -> tuple[dict[str, Any], list[str], Report]:
    """The fields and the notes for its result."""
    reports = []

    def shown(cleaned: tuple[str, Report]) -> str:
        reports.append(cleaned[1])
        return cleaned[0]

    fields: dict[str, Any] = {
        "execution_count": cell.execution_count,
        "context_lost": cell.context_lost or cell.context_was_lost,
    }
    if cell.result is not None:
        fields["result"] = shown(show_text(cell.result, _RESULT_CHARS, secrets))
    if (error := cell.error) is not None:
        fields["error"] = CellError(
            name=shown(clean_line(error.name, _ERROR_NAME_CHARS, secrets=secrets)),
            value=shown(show_text(error.value, _ERROR_VALUE_CHARS, secrets)),
            traceback=shown(show_text(error.traceback, _TRACEBACK_CHARS, secrets)),
        )
    notes = {
        _WAS_LOST: cell.context_was_lost,
        _NEVER_RAN: cell.execution_count is None,
        _LOST: cell.context_lost and cell.execution_count is not None,
        _NO_MODULE: error is not None and error.name == "ModuleNotFoundError",
        _REDECLARED: error is not None and error.value.endswith("has already been declared"),
    }
    return fields, [note for note, applies in notes.items() if applies], Report.total(reports)


async def fetch_pictures(
    supervisor: Supervisor, job: str, cell: CellEnd
) -> tuple[list[Picture], list[str]]:
    """Those that are well formed, and notes on the rest. They are never stored."""

    async def fetch(index: int, size_bytes: int, agent: Agent) -> bytes:
        return await agent.read_picture(job, index, size_bytes)

    pictures = []
    for index, size_bytes in enumerate(cell.picture_sizes):
        try:
            data = await supervisor.ask(partial(fetch, index, size_bytes), while_held=True)
        except (RefusedError, FirecellError):
            return [], [_GONE]
        if (media_type := await sanitize_in_thread(image_type, data)) is not None:
            pictures.append(Picture(media_type=media_type, data=data))
    is_all = len(pictures) == len(cell.picture_sizes) + cell.pictures_left_out
    return pictures, [] if is_all else [_LEFT_OUT]
