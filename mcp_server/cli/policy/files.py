"""Reading, checking and writing a tenant's policy file."""

import difflib
import os
import ssl
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from mcp_server.cli.editing.files import replace_file
from policies.edits import check_edit
from policies.names import LOCAL_TENANT
from policies.network.tables import mistake
from policies.policy import Version
from policies.toml_file import BadFileError, TomlFile
from sandbox_core.credentials import catalogue
from sandbox_core.errors import FirecellError, not_ready
from sandbox_core.home import Home
from sandbox_core.system.files import sync_path
from sandbox_core.tenants.policy_file import PolicyFile, load_policy


def read_current(home: Home, tenant: str) -> Version:
    """Raises FirecellError unless it is the file itself that is in force."""
    file = PolicyFile(home, tenant)
    try:
        return file.check()
    except BadFileError as error:
        kept = f" Until then its last good version applies, which is kept in {file.copy}."
        has_copy = file.copy.exists() and file.copy.stat().st_size
        raise not_ready(f"{error}{kept if has_copy else ''}") from None


def write_policy(path: Path, content: bytes) -> None:
    replace_file(path, content)
    sync_path(path.resolve().parent)


def cannot_write(path: Path, error: OSError) -> FirecellError:
    return not_ready(
        f"Cannot write {path}: {error.strerror}. Run this as a user who may write the file and "
        "its directory."
    )


def origin_of(version: Version) -> str:
    if version.content is None:
        return f"the shipped standard, since there is no {version.file.path}"
    return f"{version.file.path}, which extends {version.extends}"


def _holds_certificates(path: Path) -> Path:
    # Opening a pipe would wait for ever.
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise mistake("is not a file that can be read", "Check the path and its permissions")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cafile=path)
        count = context.cert_store_stats()["x509"]
    except OSError:
        count = 0
    if not count:
        raise mistake(
            "cannot be loaded as certificates",
            "Give a PEM file; `openssl x509 -inform der` converts a binary one",
        )
    return path


class _Upstream(BaseModel):
    ca_file: Annotated[Path, AfterValidator(_holds_certificates)] | None = None


def _is_installed(provider: str) -> str:
    if provider not in (installed := catalogue.installed()):
        close = difflib.get_close_matches(provider, installed, n=1) or installed
        raise mistake(
            "is not installed",
            f"Use {' or '.join(close)}, or install its package into firecell's environment",
        )
    return provider


class _Credential(BaseModel):
    provider: Annotated[str, AfterValidator(_is_installed)]


class _OnThisHost(BaseModel):
    """A model, so that a mistake is traced to its line like any other."""

    upstream: _Upstream | None = None
    credentials: dict[str, _Credential] = {}


def check_on_this_host(file: TomlFile) -> None:
    """For a valid policy. Raises BadFileError if it names an unusable file or provider."""
    file.validate(_OnThisHost)


def read_checked(path: Path, tenant: str) -> Version:
    """Raises BadFileError unless the file could be put in force on this host."""
    version = load_policy(path, local=tenant == LOCAL_TENANT)
    check_edit(version, None)
    check_on_this_host(version.file)
    return version
