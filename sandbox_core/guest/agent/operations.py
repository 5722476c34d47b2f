"""What the host can ask of the agent. Each public method is an `op`."""

import os
import signal
import traceback

from .cgroups import Cgroup
from .commands import Child, default_environment, start_command
from .identity import Identity
from .job import Job
from .jobs import Jobs
from .line import Request
from .loop import Loop
from .protocol import HOMES, RefusedError
from .root import Root


class Operations:
    def __init__(self, loop: Loop, root: Root) -> None:
        self._loop = loop
        self._root = root
        self._identity = Identity(root)
        self._jobs = Jobs(loop)

    def __call__(self, request: Request) -> None:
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
        job = self._jobs.find(fields["job"]) or self._start(request)
        self._wait(request, job)

    def _start(self, request: Request) -> Job:
        fields = request.fields
        user, interactive = fields["user"], fields["interactive"]

        def spawn(cgroup: Cgroup) -> Child:
            return start_command(
                self._root,
                cgroup,
                fields["command"],
                user=user,
                cwd=os.path.join(HOMES[user], fields["cwd"]) if fields["cwd"] else HOMES[user],
                environment=default_environment(user) | fields["env"],
                with_stdin=bool(request.payload),
                interactive=interactive,
                descriptors={},
            )

        job = self._jobs.start(
            fields["job"], spawn, timeout_s=fields["timeout_s"], interactive=interactive
        )
        if request.payload:
            job.stdin.write(request.payload, close=not interactive)
        return job

    def wait(self, request: Request) -> None:
        """Answer when the job has ended, with its output, or after `wait_s`, without."""
        self._wait(request, self._jobs.get(request.fields["job"]))

    def _wait(self, request: Request, job: Job) -> None:
        def answer() -> None:
            self._loop.cancel(timer)
            job.listeners.remove(on_change)
            request.answer(*job.report(with_output=job.end is not None))

        def on_change() -> None:
            if job.end is not None:
                answer()

        timer = self._loop.call_later(request.fields["wait_s"], answer)
        job.listeners.append(on_change)
        on_change()

    def read(self, request: Request) -> None:
        """Answer at once, with the output so far."""
        request.answer(*self._jobs.get(request.fields["job"]).report(with_output=True))

    def signal(self, request: Request) -> None:
        self._jobs.send(request.fields["job"], signal.Signals[f"SIG{request.fields['signal']}"])
        request.answer()
