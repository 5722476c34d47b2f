"""The keys of each provider, and which of them a table is for."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, WrapValidator

from policies.credentials.aws import AwsSts
from policies.credentials.sources import SecretSource
from policies.credentials.tables import Credential
from policies.names import NAME_RULE, is_name
from policies.network.tables import mistake


class Static(Credential, SecretSource):
    provider: Literal["static"]


class FromPlugin(Credential):
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)

    def settings(self) -> dict[str, Any]:
        return self.options


BUILT_IN: dict[str, type[Credential]] = {"static": Static, "aws_sts": AwsSts}


def _by_provider(written: Any, _: object) -> Credential:
    if isinstance(written, Credential):
        return written
    # As a tagged union, the tag would become a step of the key that a message names.
    provider = written.get("provider") if isinstance(written, dict) else None
    table = BUILT_IN.get(provider, FromPlugin) if isinstance(provider, str) else FromPlugin
    return table.model_validate_json(json.dumps(written))


def _name(text: str) -> str:
    if not is_name(text):
        raise mistake("is not a credential's name", f"Use {NAME_RULE}")
    return text


Credentials = dict[
    Annotated[str, AfterValidator(_name)], Annotated[Credential, WrapValidator(_by_provider)]
]
