"""The bytes of two streams into each other."""

from sandbox_core.concurrency.tasks import all_of
from sandbox_core.network.streams import Stream


async def tunnel(one: Stream, other: Stream) -> None:
    """Until both directions have ended. One can go on after the other has."""
    await all_of(lambda: _copy(one, other), lambda: _copy(other, one))
    one.linger()
    other.linger()


async def _copy(source: Stream, sink: Stream) -> None:
    while data := await source.receive():
        try:
            await sink.send(data)
        except ConnectionError:
            # Its last words may be on their way. The other direction brings them, and the end.
            return
    try:
        await sink.send_eof()
    except OSError:
        return
