"""Finding placeholders in a request, and putting secrets in their place. No I/O."""

import base64
import binascii
from collections.abc import Callable, Iterator
from urllib.parse import parse_qsl, unquote_to_bytes

from policies.credentials.tables import Credential
from sandbox_core.credentials.loan import PLACEHOLDER
from sandbox_core.network.http_heads import Headers

# Besides a credential's own headers, the usual places for a key. Not a full list.
_KEY_HEADERS = {
    *(b"authorization", b"api-key", b"apikey", b"x-api-key", b"x-auth-token", b"x-access-token"),
    *(b"x-goog-api-key", b"private-token", b"job-token", b"deploy-token", b"x-vault-token"),
    b"x-amz-security-token",
}
_KEY_PARAMETERS = {
    *("access_token", "api_key", "api-key", "apikey", "private_token", "job_token"),
    *("client_secret", "awsaccesskeyid", "x-amz-credential", "x-amz-security-token"),
    "x-goog-credential",
}
# What may stand beside a placeholder in a header, without being a key itself.
_MAX_SCHEME_BYTES = 24


def _basic(value: bytes) -> bytes | None:
    scheme, _, login = value.partition(b" ")
    if scheme.lower() != b"basic":
        return None
    try:
        return base64.b64decode(login.strip(), validate=True)
    except binascii.Error:
        return None


def placeholders_in(target: bytes, headers: Headers) -> Iterator[tuple[bytes, str | None]]:
    """Each, with its header's name, or None for the URL. A body is never looked at."""
    for found in PLACEHOLDER.findall(unquote_to_bytes(target)):
        yield found, None
    for name, value in headers:
        for found in PLACEHOLDER.findall(_basic(value) or value):
            yield found, name.decode("ascii").lower()


def brings_a_key(query: str, headers: Headers, guards: tuple[Credential, ...]) -> bool:
    """Whether the request would sign in as somebody else than the credential's owner."""
    names = _KEY_HEADERS | {name.encode() for each in guards for name in each.headers}
    parameters = (name.lower() for name, _ in parse_qsl(query.replace(";", "&")))
    return not _KEY_PARAMETERS.isdisjoint(parameters) or any(
        name.lower().replace(b"_", b"-") in names and not _is_only_a_placeholder(value)
        for name, value in headers
    )


def _is_only_a_placeholder(value: bytes) -> bool:
    """Or else a guest could put its own key first, and a placeholder after it for show."""
    if (login := _basic(value)) is not None:
        user, _, password = login.partition(b":")
        if PLACEHOLDER.fullmatch(password):
            return True
        return PLACEHOLDER.fullmatch(user) is not None and password in (b"", b"x", b"x-oauth-basic")
    if value.startswith(b"AWS4-"):
        return value.count(b"Credential=") == value.count(b"Credential=firecell_") == 1
    *scheme, last = value.replace(b"=", b" ").replace(b'"', b" ").split() or [b""]
    words = b"".join(scheme).replace(b"-", b"")
    return PLACEHOLDER.fullmatch(last) is not None and (
        not scheme or (words.isalpha() and len(words) <= _MAX_SCHEME_BYTES)
    )


def swap(value: bytes, secret_for: Callable[[bytes], bytes]) -> bytes:
    login = _basic(value)
    swapped = PLACEHOLDER.sub(lambda found: secret_for(found[0]), login or value)
    return swapped if login is None else b"Basic " + base64.b64encode(swapped)
