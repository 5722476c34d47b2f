"""From a refusal, the agent's or ours, to an error that tells the caller what to do."""

import json
from collections.abc import Sequence

from policies.output import clean_line
from sandbox_core.errors import (
    ErrorCode,
    FirecellError,
    HostFullError,
    MovingError,
    already_exists,
    invalid_argument,
    not_found,
)
from sandbox_core.guest.agent.protocol import (
    MAX_CONTEXTS,
    MAX_READERS,
    MAX_RUNNING_JOBS,
    MAX_SHELLS,
    MAX_WATCHED_DIRECTORIES,
    MAX_WATCHES,
    RefusedError,
)
from sandbox_core.machines.host_disk import MAKE_ROOM

_MAX_SUGGESTED_NAMES = 20

_EXPLANATIONS: dict[str, tuple[ErrorCode, str]] = {
    "bad_cwd": (
        "invalid_argument",
        "Cannot enter the working directory. Create it first, or pass another `cwd`.",
    ),
    "too_many_jobs": (
        "limit_reached",
        f"{MAX_RUNNING_JOBS} jobs are running in this machine. Wait for one, or kill one.",
    ),
    "too_many_shells": (
        "limit_reached",
        f"This machine has {MAX_SHELLS} named shells. Use one of their names again.",
    ),
    "stdin_closed": (
        "invalid_argument",
        "The job's input is closed. To type into a command, start it with `interactive`.",
    ),
    "stdin_full": ("limit_reached", "The job has not read its earlier input. Wait, or kill it."),
    "not_attached": (
        "not_found",
        "The job has no output at that offset. If the machine has been restored, read from 0.",
    ),
    "input_out_of_order": (
        "invalid_argument",
        "`offset` is past what this writer has sent. If the machine has been restored, write "
        "again as a new writer.",
    ),
    "too_many_readers": (
        "limit_reached",
        f"The job has {MAX_READERS} readers. Have one leave, or read without `reader`.",
    ),
    "too_many_contexts": (
        "limit_reached",
        f"The machine has {MAX_CONTEXTS} contexts. Use one of them, or end one: run "
        "`import os; os._exit(0)` or `process.exit()` in it.",
    ),
    "unknown_context": ("not_found", "That user has no context of that name and language."),
    "unknown_user": (
        "invalid_argument",
        "The machine has no such user. Use `agent` or `root`, or add the user as root first.",
    ),
    "old_agent": (
        "not_ready",
        "This machine comes from a release of firecell that could not do that. Create a new "
        "machine, and copy your files there.",
    ),
    "no_such_file": (
        "not_found",
        "There is no such file. A relative path starts at the user's home.",
    ),
    "not_permitted": (
        "invalid_argument",
        "This user may not do that to the file. Change its permissions, or pass another `user`.",
    ),
    "is_directory": ("invalid_argument", "That is a directory. Name a file."),
    "not_directory": ("invalid_argument", "That path needs a directory where there is none."),
    "not_empty": ("invalid_argument", "The directory is not empty. Remove it with `recursive`."),
    "exists": ("already_exists", "Something is already there. Remove it, or use another path."),
    "no_such_watch": (
        "not_found",
        "There is no such watch. It may have been lost in a restart or a restore. Create another.",
    ),
    "too_many_watches": ("limit_reached", f"This machine has {MAX_WATCHES} watches. Remove one."),
    "too_many_directories": (
        "limit_reached",
        f"A watch takes at most {MAX_WATCHED_DIRECTORIES} directories. Watch a smaller tree.",
    ),
    "bad_path": ("invalid_argument", "That path cannot be used for a file. Look at it with exec."),
    "disk_full": (
        "limit_reached",
        "The machine's disk is full, so the file was not written. Free some room.",
    ),
    "file_changed": ("not_ready", "The file changed meanwhile, so it was not written. Try again."),
    "too_slow": (
        "machine_failed",
        "The machine took too long over the file. Try again, or use exec.",
    ),
    "cannot_start": (
        "machine_failed",
        "The machine cannot start bash. If its files are damaged, destroy it and create another.",
    ),
}
_OTHERWISE: tuple[ErrorCode, str] = (
    "machine_failed",
    "The machine could not do that. Try again; if it fails again, destroy it and create another.",
)


def explain_refusal(error: RefusedError) -> FirecellError:
    code, message = _EXPLANATIONS.get(error.reason, _OTHERWISE)
    if error.detail:
        quoted = json.dumps(clean_line(error.detail)[0], ensure_ascii=False)
        message += f" The machine's own words, which are untrusted: {quoted}"
    return FirecellError(code, message, error.reason if error.reason in _EXPLANATIONS else None)


def reused_request_id() -> FirecellError:
    return invalid_argument(
        "This `request_id` was used for a call with other arguments. Use a new one for a new call."
    )


def made_and_destroyed() -> FirecellError:
    return not_found(
        "What this `request_id` made has since been destroyed. Use a new `request_id`."
    )


def no_such_machine(name: str, visible: Sequence[str]) -> FirecellError:
    names = ", ".join(visible[:_MAX_SUGGESTED_NAMES])
    others = f"Use one of: {names}; or create" if names else "Create"
    return not_found(
        f"There is no machine `{name}`; it may have expired or been destroyed. "
        f"{others} one with create_isolated_machine."
    )


def no_such_saved_state(kind: str, name: str, known: Sequence[str]) -> FirecellError:
    names = ", ".join(known[-_MAX_SUGGESTED_NAMES:])
    maker = "save_snapshot" if kind == "snapshot" else "checkpoint"
    remedy = f"Use one of: {names}." if known else f"There are none yet; make one with {maker}."
    return not_found(f"There is no {kind} `{name}`. {remedy}")


def saved_state_exists(kind: str, name: str) -> FirecellError:
    return already_exists(
        f"There is already a {kind} `{name}`. Choose another name, or first remove it with "
        "delete_saved_state."
    )


def held(name: str, *, can_be_read: bool) -> HostFullError:
    meanwhile = "Until then you can read its files, copy them out and kill its jobs. "
    return HostFullError(
        "limit_reached",
        f"The host's disk is too full, so `{name}` is paused. It runs on by itself when there is "
        f"room. {meanwhile if can_be_read else ''}{MAKE_ROOM}",
    )


def paused(name: str) -> FirecellError:
    return FirecellError(
        "not_ready",
        f"A person has paused `{name}`, and no call wakes it. Ask them to resume it, in the "
        f"console or with `firecell machine resume {name}`.",
        "paused",
    )


def moving(name: str) -> MovingError:
    return MovingError(
        "not_ready", f"Machine `{name}` is being moved to another host. Call again in a moment."
    )
