"""A tenant's policy, as it is on disk now."""

from dataclasses import dataclass
from pathlib import Path

from policies import toml_file
from policies.names import LOCAL_TENANT
from policies.policy import Policy, resolve
from policies.toml_file import BadFileError, TomlFile
from sandbox_core.errors import FirecellError
from sandbox_core.home import Home


@dataclass(frozen=True)
class Current:
    # None if there is no file, which means the same as an empty one.
    content: bytes | None
    file: TomlFile
    policy: Policy

    @classmethod
    def of(cls, path: Path, content: bytes | None, tenant: str) -> "Current":
        """Raises BadFileError."""
        file = toml_file.parse(path, content or b"")
        return cls(content, file, resolve(file, local=tenant == LOCAL_TENANT))

    @property
    def extends(self) -> str:
        return str(self.file.table.get("extends", "standard"))

    @property
    def origin(self) -> str:
        if self.content is None:
            return f"the shipped standard, since there is no {self.file.path}"
        return f"{self.file.path}, which extends {self.extends}"


def read_current(home: Home, tenant: str) -> Current:
    path = home.policy(tenant)
    try:
        return Current.of(path, toml_file.read_if_present(path), tenant)
    except BadFileError as error:
        raise FirecellError(
            "not_ready", f"{error} Until then, a running daemon keeps to its last good policy."
        ) from None
