"""Finding placeholders in a request, and putting secrets in their place. No I/O."""

import base64
import binascii
import re
from collections.abc import Callable, Iterator
from urllib.parse import unquote_to_bytes

from policies.credentials.aws import AwsSts
from policies.credentials.tables import Credential
from sandbox_core.credentials.lease import PLACEHOLDER
from sandbox_core.network.messages import Headers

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


def is_only_a_placeholder(name: bytes, value: bytes, credentials: tuple[Credential, ...]) -> bool:
    """Beside one, a guest could put its own key, or padding that steers where an echo is cut."""
    if not name.endswith(b"authorization"):
        return PLACEHOLDER.fullmatch(value) is not None
    if (login := _basic(value)) is not None:
        fillers = _FILLERS | {each.user.encode().lower() for each in credentials if each.user}
        others = [half for half in login.partition(b":")[::2] if not PLACEHOLDER.fullmatch(half)]
        # A registry's client that has no login sends an empty one.
        has_no_key = len(others) < 2 or login == b":"
        return has_no_key and all(half.lower() in fillers for half in others)
    if _SIGNATURE.match(value):
        return value.count(b"Credential=") == 1 and any(isinstance(g, AwsSts) for g in credentials)
    return _WITH_SCHEME.fullmatch(value) is not None


def swap(value: bytes, secret_for: Callable[[bytes], bytes]) -> bytes:
    login = _basic(value)
    swapped = PLACEHOLDER.sub(lambda found: secret_for(found[0]), login or value)
    return swapped if login is None else b"Basic " + base64.b64encode(swapped)
