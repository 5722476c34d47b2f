"""Downloading one file into memory, through the host's proxy and with its CAs."""

import io
from contextlib import aclosing

import anyio
import httpx2
from anyio import to_thread

_MAX_REDIRECTS = 5
SILENCE_TIMEOUT_S = 30


class DownloadError(Exception):
    """Why a file could not be had, or is not the one wanted. The caller adds the remedy."""


async def download(url: str, max_bytes: int, timeout_s: float) -> bytes:
    try:
        async with await to_thread.run_sync(_make_client) as client:
            with anyio.fail_after(timeout_s):
                return await _follow_redirects(client, client.build_request("GET", url), max_bytes)
    except TimeoutError as error:
        raise DownloadError(f"the download took over {timeout_s} s") from error
    except httpx2.TimeoutException as error:
        raise DownloadError(f"the server was silent for {SILENCE_TIMEOUT_S} s") from error
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        raise DownloadError(
            f"the download failed ({str(error) or type(error).__name__})"
        ) from error


def _make_client() -> httpx2.AsyncClient:
    """Blocks, on reading the CA certificates."""
    try:
        return httpx2.AsyncClient(
            # The body is read undecoded, so that it cannot inflate past the size limit.
            headers={"Accept-Encoding": "identity"},
            timeout=SILENCE_TIMEOUT_S,
        )
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
        # Only the error's type: its text can quote a proxy's URL, password included.
        raise DownloadError(
            f"the proxy or CA variables of this host cannot be used ({type(error).__name__})"
        ) from None


async def _follow_redirects(
    client: httpx2.AsyncClient, request: httpx2.Request, max_bytes: int
) -> bytes:
    # The client could follow them itself, but it would read each one's body, without a limit.
    for _ in range(_MAX_REDIRECTS + 1):
        async with aclosing(await client.send(request, stream=True)) as response:
            if response.next_request is None:
                return await _read_body(response, max_bytes)
            if request.url.scheme == "https" and response.next_request.url.scheme != "https":
                raise DownloadError("the server redirected to an address without TLS")
            request = response.next_request
    raise DownloadError(f"the server redirected more than {_MAX_REDIRECTS} times")


async def _read_body(response: httpx2.Response, max_bytes: int) -> bytes:
    if response.status_code != 200:
        raise DownloadError(f"the server answered HTTP {response.status_code}")
    body = io.BytesIO()
    async with aclosing(response.aiter_raw()) as chunks:
        async for chunk in chunks:
            body.write(chunk)
            if body.tell() > max_bytes:
                raise DownloadError(f"the download is larger than {max_bytes} bytes")
    return body.getvalue()
