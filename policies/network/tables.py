"""The tables of a policy that are about the network."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from policies.names import NAME_RULE, is_name
from policies.network import paths
from policies.network.allowlist import parse_entry
from policies.network.hosts import BadHostError, parse_pattern
from policies.network.presets import LOGIN_PRESETS


def mistake(cause: str, remedy: str) -> PydanticCustomError:
    return PydanticCustomError("bad_value", "{cause}", {"cause": cause, "remedy": remedy})


def requiring(is_valid: Callable[[Any], object], cause: str, remedy: str) -> AfterValidator:
    def check(value: object) -> object:
        if not is_valid(value):
            raise mistake(cause, remedy)
        return value

    return AfterValidator(check)


def matching(pattern: str, cause: str, remedy: str) -> AfterValidator:
    """For text of one form. White space around it is dropped."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text.strip(), re.ASCII):
            raise mistake(cause, remedy)
        return text.strip()

    return AfterValidator(check)


def _read_by(parse: Callable[[str], object]) -> AfterValidator:
    def read(text: str) -> str:
        try:
            return str(parse(text))
        except BadHostError as error:
            raise mistake(error.cause, error.remedy) from None

    return AfterValidator(read)


def _one_host(text: str) -> object:
    pattern = parse_pattern(text)
    if pattern.host.startswith("*"):
        raise BadHostError("cannot be a wildcard", "Name one host")
    return pattern


def request_path(text: str) -> str:
    text = text.strip()
    if not re.fullmatch(r"/[!-~]*", text) or "?" in text or paths.is_ambiguous(text):
        raise mistake(
            "is not a path that a request could match",
            "Start it with /, percent-encode spaces and non-ASCII text, and leave out any query",
        )
    return text


def _not_split_at_dots(value: object) -> object:
    if isinstance(value, dict):
        raise mistake(
            "cannot be a table, which is how TOML reads a name with dots and no quotes",
            'Write "db.example.com:5432" = "10.0.0.5:5432"',
        )
    return value


def _distinct_hosts(written: Any, read: Callable[[Any], dict[str, str]]) -> dict[str, str]:
    # Two spellings of one host are different keys to TOML, and the later would silently win.
    pins = read(written)
    if len(pins) < len(written):
        raise mistake("names one host twice, in different spellings", "Keep one")
    return pins


_METHOD = matching(
    r"[A-Za-z][A-Za-z-]*", "is not an HTTP method", "Write one in each entry, such as GET"
)
_ABSOLUTE = requiring(Path.is_absolute, "must be an absolute path", "Start it with /")
_NETWORK_NAME = requiring(is_name, "is not a network's name", f"Use {NAME_RULE}")
_LOGIN_PRESET = requiring(
    lambda name: name in LOGIN_PRESETS,
    "is not a preset that signs in",
    f"Choose from {', '.join(LOGIN_PRESETS)}",
)
HostPattern = Annotated[str, _read_by(parse_pattern)]
PinTarget = Annotated[str, _read_by(_one_host), BeforeValidator(_not_split_at_dots)]
AbsolutePath = Annotated[Path, _ABSOLUTE]
LowerCase = Annotated[str, AfterValidator(lambda text: text.strip().lower())]


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class RequestLimits(Table):
    """None is no limit, and an empty list matches nothing."""

    methods: tuple[Annotated[str, _METHOD, AfterValidator(str.upper)], ...] | None = None
    paths: tuple[Annotated[str, AfterValidator(request_path)], ...] | None = None

    @property
    def is_limited(self) -> bool:
        return self.methods is not None or self.paths is not None

    def admits(self, method: str, path: str) -> bool:
        if self.methods is not None and method not in self.methods:
            return False
        if self.paths is None:
            return True
        return not paths.is_ambiguous(path) and any(paths.matches(p, path) for p in self.paths)


class Rule(RequestLimits):
    """Without a port, `host` means that host on every port."""

    host: HostPattern
    websocket: bool = False
    passthrough: bool = False

    @model_validator(mode="after")
    def _can_be_enforced(self) -> Self:
        if self.passthrough and (self.is_limited or self.websocket):
            raise mistake(
                "passes TLS through, so it cannot see methods, paths or WebSocket",
                "Remove either passthrough or those keys",
            )
        return self


class Egress(Table):
    allow: tuple[Annotated[str, _read_by(parse_entry)], ...]
    ask: bool
    rules: tuple[Rule, ...]
    max_connections: int = Field(ge=1, le=4096)
    max_upload_mib: int = Field(ge=1)
    idle_timeout_s: int = Field(ge=1, le=7 * 86400)


class Ingress(Table):
    allow: bool


class Networks(Table):
    allow: tuple[Annotated[LowerCase, _NETWORK_NAME], ...]


class Upstream(Table):
    ca_file: AbsolutePath | None = None
    pin: Annotated[dict[HostPattern, PinTarget], WrapValidator(_distinct_hosts)]
    # The presets for which the proxy signs in as this host does.
    mirror_logins: tuple[Annotated[LowerCase, _LOGIN_PRESET], ...]
