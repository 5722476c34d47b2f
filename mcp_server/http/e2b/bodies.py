"""What E2B's SDKs send to the control plane. An unknown option may restrict, so it is refused."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel

from mcp_server.http.e2b.errors import unsupported
from policies.output import clean_line
from sandbox_core.errors import invalid_argument

DEFAULT_TIMEOUT_S = 300
MAX_PAGE_ITEMS = 100
MAX_FORKS = 100

_Seconds = Annotated[int, Field(ge=0, lt=2**32)]
_Name = Annotated[str, Field(min_length=1, max_length=256)]
_Destinations = Annotated[list[_Name], Field(max_length=100)]

_WITH_MEMORY = "a saved state without memory", "Leave that option out, to keep the memory too."
_CREDENTIALS = "Use the credentials of the tenant's policy."
# The options that are refused if they hold anything, by their names in the protocol.
_LACKING = {
    "mcp": ("an MCP gateway", "Run the server as a command."),
    "iam": ("workload identity", _CREDENTIALS),
    "rules": ("rules that transform requests", _CREDENTIALS),
    "volumeMounts": ("volumes", "Write the files to the sandbox, or start from a snapshot."),
    "egressProxy": ("a proxy for one sandbox", "The operator can set one for the whole host."),
    "dnsServers": ("a choice of DNS servers", "It answers a sandbox's lookups itself."),
}


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=to_camel)

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_lacking(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, lack in _LACKING.items():
            if given.get(name):
                raise unsupported(*lack)
        if False in (given.get("memory"), given.get("autoPauseMemory")):
            raise unsupported(*_WITH_MEMORY)
        known = {*_LACKING, "memory", "autoPauseMemory"}
        return {k: v for k, v in given.items() if v is not None and k not in known}

    @classmethod
    def parse(cls, given: bytes | Mapping[str, str]) -> Self:
        """From JSON, or from a query."""
        try:
            if isinstance(given, bytes):
                return cls.model_validate_json(given or b"{}")
            return cls.model_validate(dict(given))
        except ValidationError as error:
            problem = error.errors()[0]
        where, _ = clean_line(".".join(map(str, problem["loc"])), 80)
        if problem["type"] == "extra_forbidden":
            raise invalid_argument(f"firecell does not know the option `{where}`. Leave it out.")
        what = f"`{where}`" if where else "The body"
        raise invalid_argument(f"{what} is not valid: {problem['msg']}.")


class Rules(Body):
    allow_out: _Destinations = []
    deny_out: _Destinations = []


class NetworkUpdate(Rules):
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")


class _Network(Rules):
    # These are about the URLs from `get_host`, which lead nowhere.
    allow_public_traffic: bool = False
    expose_localhost_ports: bool = False
    mask_request_host: str = ""
    https_ports: list[int] = []


class _AutoResume(Body):
    enabled: bool = False


class Retention(Body):
    paused_retention_seconds: Annotated[_Seconds, Field(ge=1)] | None = None


class Connect(Body):
    timeout: _Seconds = DEFAULT_TIMEOUT_S
    cpu_count: int | None = None
    memory_mb: int | None = Field(None, alias="memoryMB")


class NewSandbox(Connect, Retention):
    template: _Name = Field(alias="templateID")
    auto_pause: bool = False
    auto_resume: _AutoResume = _AutoResume()
    # Every sandbox needs its access token, whatever this says.
    secure: bool = True
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    network: _Network = _Network()
    metadata: dict[str, str] = {}
    env_vars: dict[str, str] = {}


class Timeout(Body):
    timeout: _Seconds


class Pause(Body):
    require_healthy_guest: bool = False


class NewForks(Body):
    timeout: _Seconds = DEFAULT_TIMEOUT_S
    count: int = Field(1, ge=1, le=MAX_FORKS)


class NewSnapshot(Body):
    name: _Name | None = None


class PageQuery(Body):
    limit: int = Field(MAX_PAGE_ITEMS, ge=1, le=MAX_PAGE_ITEMS)
    next_token: str | None = None


class SandboxQuery(PageQuery):
    metadata: str = ""
    state: Annotated[
        set[Literal["running", "paused"]], BeforeValidator(lambda text: text.split(","))
    ] = {"running", "paused"}
    started_after: AwareDatetime | None = None
    template: str | None = None
    order: Literal["asc", "desc"] = "desc"


class SnapshotQuery(PageQuery):
    sandbox_id: str | None = Field(None, alias="sandboxID")
    name: str | None = None


class MetricsQuery(Body):
    start: int = 0
    end: int | None = None
