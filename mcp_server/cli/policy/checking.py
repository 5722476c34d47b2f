"""`firecell policy check`."""

import difflib
import json
import os
import ssl
import sys
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from policies.edits import check_edit
from policies.names import LOCAL_TENANT
from policies.network import advice
from policies.network.tables import mistake
from policies.policy import Version
from policies.toml_file import BadFileError, TomlFile
from sandbox_core.credentials import catalogue
from sandbox_core.home import Home
from sandbox_core.tenants.policy_file import PolicyFile, load_policy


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


def check_file(home: Home, path: Path, tenant: str, *, as_json: bool) -> bool:
    try:
        policy = read_checked(path, tenant).policy
        if os.path.realpath(path) == os.path.realpath(home.policy(tenant)):
            PolicyFile(home, tenant).check()
    except BadFileError as error:
        if as_json:
            place = {"line": error.line, "key": error.key or None}
            print(json.dumps({"ok": False, **place, "error": str(error)}))
        else:
            print(f"firecell: {error}", file=sys.stderr)
        return False
    warnings = list(advice.warnings(policy))
    if as_json:
        resolved = policy.model_dump(mode="json")
        print(json.dumps({"ok": True, "warnings": warnings, "policy": resolved}))
    else:
        print(f"{path} is valid.", *(f"warning: {each}" for each in warnings), sep="\n")
    return True
