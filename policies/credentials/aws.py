"""The keys of `provider = "aws_sts"`. The bounds are those of STS's AssumeRole."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from policies.credentials.sources import UrlWithoutQuery
from policies.credentials.tables import Credential
from policies.network.tables import matching, mistake

MIN_DURATION_S = 900
MAX_DURATION_S = 43_200
_MAX_POLICY_CHARS = 2048

_VARIABLES = {
    "AWS_ACCESS_KEY_ID": "access_key_id",
    "AWS_SECRET_ACCESS_KEY": "secret_access_key",
    "AWS_SESSION_TOKEN": "session_token",
}
# A client will not sign without a secret key. The proxy drops what it signs with this one.
_DUMMY_KEY = "not-a-secret-firecell-signs-each-request"
_DOMAINS = {
    "aws": "amazonaws.com",
    "aws-us-gov": "amazonaws.com",
    "aws-cn": "amazonaws.com.cn",
    "aws-eusc": "amazonaws.eu",
}


def _policy(written: Any) -> str:
    """As compact JSON, since STS counts white space against its limit."""
    try:
        document = json.loads(written) if isinstance(written, str) else written
        text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    except (ValueError, RecursionError):
        raise mistake("is not valid JSON", "Correct it, or write it as a TOML table") from None
    found = document.get("Statement") if isinstance(document, dict) else None
    statements = found if isinstance(found, list) else [found]
    if not statements or not all(map(_is_statement, statements)):
        raise mistake(
            "is not a session policy",
            "Give it a Statement, each with an Effect of Allow or Deny, an Action and a Resource",
        )
    return text


def _is_statement(found: Any) -> bool:
    return (
        isinstance(found, dict)
        and found.get("Effect") in ("Allow", "Deny")
        and ("Action" in found) != ("NotAction" in found)
        and ("Resource" in found) != ("NotResource" in found)
    )


_ROLE_ARN = matching(
    r"arn:[a-z-]+:iam::\d{12}:role/[!-~]+",
    "is not a role's ARN",
    "Write one such as arn:aws:iam::123456789012:role/agent",
)
_POLICY_ARN = matching(
    r"arn:[a-z-]+:iam::(\d{12}|aws):policy/[!-~]+",
    "is not a managed policy's ARN",
    "Write one such as arn:aws:iam::aws:policy/ReadOnlyAccess",
)
_REGION = matching(r"[a-z0-9]+(-[a-z0-9]+)*", "is not a region", "Write one such as eu-west-1")
_EXTERNAL_ID = matching(
    r"[\w+=,.@:/-]{2,1224}",
    "is not an external ID",
    "Use 2 to 1224 letters, digits and characters of _+=,.@:/-",
)


class AwsSts(Credential):
    provider: Literal["aws_sts"]
    role_arn: Annotated[str, _ROLE_ARN]
    region: Annotated[str, _REGION]
    policy: Annotated[str, BeforeValidator(_policy)] | None = None
    policy_arns: tuple[Annotated[str, _POLICY_ARN], ...] = Field((), max_length=10)
    duration_s: int | None = Field(None, ge=MIN_DURATION_S, le=MAX_DURATION_S)
    external_id: Annotated[str, _EXTERNAL_ID] | None = None
    sts_url: UrlWithoutQuery | None = None
    # Of the host's AWS configuration.
    profile: str | None = Field(None, min_length=1)

    # AWS's clients leave no choice of these.
    env: str | dict[str, str] = Field("AWS_ACCESS_KEY_ID", exclude=True)
    headers: tuple[str, ...] = Field(("authorization",), exclude=True)

    @field_validator("env", "headers", mode="plain")
    @classmethod
    def _variables(cls, env: Any) -> Any:
        raise mistake(
            "cannot be set for aws_sts, which uses AWS's own variables and headers", "Remove it"
        )

    @model_validator(mode="after")
    def _can_be_asked_for(self) -> Self:
        if self.policy is None and not self.policy_arns:
            raise mistake(
                "has no session policy, so a command would get all of the role's rights",
                "Add policy or policy_arns",
            )
        if len(self.policy or "") + sum(map(len, self.policy_arns)) > _MAX_POLICY_CHARS:
            raise mistake(
                f"has over {_MAX_POLICY_CHARS} characters in policy and policy_arns together",
                "Move statements to a managed policy, and name that in policy_arns",
            )
        if self.sts_url is None and self._partition not in _DOMAINS:
            raise mistake("has a role in a partition whose STS is not known", "Add sts_url")
        return self

    @property
    def _partition(self) -> str:
        return self.role_arn.split(":")[1]

    @property
    def endpoint(self) -> str:
        return self.sts_url or f"https://sts.{self.region}.{_DOMAINS[self._partition]}/"

    @property
    def variables(self) -> dict[str, str]:
        if self.delivery == "env":
            return dict(_VARIABLES)
        return {"AWS_ACCESS_KEY_ID": "access_key_id"}

    @property
    def secret_fields(self) -> list[str]:
        return list(_VARIABLES.values())

    def plain_variables(self) -> dict[str, str]:
        dummy = {"AWS_SECRET_ACCESS_KEY": _DUMMY_KEY} if self.delivery == "proxy" else {}
        return dummy | {"AWS_REGION": self.region, "AWS_DEFAULT_REGION": self.region}
