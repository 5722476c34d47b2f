"""The keys of each provider, and which of them a table is for."""

import difflib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import ValidationError, WrapValidator, model_validator
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from policies.credentials.aws import AwsSts
from policies.credentials.github import GitHubApp
from policies.credentials.oauth import OAuth2
from policies.credentials.sources import COMMAND_FORM, SecretSource
from policies.credentials.tables import Credential
from policies.credentials.vault import Vault
from policies.names import NAME_RULE, is_name
from policies.network.tables import mistake, requiring
from policies.toml_file import Key, suggest_key

# Keys that people reach for to write a secret into the file.
_INLINE_KEYS = ("api_key", "key", "password", "secret", "token", "value")


class Static(Credential, SecretSource):
    provider: Literal["static"]

    @model_validator(mode="after")
    def _stays_out_of_the_guest(self) -> Self:
        if self.delivery == "env":
            raise mistake(
                'cannot have delivery = "env", since nothing revokes a static secret',
                "Remove that key, or use a provider whose secrets are revoked or expire",
            )
        return self


class FromPlugin(Credential):
    options: dict[str, Any] = {}

    def settings(self) -> dict[str, Any]:
        return self.options


BUILT_IN: dict[str, type[Credential]] = {
    "static": Static,
    "github_app": GitHubApp,
    "aws_sts": AwsSts,
    "vault": Vault,
    "oauth2": OAuth2,
}


def _by_provider(written: Any, _: object) -> Credential:
    if isinstance(written, Credential):
        return written
    if not isinstance(written, dict):
        raise mistake("must be a table", "Give each credential a heading: [credentials.NAME]")
    # As a tagged union, the tag would become a step of the key that a message names.
    table = BUILT_IN.get(str(written.get("provider")), FromPlugin)
    if table is GitHubApp:
        written = GitHubApp.with_defaults(written)
    try:
        return table.model_validate_json(json.dumps(written))
    except ValidationError as error:
        # Only here is it known whose keys these are.
        clearer = [
            InitErrorDetails(type=found[1], loc=found[0], input=None)
            for each in error.errors()
            if (found := _clearer(each, table, written))
        ]
        if not clearer:
            raise
    raise ValidationError.from_exception_data(table.__name__, clearer)


def _clearer(
    error: ErrorDetails, table: type[Credential], written: dict[str, Any]
) -> tuple[Key, PydanticCustomError] | None:
    kind, key = error["type"], error["loc"]
    if kind == "model_type" and error.get("ctx", {}).get("class_name") == SecretSource.__name__:
        return key, mistake(
            "must say where the secret is, since a policy holds none",
            f'Write {key[-1]} = {{ from_file = "/path/to/it" }}, or use from_env or from_command',
        )
    if kind == "tuple_type" and key[-1] == "from_command":
        return key, mistake("must be a list", COMMAND_FORM)
    if kind != "extra_forbidden":
        return None
    if table is Static and key[-1] in _INLINE_KEYS:
        return key, mistake(
            "unknown key, and a policy holds no secret", "Use from_file, from_env or from_command"
        )
    if table is FromPlugin and "provider" not in written:
        if misspelt := _closest("provider", list(written), cutoff=0.8):
            key = (misspelt,)
        else:
            return ("provider",), mistake("missing", f"Add it, with one of: {', '.join(BUILT_IN)}")
    elif table is FromPlugin and (blamed := _blame_provider(str(key[-1]), written)):
        return ("provider",), blamed
    return key, mistake("unknown key", suggest_key(key, table, may_move=False))


def _blame_provider(unknown_key: str, written: dict[str, Any]) -> PydanticCustomError | None:
    """With no provider of ours, every key of the intended one is unknown."""
    ours = ", ".join(BUILT_IN)
    if close := _closest(str(written["provider"]), list(BUILT_IN)):
        remedy = f"Did you mean {close}? A third party's provider takes its keys under options"
    elif _closest(unknown_key, list(FromPlugin.model_fields), cutoff=0.8):
        return None
    else:
        remedy = f"Use one of {ours}, or put the keys of a third party's provider under options"
    return mistake("is not a built-in provider", remedy)


def _closest(word: str, choices: list[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), choices, 1, cutoff)), None)


_NAME = requiring(is_name, "is not a credential's name", f"Use {NAME_RULE}")
Credentials = dict[Annotated[str, _NAME], Annotated[Credential, WrapValidator(_by_provider)]]
