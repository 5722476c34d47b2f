"""Reading, writing and editing one file."""

from policies import output
from sandbox_core.api import files as api
from sandbox_core.api.paths import ListDirectory
from sandbox_core.daemon.call import Call, handlers
from sandbox_core.errors import invalid_argument
from sandbox_core.guest.agent.protocol import RefusedError
from sandbox_core.machines.guest_files import GuestFiles, Window
from sandbox_core.machines.sanitizing import sanitize_in_thread

_WINDOW_BYTES = 64 * 1024
_MAX_ENTRIES = 500
_MAX_ENTRIES_CHARS = 10_000
_MAX_NAME_CHARS = 255


@handlers.add
async def read_file(call: Call, request: api.ReadFile) -> api.FileText:
    machine = await call.use(request.machine, request.user)
    files = GuestFiles(machine.supervisor, request.user)
    skip_lines = (request.start_line or 1) - 1
    secrets = list(machine.lifecycle.secrets)
    try:
        offset_bytes = request.offset_bytes or 0
        window = await files.read(request.path, offset_bytes, _WINDOW_BYTES, skip_lines)
    except RefusedError as error:
        if error.reason != "is_directory":
            raise
        return await _as_entries(files, request, secrets)
    notes = []
    if window.offset_bytes == 0 and output.looks_like_image(window.data):
        if image := await _as_image(files, request.path, window):
            return image
        notes.append(
            "This is not shown as an image, which must be a whole PNG or JPEG of at most "
            f"{api.MAX_IMAGE_BYTES} bytes and 8000 pixels a side."
        )
    if not window.data and window.size_bytes:
        notes.append("The file ends before that point.")
    at_end = len(window.data) < _WINDOW_BYTES
    before = b""
    if secrets and request.offset_bytes:  # It may lie in the middle of one.
        start = max(0, window.offset_bytes - _WINDOW_BYTES)
        before = (await files.read(request.path, start, window.offset_bytes - start)).data
    page = await sanitize_in_thread(
        lambda: output.show_file(
            window.data,
            at_start=window.offset_bytes == 0,
            at_end=at_end,
            max_lines=request.max_lines,
            secrets=secrets,
            before=before,
        )
    )
    more = not at_end or page.consumed_bytes < len(window.data)
    at_line_start = window.data[: page.consumed_bytes].endswith(b"\n") and not request.offset_bytes
    return api.FileText(
        text=page.text,
        # Files in /proc claim to be empty.
        size_bytes=window.size_bytes
        or (window.offset_bytes + len(window.data) if window.data else 0),
        sanitized=page.report.as_dict(),
        next_offset_bytes=window.offset_bytes + page.consumed_bytes if more else None,
        next_line=skip_lines + 1 + page.lines if more and at_line_start else None,
        notes=notes,
    )


async def _as_entries(files: GuestFiles, request: api.ReadFile, secrets: list[str]) -> api.FileText:
    first_line = request.start_line or 1
    limit = min(request.max_lines or _MAX_ENTRIES, _MAX_ENTRIES)
    where = request.model_dump(include={"machine", "path", "user"})
    listing = ListDirectory(**where, offset=first_line - 1, limit=limit)
    page = await files.carry_out(listing, once=False)

    def show() -> api.FileText:
        entries, report, room_chars = list[str](), output.Report(), _MAX_ENTRIES_CHARS
        for each in page.entries[:limit]:
            name, found = output.clean_line(each.name, _MAX_NAME_CHARS, secrets=secrets)
            if (room_chars := room_chars - len(name)) < 0:
                break
            entries.append(f"{name}/" if each.kind == "directory" else name)
            report += found
        more = page.next_offset is not None or len(entries) < len(page.entries)
        return api.FileText(
            text="",
            size_bytes=0,
            sanitized=report.as_dict(),
            entries=entries,
            next_line=first_line + len(entries) if more else None,
        )

    return await sanitize_in_thread(show)


async def _as_image(files: GuestFiles, path: str, start: Window) -> api.FileText | None:
    if start.size_bytes > api.MAX_IMAGE_BYTES:
        return None
    data = (await files.read_whole(path, api.MAX_IMAGE_BYTES)).data
    media_type = await sanitize_in_thread(output.image_type, data)
    if media_type is None:
        return None
    return api.FileText(
        text="", size_bytes=len(data), sanitized={}, media_type=media_type, image=data
    )


@handlers.add
async def write_file(call: Call, request: api.WriteFile) -> api.FileSize:
    content = request.content()
    machine = await call.use(request.machine, request.user)
    with machine.jobs.outside_rollback():
        await GuestFiles(machine.supervisor, request.user).write(request.path, content)
    return api.FileSize(size_bytes=len(content))


@handlers.add
async def edit_file(call: Call, request: api.EditFile) -> api.FileSize:
    machine = await call.use(request.machine, request.user)
    files = GuestFiles(machine.supervisor, request.user)
    # Edits that a model sends together take turns, so that none is refused because of another.
    async with machine.editing:
        before = await files.read_whole(request.path, api.MAX_FILE_BYTES)
        try:
            after = await sanitize_in_thread(
                output.apply_edit, before.data, request.old, request.new
            )
        except output.EditError as error:
            raise invalid_argument(str(error)) from None
        with machine.jobs.outside_rollback():
            await files.write(request.path, after, before.version)
    return api.FileSize(size_bytes=len(after))
