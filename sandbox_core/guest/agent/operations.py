"""What the host can ask of the agent. Each public method is an `op`."""

import os
import signal
import traceback

from . import shells
from .cgroups import Cgroup
from .commands import Child, default_environment, start_command
from .identity import Identity
from .job import Job
from .jobs import Jobs
from .line import Request
from .loop import Loop
from .protocol import HOMES, RefusedError
from .root import Root
from .waiting import Wait
from .workers import Workers

_MAX_REMEMBERED_REQUESTS = 128


class Operations:
    def __init__(self, loop: Loop, root: Root) -> None:
        self._loop = loop
        self._root = root
        self._identity = Identity(root)
        self._jobs = Jobs(loop)
        self._shells = shells.Shells()
        self._workers = Workers(loop, root)
        self._done_once: dict[str, Request] = {}

    def __call__(self, request: Request) -> None:
        if (once := request.fields.get("once")) is not None:
            if once in self._done_once:
                self._done_once[once].repeated_by(request)
                return
            self._done_once[once] = request
            if len(self._done_once) > _MAX_REMEMBERED_REQUESTS:
                del self._done_once[next(iter(self._done_once))]
        try:
            getattr(self, request.fields["op"])(request)
        except RefusedError as error:
            request.refuse(error)
        except Exception as error:
            traceback.print_exc()
            request.refuse(RefusedError("fault", repr(error)))

    def ping(self, request: Request) -> None:
        request.answer()

    def sync(self, request: Request) -> None:
        """Write everything out, so that the disk is whole without the memory."""
        os.sync()
        request.answer()

    def refresh(self, request: Request) -> None:
        """Set the clock, reseed the kernel from the payload and, if given one, take a new name."""
        self._identity.refresh(request.fields["time_ns"], request.payload)
        if request.fields["identity"]:
            self._identity.rename(**request.fields["identity"])
        request.answer()

    def start(self, request: Request) -> None:
        """Start a job unless it exists, with the payload as its stdin, then do as `wait`."""
        fields = request.fields
        for name in fields["forget"]:
            self._jobs.forget(name)
        Wait(self._loop, request, self._jobs.find(fields["job"]) or self._start(request))

    def _start(self, request: Request) -> Job:
        user, shell = request.fields["user"], request.fields["shell"]
        state = shells.State(HOMES[user], default_environment(user))
        if shell is None:
            return self._start_from(state, request, (request.fields["command"],), {})
        state = self._shells.state(user, shell, state)
        saved = os.memfd_create("shell")

        def keep_state() -> None:
            if job.end is not None:
                self._shells.keep(user, shell, saved)
                os.close(saved)

        try:
            arguments = (shells.SCRIPT, request.fields["command"])
            job = self._start_from(state, request, arguments, {shells.STATE_DESCRIPTOR: saved})
        except BaseException:
            os.close(saved)
            raise
        job.listeners.append(keep_state)
        return job

    def _start_from(
        self,
        state: shells.State,
        request: Request,
        arguments: tuple[str, ...],
        descriptors: dict[int, int],
    ) -> Job:
        fields = request.fields
        user, interactive = fields["user"], fields["interactive"]

        def spawn(cgroup: Cgroup) -> Child:
            return start_command(
                self._root,
                cgroup,
                arguments,
                user=user,
                cwd=os.path.join(HOMES[user], fields["cwd"]) if fields["cwd"] else state.cwd,
                environment=state.environment | fields["env"],
                with_stdin=bool(request.payload),
                interactive=interactive,
                descriptors=descriptors,
            )

        job = self._jobs.start(
            fields["job"], spawn, timeout_s=fields["timeout_s"], interactive=interactive
        )
        if request.payload:
            job.write(request.payload, close=not interactive)
        return job

    def wait(self, request: Request) -> None:
        Wait(self._loop, request, self._jobs.get(request.fields["job"]))

    def write_stdin(self, request: Request) -> None:
        self._jobs.get(request.fields["job"]).write(request.payload, close=request.fields["close"])
        request.answer()

    def files(self, request: Request) -> None:
        """Have a worker run the function of `files` that `action` names."""
        self._workers.submit(request)

    def read(self, request: Request) -> None:
        """Answer at once, with the output so far."""
        request.answer(*self._jobs.get(request.fields["job"]).report(with_output=True))

    def signal(self, request: Request) -> None:
        self._jobs.send(request.fields["job"], signal.Signals[f"SIG{request.fields['signal']}"])
        request.answer()
