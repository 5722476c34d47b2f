"""A tenant's policy: a file laid over a shipped policy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

from policies.credentials.providers import Credentials
from policies.limits import Limits
from policies.network.allowlist import check_preset
from policies.network.hosts import BadHostError
from policies.network.own_presets import OwnPresets
from policies.network.presets import PRESET_NAMES, Presets
from policies.network.tables import Egress, Ingress, Networks, Upstream
from policies.toml_file import Table, TomlFile

ShippedName = Literal["locked", "standard", "open"]
SHIPPED_NAMES: tuple[str, ...] = get_args(ShippedName)

# Another tenant's user is not the operator, and is not at this host's loopback.
_UNLESS_LOCAL: Table = {
    "egress": {"ask": False},
    "ingress": {"allow": False},
    "upstream": {"mirror_logins": []},
}


class Policy(BaseModel):
    """The operator's ceiling. A new table is a field here and its values in `standard.toml`."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    limits: Limits
    egress: Egress
    ingress: Ingress
    networks: Networks
    upstream: Upstream
    credentials: Credentials
    presets: OwnPresets

    @property
    def preset_names(self) -> tuple[str, ...]:
        return (*PRESET_NAMES, *(f"@{name}" for name in self.presets))

    def with_own_presets(self, of_host: Presets) -> Presets:
        return {**of_host, **{f"@{name}": own.sources for name, own in self.presets.items()}}


class _Header(BaseModel):
    """What must be known of a file before the rest of it can be judged."""

    extends: ShippedName = "standard"


class _Document(_Header, Policy):
    """Every key that a file may hold."""


@dataclass(frozen=True)
class Version:
    """A policy file as it was at one moment, and the policy that it comes to."""

    # None if there was no file.
    content: bytes | None
    file: TomlFile
    policy: Policy

    @property
    def is_blank(self) -> bool:
        """Whether it has no more than comments and headings."""
        return not _has_a_value(self.file.table)

    @property
    def extends(self) -> str:
        return str(self.file.table.get("extends", "standard"))

    @property
    def turns_ask_on(self) -> bool:
        """Whether the file itself sets `egress.ask`, as opposed to inheriting it."""
        return bool(self.file.table.get("egress", {}).get("ask"))


def _has_a_value(value: object) -> bool:
    return not isinstance(value, dict) or any(map(_has_a_value, value.values()))


def resolve(file: TomlFile, shipped: Mapping[str, Table], *, local: bool) -> Policy:
    """Lay a file over the policy that it extends, one of `shipped`. Raises BadFileError."""
    inherited = _merge(shipped["standard"], shipped[file.validate(_Header).extends])
    if not local:
        inherited = _merge(inherited, _UNLESS_LOCAL)
    # The inherited default is lowered to the file's own maximum, so that one line can set that.
    # A maximum that is about to be refused must not get the default blamed with it.
    match file.table:
        case {"limits": {"max_lifetime_s": max_s}} if type(max_s) is int and max_s > 0:
            default_s = min(inherited["limits"]["default_lifetime_s"], max_s)
            inherited = _merge(inherited, {"limits": {"default_lifetime_s": default_s}})
    document = file.validate(_Document, _merge(inherited, file.table))
    for number, entry in enumerate(document.egress.allow):
        try:
            check_preset(entry, document.preset_names)
        except BadHostError as error:
            remedy = f"{error.remedy}, or define it in [presets.{entry[1:]}]"
            raise file.mistake(("egress", "allow", number), error.cause, remedy) from None
    return Policy(**{name: getattr(document, name) for name in Policy.model_fields})


def _merge(base: Table, override: Table) -> Table:
    """Merge tables key by key. Any other value replaces, so that a file can shorten a list."""
    merged = dict(base)
    for key, value in override.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged
