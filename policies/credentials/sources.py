"""Where a secret is kept on the host, or asked for. A policy never holds one itself."""

import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, model_validator

from policies.network.tables import AbsolutePath, Table, matching, mistake
from policies.urls import is_safe_url

COMMAND_FORM = 'Write ["program", "argument"]; no shell is involved'

_VARIABLE = matching(r"[A-Za-z_]\w*", "is not a variable's name", "Give the name alone, with no $")


def _command(words: tuple[str, ...]) -> tuple[str, ...]:
    if not words or not words[0]:
        raise mistake("names no program", COMMAND_FORM)
    if not words[0].startswith("/") and re.search(r"[\s/]", words[0]):
        raise mistake("must start with a program's name or absolute path", COMMAND_FORM)
    return words


def _provider_url(text: str) -> str:
    text = text.strip()
    try:
        url = urlsplit(text)
        is_url = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_url = False
    if not is_url or not re.fullmatch(r"[!-~]+", text) or "#" in text or "\\" in text:
        raise mistake("is not a web URL", "Write one in ASCII, such as https://auth.example.com")
    if "@" in url.netloc:
        raise mistake("holds a user name or password", "Remove it")
    if not is_safe_url(text):
        remedy = "Use https, or http to this host's loopback"
        raise mistake("would send secrets unencrypted", remedy)
    return text


ProviderUrl = Annotated[str, AfterValidator(_provider_url)]
UrlWithoutQuery = Annotated[ProviderUrl, matching(r"[^?]*", "has a query", "Remove it")]
# One that a path is added to.
BaseUrl = Annotated[UrlWithoutQuery, AfterValidator(lambda url: url.rstrip("/"))]


class SecretSource(Table):
    from_file: AbsolutePath | None = None
    # The daemon's own environment.
    from_env: Annotated[str, _VARIABLE] | None = None
    # A program and its arguments. No shell is involved.
    from_command: Annotated[tuple[str, ...], AfterValidator(_command)] | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.from_file, self.from_env, self.from_command].count(None) != 2:
            raise mistake(
                "must say where its secret is", "Give one of from_file, from_env and from_command"
            )
        return self
