"""The daemon's own settings: `config.toml` in the home, read when the daemon starts."""

import os
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, field_validator

from policies import toml_file
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home

BackendChoice = Literal["auto", "firecracker", "qemu"]

_URL = r"^https?://\S+$"


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    backend: BackendChoice = "auto"
    pool_size: int = Field(2, ge=0, le=64)
    # No user or password: the address is written into the image, where guests can read it.
    debian_mirror: str | None = Field(None, pattern=r"^https?://[^\s@]+$")
    # Each of these, if set, replaces what the host's own settings say. They may hold passwords.
    pip_index: str | None = Field(None, pattern=_URL, repr=False)
    npm_registry: str | None = Field(None, pattern=_URL, repr=False)
    # Empty for none.
    upstream_proxy: str | None = Field(None, pattern=f"^$|{_URL}", repr=False)
    no_proxy: str | None = None
    firecracker_directory: Path | None = None
    unsafe_allow_old_firecracker: bool = False
    diff_snapshots: bool = True

    @field_validator("firecracker_directory")
    @classmethod
    def _is_absolute(cls, path: Path | None) -> Path | None:
        if path is not None and not path.is_absolute():
            raise ValueError("must be an absolute path")
        return path


STARTER_FILE = """\
# Settings of the firecell daemon. After a change, run `firecell daemon stop`: the next call
# starts it again. What machines may do is set in policy.toml, beside this file.

# backend = "auto"    # or "firecracker", or "qemu"
# pool_size = 2       # unused machines kept ready, for each size in recent use
# debian_mirror = "https://mirror.example.com/debian"
"""


def load_config(home: Home) -> Config:
    """Blocks. FIRECELL_BACKEND, if set, overrides the file."""
    try:
        content = toml_file.read_if_present(home.config)
        config = toml_file.parse(home.config, content or b"").validate(Config)
    except toml_file.BadFileError as error:
        raise FirecellError("not_ready", str(error)) from error
    backend = os.environ.get("FIRECELL_BACKEND")
    if not backend:
        return config
    if backend not in get_args(BackendChoice):
        raise FirecellError(
            "not_ready", f"FIRECELL_BACKEND is {backend!r}. Use auto, firecracker or qemu."
        )
    return config.model_copy(update={"backend": backend})
