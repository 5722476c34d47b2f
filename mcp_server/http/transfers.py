"""Transfer URLs. Each is a secret that allows one copy, and lives only in this process."""

import math
import secrets
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from mcp_server.http.allowances import shares
from mcp_server.http.auth.principal import Principal
from mcp_server.http.problems import try_later
from sandbox_core.api.hosted import OfferDownload, OfferUpload
from sandbox_core.errors import not_found

PATH = "/v1/transfers/{secret}"
LIFETIME_S = 300
MAX_PER_TENANT = 256
Offer = OfferUpload | OfferDownload


@dataclass(frozen=True)
class Transfer:
    principal: Principal
    request: Offer
    expires_at: float


class Transfers:
    def __init__(self, url: str, clock: Callable[[], float] = time.time) -> None:
        self._url = url
        self._clock = clock
        self._waiting: dict[str, Transfer] = {}

    def offer(self, principal: Principal, request: Offer) -> tuple[str, float]:
        """The URL, and when it expires."""
        now = self._clock()
        self._waiting = {key: each for key, each in self._waiting.items() if each.expires_at > now}
        taken = Counter(a for each in self._waiting.values() for a in shares(each.principal, 1))
        if any(taken[each] >= most for each, most in shares(principal, MAX_PER_TENANT).items()):
            raise try_later("You have too many unused transfer URLs. Use some, or let them expire.")
        secret = secrets.token_urlsafe(32)
        expires_at = min(now + LIFETIME_S, principal.expires_at or math.inf)
        self._waiting[secret] = Transfer(principal, request, expires_at)
        return self._url + PATH.format(secret=secret), expires_at

    def find(self, secret: str, kind: type[Offer]) -> Transfer:
        transfer, now = self._waiting.get(secret), self._clock()
        if not transfer or type(transfer.request) is not kind or transfer.expires_at <= now:
            raise not_found(
                "This transfer URL is wrong, used or expired, or is for the other direction. Get "
                "another from copy_in or copy_out."
            )
        return transfer

    def use(self, secret: str, kind: type[Offer]) -> None:
        self.find(secret, kind)
        del self._waiting[secret]
