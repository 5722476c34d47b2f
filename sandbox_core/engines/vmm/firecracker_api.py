"""A small client for Firecracker's API: HTTP/1.1 and JSON on a Unix socket.

It is our own because there is none to use: the one on PyPI is synchronous, knows nothing of the
jailer, and changes the host's firewall.
"""

import json

import h11
from anyio.abc import ByteStream

from sandbox_core.engines.errors import EngineError

_MAX_RESPONSE_BYTES = 64 * 1024


async def request(stream: ByteStream, method: str, path: str, body: dict[str, object]) -> None:
    """Make one request that succeeds with no content. The caller sets the deadline."""
    content = json.dumps(body).encode()
    headers = [
        ("Host", "localhost"),
        ("Content-Type", "application/json"),
        ("Content-Length", str(len(content))),
    ]
    http = h11.Connection(h11.CLIENT)
    events = (h11.Request(method=method, target=path, headers=headers), h11.Data(content))
    await stream.send(b"".join(http.send(event) or b"" for event in events))

    status, answer, received_bytes = 0, b"", 0
    try:
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                data = await stream.receive()
                received_bytes += len(data)
                if received_bytes > _MAX_RESPONSE_BYTES:
                    raise EngineError(f"Firecracker's answer to {method} {path} is too long")
                http.receive_data(data)
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                answer += event.data
    except h11.RemoteProtocolError as error:
        raise EngineError(f"Firecracker's answer to {method} {path} is not HTTP") from error
    if status != 204:
        raise EngineError(f"Firecracker refused {method} {path}: {answer.decode(errors='replace')}")
