"""The daemon's own settings: `config.toml` in the home, read when the daemon starts."""

import os
import re
from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from policies import toml_file
from policies.network.path_tokens import tokens_in
from policies.network.tables import AbsolutePath, mistake
from sandbox_core.errors import not_ready
from sandbox_core.home import Home
from sandbox_core.system.addresses import Address
from sandbox_core.system.toml_files import read_if_present

BackendChoice = Literal["auto", "firecracker", "gvisor", "qemu"]

_URL = r"^https?://\S+$"


def _domain(text: str) -> str:
    domain = text.lower().removeprefix("*.")
    if not re.fullmatch(r"([a-z0-9]([a-z0-9-]*[a-z0-9])?\.)+[a-z][a-z0-9-]*", domain):
        raise mistake("is not a domain", "Write one such as apps.example.com")
    return domain


def _has_no_secret(mirror: str) -> str:
    """Its address is written into the image, where every tenant's guests can read it."""
    if "@" in mirror or "?" in mirror or tokens_in(urlsplit(mirror).path):
        raise mistake(
            "seems to hold a login or a token, which every machine could read in its image",
            "Give a mirror whose address has none, and keep its login in apt's auth.conf",
        )
    return mirror


class IngressSite(BaseModel):
    """Where exposed ports are served, if not on this host's loopback."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    domain: Annotated[str, AfterValidator(_domain)]
    listen: Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))]
    # Without these, something in front of `listen` must add TLS.
    tls_cert: AbsolutePath | None = None
    tls_key: AbsolutePath | None = None
    url_port: int | None = Field(None, ge=1, le=65535)

    @model_validator(mode="after")
    def _has_both_halves(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise mistake("has only one of tls_cert and tls_key", "Give both, or neither")
        return self


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    backend: BackendChoice = "auto"
    pool_size: int = Field(2, ge=0, le=64)
    debian_mirror: Annotated[str, Field(pattern=_URL), AfterValidator(_has_no_secret)] | None = None
    # Each of these, if set, replaces what the host's own settings say. They may hold passwords.
    pip_index: str | None = Field(None, pattern=_URL, repr=False)
    npm_registry: str | None = Field(None, pattern=_URL, repr=False)
    cargo_index: str | None = Field(None, pattern=r"^(sparse\+)?https?://\S+$", repr=False)
    go_proxy: str | None = Field(None, pattern=_URL, repr=False)
    maven_repository: str | None = Field(None, pattern=_URL, repr=False)
    docker_registry: str | None = Field(None, pattern=_URL, repr=False)
    huggingface_endpoint: str | None = Field(None, pattern=_URL, repr=False)
    # Empty for none.
    upstream_proxy: str | None = Field(None, pattern=f"^$|{_URL}", repr=False)
    no_proxy: str | None = None
    firecracker_directory: AbsolutePath | None = None
    unsafe_allow_old_firecracker: bool = False
    diff_snapshots: bool = True
    gvisor_directory: AbsolutePath | None = None
    # None is a multiple of this host's memory.
    max_awake_memory_mib: int | None = Field(None, ge=0)
    min_free_memory_mib: int = Field(256, ge=0)
    min_free_disk_mib: int = Field(256, ge=0)
    # For each VMM. 0 is no limit.
    disk_mib_per_s: int = Field(500, ge=0, le=10**6)
    audit_retention_days: int = Field(90, ge=1, le=36500)
    audit_max_mib: int = Field(10240, ge=16)
    ingress: IngressSite | None = None
    # Where this daemon listens once it is a node of a cluster. 0 is any, and then the same again.
    cluster_port: int = Field(0, ge=0, le=65535)


STARTER_FILE = """\
# Settings of the firecell daemon. After a change, run `firecell daemon stop`: the next call
# starts it again. What machines may do is set in policy.toml, beside this file.

# backend = "auto"    # or "firecracker", "gvisor" or "qemu"
# pool_size = 2       # unused machines kept ready, for each size in recent use
# debian_mirror = "https://mirror.example.com/debian"
"""


def load_config(home: Home) -> Config:
    """Blocks. FIRECELL_BACKEND, if set, overrides the file."""
    try:
        content = read_if_present(home.config)
        config = toml_file.parse(home.config, content or b"").validate(Config)
    except toml_file.BadFileError as error:
        raise not_ready(str(error)) from error
    backend = os.environ.get("FIRECELL_BACKEND")
    if not backend:
        return config
    if backend not in get_args(BackendChoice):
        raise not_ready(f"FIRECELL_BACKEND is {backend!r}. Use auto, firecracker, gvisor or qemu.")
    return config.model_copy(update={"backend": backend})
