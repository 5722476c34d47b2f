import base64
import hmac
import json
import time

import httpx2
import pytest
from joserfc import jwk

from mcp_server.http.auth import oauth
from mcp_server.http.auth.oauth import BadTokenError, Issuer, OAuthSettings
from sandbox_core.errors import HostFaultError
from tests.support.issuer import AUDIENCE, open_issuer

pytestmark = pytest.mark.anyio


class Clock:
    now_s = 0

    def __call__(self):
        return self.now_s


@pytest.fixture
def theirs():
    with open_issuer() as issuer:
        yield issuer


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def ours(theirs, clock):
    async with httpx2.AsyncClient(trust_env=False) as http:
        yield Issuer(OAuthSettings(theirs.url, (AUDIENCE,), "tenant", None), http, clock)


def encoded(data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


@pytest.mark.parametrize(
    "changes",
    [
        {"aud": "https://other.example.com/mcp"},
        {"aud": None},
        {"iss": "https://other.example.com"},
        {"iss": "http"},
        {"exp": int(time.time()) - 5},
        {"exp": None},
        {"exp": "soon"},
        {"exp": 10**400},
        {"nbf": int(time.time()) + 3600 * 24},
        {"sub": None},
        {"sub": 7},
        {"tenant": None},
        {"tenant": "../local"},
        {"tenant": ["acme"]},
    ],
    ids=lambda changes: str(next(iter(changes))),
)
async def test_a_token_with_a_wrong_claim_is_refused(ours, theirs, changes):
    assert (await ours.verify(theirs.token(aud=["a", AUDIENCE])))[:2] == ("acme", "agent-7")
    with pytest.raises(BadTokenError):
        await ours.verify(theirs.token(**changes))


async def test_a_token_that_the_issuer_did_not_sign_is_refused(ours, theirs):
    header, claims, signature = theirs.token().split(".")
    as_secret = f"{encoded({'alg': 'HS256', 'kid': 'first'})}.{claims}"
    public = theirs.keys["first"].as_pem(private=False)
    for token in (
        f"{encoded({'alg': 'none', 'kid': 'first'})}.{claims}.",
        f"{as_secret}.{encoded(hmac.digest(public, as_secret.encode(), 'sha256'))}",
        f"{header}.{theirs.token(tenant='globex').split('.')[1]}.{signature}",
        f"{encoded({'alg': 'RS256', 'kid': 'first'})}.{claims}.{signature}",
        f"{encoded({'alg': ['ES256'], 'kid': {}})}.{claims}.{signature}",
        theirs.token(jwk.ECKey.generate_key("P-256", {"kid": "first"})),
        *("", "é.é.é", f"{encoded(b'[' * 9000)}.a.a"),
    ):
        with pytest.raises(BadTokenError):
            await ours.verify(token)
    assert await ours.verify(f"{header}.{claims}.{signature}")


async def test_keys_rotate_and_strangers_cannot_have_them_fetched_at_will(ours, theirs, clock):
    old = theirs.token()
    await ours.verify(old)
    theirs.keys["second"] = jwk.RSAKey.generate_key(2048, {"kid": "second"})
    new = theirs.token(theirs.keys["second"], "RS256")
    for _ in range(5):
        with pytest.raises(BadTokenError):
            await ours.verify(new)
    clock.now_s += oauth.FETCH_AT_MOST_EVERY_S
    assert await ours.verify(new)
    del theirs.keys["first"]
    assert (bool(await ours.verify(old)), theirs.fetches) == (True, 2)
    clock.now_s += oauth.KEYS_FRESH_S + 1
    with pytest.raises(BadTokenError):
        await ours.verify(old)


async def test_an_issuer_that_is_down_is_outlasted_for_a_while_and_no_longer(ours, theirs, clock):
    await ours.verify(theirs.token())
    theirs.is_down, clock.now_s = True, oauth.KEYS_USABLE_S - 60
    assert await ours.verify(theirs.token())
    clock.now_s += 60
    with pytest.raises(HostFaultError):
        await ours.verify(theirs.token())


@pytest.mark.parametrize(
    "change", [{"issuer": "https://example.com"}, {"jwks_uri": "file:///keys"}]
)
async def test_metadata_must_be_the_issuers_own(ours, theirs, clock, change):
    honest, theirs.metadata = theirs.metadata, theirs.metadata | change
    with pytest.raises(HostFaultError):
        await ours.verify(theirs.token())
    theirs.metadata, theirs.metadata_path = honest, "/realm/.well-known/openid-configuration"
    clock.now_s += oauth.FETCH_AT_MOST_EVERY_S
    assert await ours.verify(theirs.token())
