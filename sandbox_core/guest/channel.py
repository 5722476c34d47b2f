"""The host's end of the connection to an agent: many requests at once, though it can break.

The agent is a hostile peer. It is only read while someone waits for an answer, it may only answer
what was asked, and every wait and buffer here has a limit.
"""

import itertools
import math
import secrets
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import ByteStream

from sandbox_core.guest.agent.codec import (
    MAX_FIELDS_BYTES,
    MAX_PAYLOAD_BYTES,
    SYNC,
    Decoder,
    Fields,
    Frame,
    Marker,
    ProtocolError,
    encode,
)

_RECEIVE_BYTES = 256 * 1024
_REDIAL_S = 0.005
_MAX_REDIAL_S = 0.1
_FIRST_PROBE_S = 0.1
_LAST_PROBE_S = 2
# An earlier conversation can leave the rest of a few answers on the connection.
_MAX_STALE_BYTES = 4 * (MAX_FIELDS_BYTES + MAX_PAYLOAD_BYTES)
_MAX_STALE_EVENTS = 1024
_MAX_UNANSWERED = 1024


class UnresponsiveError(Exception):
    """The agent did not answer in time. It may yet."""


class ClosedError(Exception):
    """The channel was closed on our side. The request may or may not have been carried out."""


class _Conversation:
    """One connection, from `SYNC` until it breaks. Whoever waits takes a turn at reading it."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._decoder = Decoder()
        self._sending = anyio.Lock(fast_acquire=True)
        self._opening = SYNC
        # From a random start, so that an answer in an earlier conversation is not taken for ours.
        self._ids = itertools.count(secrets.randbits(48))
        self._probe_gap_s = _FIRST_PROBE_S
        self._probe_at = anyio.current_time() + _FIRST_PROBE_S
        self._answered = False
        self._stale_bytes = 0
        self._stale_events = 0
        # A request whose caller has left stays here, as an empty list that nobody reads.
        self._unanswered: dict[int, list[Frame]] = {}
        self._reading = False
        self._turn = anyio.Event()
        self.failure: Exception | None = None

    async def ask(self, fields: Fields, payload: bytes) -> Frame:
        answer = await self._submit(fields, payload)
        while not answer:
            if self.failure is not None:
                raise type(self.failure)(*self.failure.args)
            if self._reading:
                await self._turn.wait()
                continue
            with anyio.CancelScope(deadline=self._probe_at) as quiet:
                await self._read()
            if quiet.cancelled_caught:
                await self._probe()
        return answer[0]

    async def _probe(self) -> None:
        """Find out whether a young connection is still there.

        A guest that has just been saved or restored resets its vsock connections. That can hit
        one made a moment later, and the host only learns of it by sending something.
        """
        self._probe_gap_s *= 2
        young = self._probe_gap_s <= _LAST_PROBE_S
        self._probe_at = anyio.current_time() + self._probe_gap_s if young else math.inf
        await self._submit({"op": "ping"}, b"")

    async def _submit(self, fields: Fields, payload: bytes) -> list[Frame]:
        """Send a request, and return the list into which its answer will be put."""
        if len(self._unanswered) >= _MAX_UNANSWERED:
            await self.end(ConnectionError())
        request_id = next(self._ids)
        data = encode(Frame({**fields, "id": request_id}, payload))
        answer: list[Frame] = []
        async with self._sending:
            if self.failure is None:
                self._unanswered[request_id] = answer
                await self._send(data)
        return answer

    async def _send(self, data: bytes) -> None:
        opening, self._opening = self._opening, b""
        try:
            await self._stream.send(opening + data)
        except BaseException as error:
            # Part of a frame may have gone out, and only a new conversation undoes that.
            await self.end(ConnectionError())
            if not isinstance(error, anyio.BrokenResourceError | anyio.ClosedResourceError):
                raise

    async def _read(self) -> None:
        self._reading = True
        try:
            self._take(await self._stream.receive(_RECEIVE_BYTES))
        except (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self.end(ConnectionError())
        except ProtocolError as error:
            await self.end(error)
        finally:
            self._reading = False
            self._turn.set()
            self._turn = anyio.Event()

    def _take(self, data: bytes) -> None:
        self._decoder.feed(data)
        self._stale_bytes += 0 if self._answered else len(data)
        while True:
            try:
                event = self._decoder.next_event()
                if event is Marker.NEED_DATA:
                    break
                self._deliver(event)
            except ProtocolError:
                self._stale_events += 1
                if self._answered or self._stale_events > _MAX_STALE_EVENTS:
                    raise
        if not self._answered and self._stale_bytes > _MAX_STALE_BYTES:
            raise ProtocolError("endless data that is not an answer")

    def _deliver(self, event: Frame | Marker) -> None:
        request_id = event.fields.get("id") if isinstance(event, Frame) else None
        if not isinstance(request_id, int) or request_id not in self._unanswered:
            raise ProtocolError("a frame that answers no request")
        assert isinstance(event, Frame)
        self._unanswered.pop(request_id).append(event)
        self._answered = True

    async def end(self, failure: Exception) -> None:
        if self.failure is None:
            self.failure = failure
            self._turn.set()
            # Closing is part of every clean-up, so it must not raise the caller's cancellation.
            with anyio.CancelScope(shield=True):
                await anyio.aclose_forcefully(self._stream)


class Channel:
    def __init__(self, connect: Callable[[], Awaitable[ByteStream]]) -> None:
        self._connect = connect
        self._connecting = anyio.Lock(fast_acquire=True)
        self._conversation: _Conversation | None = None
        self._closed = False

    async def ask(
        self, fields: Callable[[], Fields], payload: bytes = b"", *, timeout_s: float
    ) -> Frame:
        """Send a request, again if the connection breaks, until it is answered.

        `fields` is called for each attempt, so that a time in it is fresh. Raises
        UnresponsiveError, ProtocolError, ClosedError, or whatever says that the engine is gone.
        """
        delay_s = _REDIAL_S
        with anyio.move_on_after(timeout_s):
            while True:
                try:
                    conversation = await self._current()
                    return await conversation.ask(fields(), payload)
                except ConnectionError:
                    await anyio.sleep(delay_s)
                    delay_s = min(2 * delay_s, _MAX_REDIAL_S)
        raise UnresponsiveError(f"it did not answer for {timeout_s:g} s")

    async def _current(self) -> _Conversation:
        async with self._connecting:
            if not self._closed and (self._conversation is None or self._conversation.failure):
                self._conversation = _Conversation(await self._connect())
            if self._closed:
                await self.aclose()
                raise ClosedError
            assert self._conversation is not None
            return self._conversation

    async def aclose(self) -> None:
        """Fail every request, now and later, with ClosedError."""
        self._closed = True
        if self._conversation is not None:
            await self._conversation.end(ClosedError())
