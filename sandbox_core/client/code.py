"""The methods of a machine that run cells for programs."""

import base64
import inspect
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from sandbox_core.api import code as api
from sandbox_core.api.jobs import CellError
from sandbox_core.api.streams import StartJob
from sandbox_core.client.commands import AsyncCommands
from sandbox_core.client.jobs import OnOutput, RunResult
from sandbox_core.client.transport import MAX_READ_BYTES
from sandbox_core.client.waiting import clean_up
from sandbox_core.errors import FirecellError, limit_reached

Language = Literal["python", "javascript"]


@dataclass(frozen=True)
class Display:
    """Something that a cell has shown, in each form that it has. It is not sanitized."""

    # By media type, as in Jupyter.
    data: Mapping[str, Any] = field(repr=False)
    # Whether it is the cell's last value.
    is_result: bool

    @property
    def text(self) -> str | None:
        return self.data.get("text/plain")

    @property
    def html(self) -> str | None:
        return self.data.get("text/html")

    @property
    def table(self) -> Mapping[str, Sequence[Any]] | None:
        """A pandas DataFrame's values, by column."""
        return self.data.get(api.TABLE)

    @property
    def image(self) -> bytes | None:
        """A PNG, or else a JPEG."""
        encoded = self.data.get("image/png") or self.data.get("image/jpeg")
        return base64.b64decode(encoded) if encoded else None


@dataclass(frozen=True, kw_only=True)
class CodeResult(RunResult):
    """All of it is a guest's own, and is not sanitized. What went to a callback is not kept."""

    # The last value, as text.
    result: str | None
    # In order. The last value is among them.
    displays: Sequence[Display]
    error: CellError | None
    execution_count: int | None
    # Whether the state from earlier cells is gone.
    context_lost: bool

    @property
    def images(self) -> list[bytes]:
        return [image for each in self.displays if (image := each.image) is not None]


class _Collector:
    def __init__(self, callbacks: Mapping[str, Callable[[Any], object] | None]) -> None:
        self._callbacks = callbacks
        self._events = api.CellEvents()
        self._streams = {"stdout": bytearray(), "stderr": bytearray()}
        self._displays: list[Display] = []
        self._kept_bytes = 0
        self._result: str | None = None
        self._end: api.EndEvent | None = None

    async def feed(self, data: bytes) -> None:
        for event, size_bytes in self._events.feed(data):
            if isinstance(event, api.EndEvent):
                self._end = event
            elif isinstance(event, api.StreamEvent):
                await self._take(event.type, event.data, len(event.data))
            else:
                display = Display(event.data, event.is_result)
                self._result = display.text if display.is_result else self._result
                await self._take(event.type, display, size_bytes)

    async def _take(self, kind: str, item: bytes | Display, size_bytes: int) -> None:
        if (callback := self._callbacks[kind]) is not None:
            if inspect.isawaitable(taken := callback(item)):
                await taken
            return
        self._kept_bytes += size_bytes
        if self._kept_bytes > MAX_READ_BYTES:
            raise limit_reached(
                f"The output is over {MAX_READ_BYTES} bytes. Take it with on_stdout, on_stderr "
                "and on_display."
            )
        if isinstance(item, Display):
            self._displays.append(item)
        else:
            self._streams[kind] += item  # A list of tiny pieces would outgrow what is counted.

    def result(self, ran: RunResult) -> CodeResult:
        end, fields = self._end, dict(vars(ran))
        fields |= {name: bytes(kept) for name, kept in self._streams.items()}
        return CodeResult(
            **fields,
            result=self._result,
            displays=self._displays,
            error=end.error if end else None,
            execution_count=end.execution_count if end else None,
            context_lost=end is None or end.context_lost or end.context_was_lost,
        )


class AsyncCode(AsyncCommands):
    async def run_code(
        self,
        code: str,
        *,
        language: Language = "python",
        context: str = api.DEFAULT_CONTEXT,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str = "agent",
        timeout_s: float = 600,
        credentials: Sequence[str] | None = None,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
        on_display: Callable[[Display], object] | None = None,
    ) -> CodeResult:
        """Run a cell to its end, in a context that keeps its state. Cancelling interrupts it.

        An error in the code is a normal result. `env` is for this cell; `cwd`, for a new context.
        """
        request = api.StartCell.parse(
            {
                "machine": self.name,
                "code": code,
                "language": language,
                "context": context,
                "cwd": cwd,
                "env": env,
                "user": user,
                "timeout_s": timeout_s,
                "credentials": credentials,
                "reader": secrets.token_hex(8),
                "unread": "hang_up",
                "wait_s": 1,
                "request_id": secrets.token_hex(16),
            }
        )
        collector = _Collector({"stdout": on_stdout, "stderr": on_stderr, "display": on_display})
        job = await self._start(cast(StartJob, request))  # It has all that starting looks at.
        try:
            return collector.result(await job.wait(on_stdout=collector.feed))
        except BaseException:
            with suppress(FirecellError):  # With no reader, it is then interrupted anyway.
                await clean_up(job.kill)
            raise

    async def contexts(self) -> list[api.ContextInfo]:
        """Those of `run_code`, the oldest first."""
        return (await self._transport.call(api.ListContexts(machine=self.name))).contexts

    async def remove_context(
        self, context: str, *, language: Language = "python", user: str = "agent"
    ) -> None:
        """End its processes and cells. The next cell that names it starts afresh."""
        which = {"context": context, "language": language, "user": user}
        await self._transport.call(api.RemoveContext.parse({"machine": self.name, **which}))
