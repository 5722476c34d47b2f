"""Recognising a key that the guest brings, with which it would sign in as somebody else. No I/O.

Names are compared in lower case and without punctuation, so `api_key` is also `apiKey`.
"""

import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, unquote_plus

from policies.credentials.tables import Credential
from policies.network.route import DeniedError, RequestSummary
from sandbox_core.network.injection import placeholders
from sandbox_core.network.messages import Headers, tokens

_MAX_NAME_BYTES = 256

# A key wherever it stands, unlike `page_token` or `sort_key`.
_KEY = re.compile(
    r"""token | .*(
        (api|app|application|auth|access|secret|subscription|license|private)key
        | (access|api|auth|bearer|deploy|id|job|private|refresh|security|session)token
        | accesskeyid | googleaccessid | (api|app|client)secret | (amz|goog)credential
    )""",
    re.VERBOSE,
)
_KEY_IN_A_URL = re.compile(
    r"key|auth|authorization|bearer|jwt|pass|passwd|password|secret|sig|signature|jsessionid"
)
_KEY_IN_A_HEADER = re.compile(
    r"x?auth|xjfrogartapi|xhoneycombteam|.*(key|token|secret|password|authorization|authentication)"
)
_NO_KEY_IN_A_HEADER = re.compile(
    r"""x(amz|goog|ms)meta.* | .*(
        (idempotency|cache|encryption|customer|partition|routing|websocket)key
        | (client|consistency|continuation|csrf|xsrf|idempotency|lock|page|sync)token
        | xmssessiontoken
    )""",
    re.VERBOSE,
)


def is_form(headers: Headers) -> bool:
    kinds = tokens(headers, b"content-type")
    return any(kind.startswith(b"application/x-www-form-urlencoded") for kind in kinds)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower().partition("[")[0])


def _refusal(place: str) -> DeniedError:
    return DeniedError(
        f"a credential's host takes no key that the machine brings, and its {place} seems to "
        "hold one",
        "Name the credential in `credentials` of the exec, and send its variable alone, after one "
        "word such as Bearer, or in Basic auth with the user `token` or the credential's `user`. "
        "If that is no key, ask the operator to add its name to the credential's `not_keys`.",
    )


class KeyGuard:
    """For one request to a host of `credentials`. Each check raises DeniedError."""

    def __init__(self, credentials: tuple[Credential, ...]) -> None:
        self._credentials = credentials
        self._own = {_plain(name) for each in credentials for name in each.headers}
        not_keys = {_plain(name) for each in credentials for name in each.not_keys}
        self._harmless = not_keys - self._own
        # The name of the form's field that is going by, or None once its value has begun.
        self._name: bytes | None = b""

    def check_head(self, summary: RequestSummary, headers: Headers) -> None:
        in_path = (each.partition("/")[0] for each in summary.path.split(";")[1:])
        parameters = parse_qsl("&".join([*summary.query.split(";"), *in_path]))
        if self._has_key((name for name, _ in parameters), _KEY_IN_A_URL):
            raise _refusal("URL")
        for name, value in headers:
            if (
                value
                and self._is_key_header(_plain(name.decode("ascii")))
                and not placeholders.is_only_a_placeholder(name.lower(), value, self._credentials)
            ):
                raise _refusal("header")

    def check_form(self, data: bytes) -> None:
        """Given each chunk before it is sent. A server may take a form's field as a parameter."""
        if self._name is not None:
            data = b"&" + self._name + data
        names = set(re.findall(rb"&([\w%%+.\[\]-]{3,%d})=" % _MAX_NAME_BYTES, data))
        if self._has_key((unquote_plus(name.decode("ascii")) for name in names), _KEY):
            raise _refusal("form")
        _, separator, last = data.rpartition(b"&")
        is_a_name = separator and len(last) <= _MAX_NAME_BYTES and b"=" not in last
        self._name = last if is_a_name else None

    def _has_key(self, names: Iterable[str], also: re.Pattern[str]) -> bool:
        return any(
            name in self._own or _KEY.fullmatch(name) or also.fullmatch(name)
            for name in set(map(_plain, names)) - self._harmless
        )

    def _is_key_header(self, name: str) -> bool:
        return name in self._own or (
            not _NO_KEY_IN_A_HEADER.fullmatch(name) and self._has_key([name], _KEY_IN_A_HEADER)
        )
