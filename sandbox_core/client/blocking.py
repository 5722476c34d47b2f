"""The API's blocking twin. Each method takes its signature and its docs from the async one."""

import functools
from collections.abc import Awaitable, Callable, Iterator
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import anyio
from anyio.from_thread import start_blocking_portal

from sandbox_core.client.files import AsyncWatch
from sandbox_core.client.jobs import AsyncJob, Output
from sandbox_core.client.machines import AsyncFirecell, AsyncMachine

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Result = TypeVar("_Result")


def _blocking(
    method: Callable[Concatenate[Any, _P], Awaitable[_T]], convert: Callable[[_T], _Result]
) -> Callable[Concatenate[Any, _P], _Result]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: Any, /, *arguments: _P.args, **options: _P.kwargs) -> _Result:
        # Callbacks run in the caller's thread, where they may block and Ctrl-C reaches them.
        due = SimpleQueue[tuple[Callable[[], object], anyio.Event] | None]()

        async def hand_over(callback: Callable[[object], object], value: object) -> None:
            due.put((functools.partial(callback, value), done := anyio.Event()))
            await done.wait()

        for name, callback in options.items():
            if name.startswith("on_") and callable(callback):
                options[name] = functools.partial(hand_over, callback)
        # In a thread of its own, so that it works in a notebook too. Any exception cancels it.
        with start_blocking_portal() as portal:
            result = portal.start_task_soon(lambda: method(self._twin, *arguments, **options))
            result.add_done_callback(lambda _: due.put(None))
            for call_back, done in iter(due.get, None):
                call_back()
                portal.call(done.set)
            return convert(result.result())

    return call


def _plain(
    method: Callable[Concatenate[Any, _P], Awaitable[_T]],
) -> Callable[Concatenate[Any, _P], _T]:
    return _blocking(method, lambda result: result)


class Job:
    """One reader and writer of a job. Each such object has its own place in the output."""

    def __init__(self, twin: AsyncJob) -> None:
        """Get one from a machine's `start`, `job` or `jobs`."""
        self._twin = twin
        self.name, self.pid, self.label = twin.name, twin.pid, twin.label

    def __repr__(self) -> str:
        return f"<Job {self.name}>"

    @property
    def missed_bytes(self) -> int:
        return self._twin.missed_bytes

    def stream(self, *, skip_gaps: bool = False) -> Iterator[Output]:
        """All that `read` gives. The job waits for a slow loop, for up to two minutes a turn."""
        return iter(lambda: self.read(skip_gaps=skip_gaps), None)

    read = _plain(AsyncJob.read)
    wait = _plain(AsyncJob.wait)
    write = _plain(AsyncJob.write)
    close_stdin = _plain(AsyncJob.close_stdin)
    signal = _plain(AsyncJob.signal)
    kill = _plain(AsyncJob.kill)
    resize = _plain(AsyncJob.resize)


class Watch:
    """What happens in a directory. Leaving it as a context manager closes it."""

    def __init__(self, twin: AsyncWatch) -> None:
        """Get one from a machine's `watch`."""
        self._twin = twin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        _plain(AsyncWatch.__aexit__)(self)

    read = _plain(AsyncWatch.read)
    close = _plain(AsyncWatch.close)


def _machines(twins: list[AsyncMachine]) -> list["Machine"]:
    return [Machine(each) for each in twins]


def _machine(twin: AsyncMachine) -> "Machine":
    return Machine(twin)


class Machine:
    """One machine. Leaving it as a context manager destroys it."""

    def __init__(self, twin: AsyncMachine) -> None:
        """Get one from Firecell, or by forking."""
        self._twin = twin
        self.name = twin.name

    def __repr__(self) -> str:
        return f"<Machine {self.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        _plain(AsyncMachine.__aexit__)(self)

    exec = _plain(AsyncMachine.exec)
    run = _plain(AsyncMachine.run)
    start = _blocking(AsyncMachine.start, Job)
    job = _blocking(AsyncMachine.job, Job)
    jobs = _blocking(AsyncMachine.jobs, lambda twins: [Job(each) for each in twins])
    run_code = _plain(AsyncMachine.run_code)
    contexts = _plain(AsyncMachine.contexts)
    remove_context = _plain(AsyncMachine.remove_context)
    read = _plain(AsyncMachine.read)
    read_into = _plain(AsyncMachine.read_into)
    write = _plain(AsyncMachine.write)
    read_page = _plain(AsyncMachine.read_page)
    edit = _plain(AsyncMachine.edit)
    stat = _plain(AsyncMachine.stat)
    list = _plain(AsyncMachine.list)
    mkdir = _plain(AsyncMachine.mkdir)
    move = _plain(AsyncMachine.move)
    remove = _plain(AsyncMachine.remove)
    watch = _blocking(AsyncMachine.watch, Watch)
    diff = _plain(AsyncMachine.diff)
    copy_in = _plain(AsyncMachine.copy_in)
    copy_out = _plain(AsyncMachine.copy_out)
    info = _plain(AsyncMachine.info)
    fork = _blocking(AsyncMachine.fork, _machine)
    forks = _blocking(AsyncMachine.forks, _machines)
    checkpoint = _plain(AsyncMachine.checkpoint)
    restore = _plain(AsyncMachine.restore)
    delete_checkpoint = _plain(AsyncMachine.delete_checkpoint)
    suspend = _plain(AsyncMachine.suspend)
    set_egress = _plain(AsyncMachine.set_egress)
    set_networks = _plain(AsyncMachine.set_networks)
    expose = _plain(AsyncMachine.expose)
    unexpose = _plain(AsyncMachine.unexpose)
    save_snapshot = _plain(AsyncMachine.save_snapshot)
    extend = _plain(AsyncMachine.extend)
    destroy = _plain(AsyncMachine.destroy)
    replace_with = _plain(AsyncMachine.replace_with)


class Firecell:
    """Where machines come from. Every call raises FirecellError if it cannot be carried out."""

    def __init__(
        self, url: str | None = None, *, token: str | None = None, tenant: str | None = None
    ) -> None:
        """With a `url`, a `firecell serve` and the tenant of `token`. Without, this host."""
        self._twin = AsyncFirecell(url, token=token, tenant=tenant)

    create = _blocking(AsyncFirecell.create, _machine)
    get = _blocking(AsyncFirecell.get, _machine)
    machines = _blocking(AsyncFirecell.machines, _machines)
    info = _plain(AsyncFirecell.info)
    delete_snapshot = _plain(AsyncFirecell.delete_snapshot)
