"""What all requests and results have in common."""

import difflib
import hashlib
import json
import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Annotated, Any, ClassVar, Generic, Protocol, Self, TypeVar

import pybase64
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
)
from pydantic_core import ErrorDetails

from policies.names import NAME_RULE, is_name
from policies.network.permissions import NetworkPermissions
from policies.output import clean_line
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import invalid_argument, policy_denied

_MAX_REPORTED_PROBLEMS = 5
# Among the tools of a console token. Only the command line can put it there.
OPERATORS_CONSOLE = "operators_console"


def check_name(name: str) -> str:
    if not is_name(name):
        raise ValueError(f"use {NAME_RULE}, such as `fix-login-2`")
    return name


def check_tenant(tenant: str) -> None:
    try:
        check_name(tenant)
    except ValueError as error:
        raise invalid_argument(f"Bad tenant name: {error}.") from None


def _check_user(user: str) -> str:
    if not re.fullmatch(r"\w[\w.@$-]{0,63}", user, re.ASCII):
        raise ValueError("give `agent`, `root` or another account of the machine")
    return user


def _check_no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("remove the NUL character, which Linux cannot pass on")
    return text


def at_most_bytes(limit: int, remedy: str) -> AfterValidator:
    def check(text: str) -> str:
        if len(text.encode()) > limit:
            raise ValueError(f"it is over {limit} bytes; {remedy}")
        return text

    return AfterValidator(check)


NoNul = AfterValidator(_check_no_nul)
Name = Annotated[str, AfterValidator(check_name)]
MachineName = Annotated[Name, Field(description="The machine's name.")]
GuestPath = Annotated[str, Field(min_length=1), NoNul, at_most_bytes(4095, "use a shorter path")]
FilePath = Annotated[GuestPath, Field(description="Absolute, or from the user's home.")]
User = Annotated[str, AfterValidator(_check_user), Field(description="Default: agent.")]
# Bytes, which are base64 in JSON. The standard library's would take a quarter of a large copy.
Data = Annotated[
    bytes,
    BeforeValidator(lambda data: pybase64.b64decode(data) if isinstance(data, str) else data),
    PlainSerializer(lambda data: pybase64.b64encode_as_string(data), when_used="json"),
]
RequestId = Annotated[
    str,
    Field(
        min_length=1,
        max_length=128,
        description="Any unique text. A retry with the same one does nothing twice.",
    ),
]


class Result(BaseModel):
    """Results gain fields, and their enums gain values, from one release to the next."""

    model_config = ConfigDict(frozen=True)

    untrusted: ClassVar[tuple[str, ...]] = ()
    """The fields that hold text from a guest. It has been sanitized, and is still only data."""

    notes: list[str] = []
    """What the caller should know or do next. Written by the host, never by a guest."""


ResultT = TypeVar("ResultT", bound=Result)

REQUESTS: dict[str, type["Request[Any]"]] = {}
"""Every request that a daemon carries out, by its operation."""


class Request(BaseModel, Generic[ResultT]):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    operation: ClassVar[str]
    audited: ClassVar[bool] = True

    def __init_subclass__(
        cls, operation: str | None = None, in_daemon: bool = True, **options: Any
    ) -> None:
        super().__init_subclass__(**options)
        if operation is not None:
            cls.operation = operation
            if in_daemon:
                REQUESTS[operation] = cls

    def tool_needed(self) -> str | None:
        """What a caller who is limited to some tools must have among them."""
        return self.operation

    def digest(self) -> str:
        """The same for a retry of this request, however long it is willing to wait."""
        asked = self.model_dump(mode="json", exclude={"wait_s"}, exclude_defaults=True)
        return hashlib.sha256(
            json.dumps([self.operation, asked], sort_keys=True).encode()
        ).hexdigest()

    @classmethod
    def result_type(cls) -> type[ResultT]:
        arguments = (vars(base).get("__pydantic_generic_metadata__") for base in cls.__mro__)
        result: type[ResultT] = next(each["args"][0] for each in arguments if each and each["args"])
        return result

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        """Validate what a caller sent, or say all that is wrong with it."""
        # Models often send null for an argument that they mean to leave out.
        given = {k: v for k, v in arguments.items() if v is not None or k not in cls.model_fields}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problems = [cls._explain(each) for each in error.errors()[:_MAX_REPORTED_PROBLEMS]]
            raise invalid_argument(" ".join(problems)) from None

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        where, _ = clean_line(".".join(str(part) for part in problem["loc"]), 80)
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(where, cls.model_fields, n=1)
            takes = f"It takes: {', '.join(cls.model_fields) or 'no arguments'}."
            return f"There is no argument `{where}`. {f'Use `{close[0]}`.' if close else takes}"
        if problem["type"] == "missing":
            return f"`{where}` is required."
        what = problem["msg"].removeprefix("Value error, ")
        return f"{f'`{where}`' if where else 'The call'} is not valid: {what}."


class MachineRequest(Request[ResultT], Generic[ResultT]):
    machine: MachineName


class Grant(BaseModel):
    """A coordinator has checked a call against all nodes, and holds its place meanwhile."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    claim: str
    # For new machines.
    names: tuple[Name, ...] = ()
    # Of the tenant's checkpoints and snapshots on other nodes.
    saved_bytes: int = 0


class Rank(IntEnum):
    """Whoever ends a pause must rank as high as whoever made it. Stored, as its number."""

    TOOL = 0
    # At the console, with a token for one machine or for the whole tenant.
    MACHINE = 1
    TENANT = 2
    OPERATOR = 3


class Caller(BaseModel):
    """What a server vouches for. It is apart from the request, so that no model can claim it."""

    # A daemon that ignored a later release's way of narrowing a caller would fail open.
    model_config = ConfigDict(frozen=True, extra="forbid")

    # A person at this host's command line, who alone can make and use services and runs.
    operator: bool = False
    # Entries beyond the policy's ceiling that a person has said yes to, for this call.
    approved: tuple[str, ...] = ()
    # Whether they have a way to put such a question.
    can_ask: bool = False
    # For the audit log: how they came in, and as whom.
    who: str = "unnamed"
    # On HTTP, and so perhaps a stranger to the operator.
    hosted: bool = False
    # By one of the console's routes.
    at_console: bool = False
    # If set, they see only the machine with this id, and its forks.
    machine_id: str | None = None
    # If set, the call is meant for the machine with this id, and for no other that has its name.
    meant_machine_id: str | None = None
    # If set, they are the agent in the run's machine with this id, and see only what it has made.
    delegate_of: str | None = None
    # If set, they may use only these.
    tools: tuple[str, ...] | None = None
    grant: Grant | None = None

    @property
    def is_narrowed(self) -> bool:
        return not self.has_whole_tenant or self.tools is not None

    @property
    def has_whole_tenant(self) -> bool:
        return self.machine_id is None and self.delegate_of is None

    @property
    def has_console_token(self) -> bool:
        return OPERATORS_CONSOLE in (self.tools or ())

    @property
    def rank(self) -> Rank:
        if self.operator or (self.at_console and self.has_console_token):
            return Rank.OPERATOR
        if not self.at_console:
            return Rank.TOOL
        return Rank.TENANT if self.has_whole_tenant else Rank.MACHINE

    def can_see(self, machine_id: str, ancestors: str, permissions: NetworkPermissions) -> bool:
        """`ancestors` are ids, joined by spaces."""
        if self.meant_machine_id not in (None, machine_id):
            return False
        if self.delegate_of is not None:
            return permissions.delegator == self.delegate_of
        if self.machine_id is not None and self.machine_id not in (machine_id, *ancestors.split()):
            return False
        return self.rank is Rank.OPERATOR or not permissions.is_hidden

    def check_operator(self) -> None:
        if not self.operator:
            raise policy_denied("Only the operator can do this, with the `firecell` command.")

    def may_use(self, tool: str) -> bool:
        return self.tools is None or tool in self.tools

    def check_tool(self, tool: str) -> None:
        if self.delegate_of is not None and not self.may_use(tool):
            raise policy_denied(f"A run is not given {tool}.")
        if not self.may_use(tool):
            raise policy_denied(
                f"Your token is limited to {', '.join(self.tools or ()) or 'no tools'}. Ask "
                "whoever gave it to you for a wider one."
            )

    def check_whole_tenant(self, what: str) -> None:
        if self.delegate_of is not None:
            raise policy_denied(f"A run has only the machines that it makes, so it cannot {what}.")
        if self.machine_id is not None:
            raise policy_denied(
                f"Your token is limited to one machine and its forks, so it cannot {what}. "
                "list_machines shows what you have."
            )


MODEL = Caller()


class Host(Protocol):
    """Where machines live. Every call is made for one tenant, and sees only that tenant's."""

    async def call(
        self,
        tenant: str,
        request: Request[ResultT],
        progress: Progress = ignore_progress,
        caller: Caller = MODEL,
    ) -> ResultT:
        """Carry out `request`, or raise FirecellError. Cancelling leaves nothing half done."""
