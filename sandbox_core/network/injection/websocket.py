"""Taking secrets out of what a WebSocket server sends (RFC 6455, section 5).

A message is searched as a whole, however the server has cut it into frames. The client gets the
same messages, perhaps cut elsewhere, which the protocol allows where there is no extension.
"""

import anyio.lowlevel

from policies.output import Mask
from sandbox_core.network.http import OutageError
from sandbox_core.network.messages import Body, BodyReader, Headers, without
from sandbox_core.network.streams import CHUNK_BYTES

_FINAL, _RESERVED, _CONTROL, _OPCODE, _MASKED = 0x80, 0x70, 0x08, 0x0F, 0x80
_CONTINUATION = 0
_MAX_SHORT_BYTES = 125
# What stands in place of a length, and how many bytes then hold it.
_LONG_LENGTHS = {126: 2, 127: 8}
_UNREADABLE = "its WebSocket frames cannot be searched for the secret"


def request_headers(headers: Headers) -> Headers:
    """An extension could compress."""
    return without(headers, [b"sec-websocket-extensions"])


async def scrubbed(mask: Mask, received: Body) -> Body:
    """Raises OutageError."""
    reader, is_mid_message = BodyReader(received), False
    try:
        while await reader.has_more():
            await anyio.lowlevel.checkpoint()  # One chunk can hold thousands of frames.
            first, size_bytes = await reader.exactly(2)
            if first & _RESERVED or size_bytes & _MASKED:
                raise OutageError(_UNREADABLE)
            if size_bytes in _LONG_LENGTHS:
                size_bytes = int.from_bytes(await reader.exactly(_LONG_LENGTHS[size_bytes]))
            opcode, is_final = first & _OPCODE, bool(first & _FINAL)
            if opcode & _CONTROL:
                if size_bytes > _MAX_SHORT_BYTES:
                    raise OutageError(_UNREADABLE)
                yield _frame(first, mask.whole(await reader.exactly(size_bytes)))
                continue
            if is_mid_message != (opcode == _CONTINUATION):
                raise OutageError(_UNREADABLE)
            is_mid_message = not is_final
            while size_bytes > CHUNK_BYTES:
                yield _frame(opcode, mask.feed(await reader.exactly(CHUNK_BYTES)))
                opcode, size_bytes = _CONTINUATION, size_bytes - CHUNK_BYTES
            shown = mask.feed(await reader.exactly(size_bytes))
            yield _frame(first & _FINAL | opcode, shown + (mask.finish() if is_final else b""))
    except EOFError:
        raise OutageError("the server broke off in a WebSocket frame") from None


def _frame(first: int, payload: bytes) -> bytes:
    size_bytes = len(payload)
    if size_bytes <= _MAX_SHORT_BYTES:
        return bytes([first, size_bytes]) + payload
    mark = 126 if size_bytes < 2**16 else 127
    return bytes([first, mark]) + size_bytes.to_bytes(_LONG_LENGTHS[mark]) + payload
