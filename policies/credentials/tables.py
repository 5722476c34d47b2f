"""The keys that every `[credentials.NAME]` has, whatever its provider."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from policies.network.hosts import parse_pattern
from policies.network.tables import HostPattern, LowerCase, RequestLimits, mistake, requiring

# The field of a secret that has only one.
TOKEN = "token"  # noqa: S105

Delivery = Literal["proxy", "env"]

# The proxy writes these itself, or a server would keep what is in them.
_NO_SECRETS = ("connection", "content-length", "cookie", "host", "transfer-encoding", "upgrade")
_HEADER = requiring(
    lambda name: re.fullmatch(r"[a-z0-9-]+", name) and name not in _NO_SECRETS,
    "is not a header that can carry a secret",
    "Name one such as X-Api-Key",
)
_NOT_EVERYONE = requiring(
    lambda host: not host.startswith("*") or host.count(".") >= 2,
    "would send the secret to strangers",
    "Name the hosts that it is for",
)


class Credential(RequestLimits):
    """`methods` and `paths` limit the requests that get the secret."""

    provider: str
    # The variable for a secret with one field, or else the field for each variable.
    env: str | dict[str, str]
    hosts: tuple[Annotated[HostPattern, _NOT_EVERYONE], ...] = ()
    headers: tuple[Annotated[LowerCase, _HEADER], ...] = Field(("authorization",), min_length=1)
    # The name that goes with it in Basic auth.
    user: str | None = Field(None, pattern=r"^[!-9;-~]+$")
    # Headers and parameters that are named like a key, and that mean something else on its hosts.
    not_keys: tuple[str, ...] = Field((), exclude=True)
    delivery: Delivery = "proxy"

    @field_validator("env", mode="plain")
    @classmethod
    def _variables(cls, env: Any) -> Any:
        table = {env: TOKEN} if isinstance(env, str) else env
        if not (table and isinstance(table, dict) and all(type(v) is str for v in table.values())):
            raise mistake(
                "must name a variable", 'Write "MY_TOKEN", or { MY_PASSWORD = "a_field" }'
            )
        if not all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) for name in table):
            raise mistake("is not a variable's name", "Use letters, digits and underscores")
        return env

    @model_validator(mode="after")
    def _fits_its_delivery(self) -> Self:
        if self.delivery == "proxy" and not self.hosts:
            raise mistake("has no hosts", "Add hosts = [...], with those that may get the secret")
        if self.delivery == "env" and (self.is_limited or "headers" in self.model_fields_set):
            raise mistake(
                'has delivery = "env", so the proxy cannot limit its methods, paths or headers',
                "Remove either",
            )
        return self

    @property
    def variables(self) -> dict[str, str]:
        """The field of the secret for each variable."""
        return {self.env: TOKEN} if isinstance(self.env, str) else self.env

    @property
    def secret_fields(self) -> list[str]:
        """Those that its provider must give."""
        return list(self.variables.values())

    def plain_variables(self) -> dict[str, str]:
        """What else a client needs in order to use it. None of this is secret."""
        return {}

    def settings(self) -> dict[str, Any]:
        """What its provider is given, as JSON. It says where secrets are, and holds none."""
        return self.model_dump(mode="json", exclude_none=True, warnings=False)

    def is_for(self, host: str, port: int) -> bool:
        """Whether the proxy must read all that goes there."""
        return self.delivery == "proxy" and any(
            parse_pattern(each).matches(host, port) for each in self.hosts
        )

    def mints(self, method: str, path: str) -> bool:
        """Whether the request would trade this credential for one that outlives the job."""
        return False
