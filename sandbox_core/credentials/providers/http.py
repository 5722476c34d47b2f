"""One request to a provider's server, and what may be said of its answer."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from sandbox_core.credentials.provider import Order, ProviderError

# GitHub describes each of a token's repositories, of which there may be 500.
MAX_ANSWER_BYTES = 8 * 1024 * 1024
_MAX_LIFETIME_S = 100 * 365 * 86400


@dataclass(frozen=True)
class ProviderResponse:
    status: int
    headers: httpx2.Headers = field(repr=False)
    content: bytes = field(repr=False)
    # Empty unless it was a JSON object.
    body: dict[str, Any] = field(repr=False)

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    def seconds_until(self, moment: Any) -> float | None:
        """Of a time in ISO 8601, by the server's clock, from which ours may differ by minutes."""
        try:
            date = self.headers.get("Date")
            now = parsedate_to_datetime(date) if date else datetime.now(UTC)
            return seconds((datetime.fromisoformat(moment) - now).total_seconds())
        except (ValueError, TypeError, OverflowError):
            return None

    def refusal(
        self, server: str, checks: Mapping[int, str], codes: Collection[str] = ()
    ) -> ProviderError:
        """`checks` says what to look at for a status. Of the body, only one of `codes` is told."""
        code = next((f", {each}" for each in codes if each == self.body.get("error")), "")
        if self.status in checks:
            remedy = f"Have the operator check {checks[self.status]}."
        elif 300 <= self.status < 400:
            remedy = "Redirects are not followed. Have the operator give the final URL."
        elif self.status == 429 or self.status >= 500:
            remedy = "Try again later, or tell the operator."
        else:
            remedy = "Have the operator check the credential's URL and other keys."
        return ProviderError(f"{server} refused (HTTP {self.status}{code}). {remedy}")

    def lacks_secret(self, server: str) -> ProviderError:
        return ProviderError(
            f"{server} answered with no secret (HTTP {self.status}). "
            "Have the operator check the credential's URL and other keys."
        )


async def send(
    order: Order, method: str, url: str, headers: Mapping[str, str], **content: Any
) -> ProviderResponse:
    """`content` is httpx's `json`, `data` or `content`."""
    # Compressed, a small answer could expand to any size.
    headers = {"Accept": "application/json", "Accept-Encoding": "identity", **headers}
    received = bytearray()
    async with order.http.stream(method, url, headers=headers, **content) as sent:
        if sent.headers.pop("Content-Encoding", "identity").lower() == "identity":
            async for chunk in sent.aiter_bytes():
                received += chunk
                if len(received) > MAX_ANSWER_BYTES:
                    raise ProviderError(
                        "Its provider's answer is too long. Have the operator check its URL."
                    )
    body = {}
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(received), dict):
            body = parsed
    return ProviderResponse(sent.status_code, sent.headers, bytes(received), body)


def seconds(value: object) -> float | None:
    """A lifetime as servers write it, which may be in quotes. Zero means that there is none."""
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if 0 < number < _MAX_LIFETIME_S else None
