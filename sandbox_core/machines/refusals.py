"""From an agent's refusal to an error that tells the caller what to do."""

from policies.output import clean_line
from sandbox_core.errors import ErrorCode, FirecellError
from sandbox_core.guest.agent.protocol import MAX_RUNNING_JOBS, RefusedError

_EXPLANATIONS: dict[str, tuple[ErrorCode, str]] = {
    "bad_cwd": ("invalid_argument", "Cannot enter `cwd`. Create it first, or leave `cwd` out."),
    "too_many_jobs": (
        "limit_reached",
        f"{MAX_RUNNING_JOBS} jobs are running in this machine. Wait for one to end.",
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
        message += f" The machine's own words, which are untrusted: {clean_line(error.detail)[0]}"
    return FirecellError(code, message)
