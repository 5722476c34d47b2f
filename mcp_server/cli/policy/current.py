"""A tenant's policy, as it is on disk now."""

from pathlib import Path

from mcp_server.cli.editing.files import replace_file
from policies.policy import Version
from policies.toml_file import BadFileError
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home
from sandbox_core.system.files import sync_path
from sandbox_core.tenants.policy_file import PolicyFile


def read_current(home: Home, tenant: str) -> Version:
    """Raises FirecellError unless it is the file itself that is in force."""
    file = PolicyFile(home, tenant)
    try:
        return file.check()
    except BadFileError as error:
        kept = f" Until then its last good version applies, which is kept in {file.copy}."
        has_copy = file.copy.exists() and file.copy.stat().st_size
        raise FirecellError("not_ready", f"{error}{kept if has_copy else ''}") from None


def write_policy(path: Path, content: bytes) -> None:
    replace_file(path, content)
    sync_path(path.resolve().parent)


def cannot_write(path: Path, error: OSError) -> FirecellError:
    return FirecellError(
        "not_ready",
        f"Cannot write {path}: {error.strerror}. Run this as a user who may write the file and "
        "its directory.",
    )


def origin_of(version: Version) -> str:
    if version.content is None:
        return f"the shipped standard, since there is no {version.file.path}"
    return f"{version.file.path}, which extends {version.extends}"
