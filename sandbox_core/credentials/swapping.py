"""Finding placeholders in a request, and putting secrets in their place. No I/O."""

import base64
import binascii
import re
from collections.abc import Callable, Iterator
from urllib.parse import parse_qsl, unquote_to_bytes

from policies.credentials.aws import AwsSts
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
# The other half of Basic auth, which some servers would take for the key if it could be anything.
_FILLERS = {
    *(b"", b"x", b"api", b"api_token", b"apikey", b"git", b"oauth2", b"token", b"__token__"),
    *(b"x-access-token", b"x-oauth-basic", b"x-token-auth"),
}
_WITH_SCHEME = re.compile(rb'([A-Za-z][\w-]{0,15} )?(token=)?"?%s"?' % PLACEHOLDER.pattern)
_SIGNATURE = re.compile(rb"AWS4-[A-Z0-9-]+ +Credential=%s/" % PLACEHOLDER.pattern)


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
        not _is_only_a_placeholder(name.lower(), value, guards)
        for name, value in headers
        if name.lower().replace(b"_", b"-") in names
    )


def _is_only_a_placeholder(name: bytes, value: bytes, guards: tuple[Credential, ...]) -> bool:
    """Beside one, a guest could put its own key, or padding that steers where an echo is cut."""
    if not name.endswith(b"authorization"):
        return PLACEHOLDER.fullmatch(value) is not None
    if (login := _basic(value)) is not None:
        fillers = _FILLERS | {each.user.encode().lower() for each in guards if each.user}
        others = [half for half in login.partition(b":")[::2] if not PLACEHOLDER.fullmatch(half)]
        return len(others) < 2 and all(half.lower() in fillers for half in others)
    if _SIGNATURE.match(value):
        return value.count(b"Credential=") == 1 and any(isinstance(g, AwsSts) for g in guards)
    return _WITH_SCHEME.fullmatch(value) is not None


def swap(value: bytes, secret_for: Callable[[bytes], bytes]) -> bytes:
    login = _basic(value)
    swapped = PLACEHOLDER.sub(lambda found: secret_for(found[0]), login or value)
    return swapped if login is None else b"Basic " + base64.b64encode(swapped)
