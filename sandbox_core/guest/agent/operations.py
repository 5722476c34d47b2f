"""What the host can ask of the agent. Each public method is an `op`."""

import json
import os
import signal
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress

from . import shells, watches
from .accounts import BUILT_IN, Account, look_up
from .attachments import Attachments
from .cgroups import Cgroup, JobCgroups
from .changes import Changes, printable
from .codec import MAX_PAYLOAD_BYTES, Fields, Frame
from .commands import Child, default_state, start_command, starting_directory
from .connections import (
    drop_outside_connections,
    has_outside_connections,
    probe_outside_connections,
)
from .containers import set_up_containers
from .contexts import Contexts
from .forwards import Forwards
from .identity import GuestIdentity
from .job import GuestJob
from .jobs import GuestJobs
from .loop import Loop
from .privileges import Privileges
from .profiles import Profiles
from .protocol import FORWARDS, MAX_CHANGES_PER_ANSWER, PICTURE_CHUNK_BYTES, RefusedError
from .relays import Relays
from .root import Root
from .setup import Setup
from .systemd import start_systemd
from .transport import HostRequest
from .waiting import Wait, WaitForLeftovers
from .workers import Workers

_MAX_REMEMBERED_REQUESTS = 128


class Operations:
    def __init__(self, loop: Loop, root: Root) -> None:
        self._loop = loop
        self._root = root
        self._identity = GuestIdentity(root)
        self._privileges = Privileges(root)
        self._cgroups = JobCgroups(loop, is_gvisor=root.is_gvisor)
        self._changes = Changes(loop, is_gvisor=root.is_gvisor)
        self._jobs = GuestJobs(loop, self._cgroups, self._changes)
        self._contexts = Contexts(loop, self._cgroups, self._changes, self._jobs)
        self._shells: shells.Shells = {}
        self._profiles = Profiles(root, self._changes.journal)
        self._workers = Workers(loop, root)
        self._watches = watches.Watches(loop, root)
        self._setup = Setup(root)
        self._relays = Relays(loop)
        self._forwards = Forwards(loop, self._relays)
        self._attachments = Attachments(loop, self._jobs)
        self._defaults = {each: default_state(root, each) for each in BUILT_IN.values()}
        self._may_have_connections = True
        self._done_once: dict[str, HostRequest] = {}
        if root.image.systemd:
            start_systemd(loop, root, self._cgroups.make_for_systemd())

    def __call__(self, request: HostRequest) -> None:
        if "time_ns" in request.fields:
            if not self._root.is_gvisor:  # Its clock is the host's.
                time.clock_settime_ns(time.CLOCK_REALTIME, request.fields["time_ns"])
            for job in self._jobs.running:
                job.release_timeout()
            for attachment in self._attachments.by_job.values():
                attachment.renew_leases()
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

    def ping(self, request: HostRequest) -> None:
        request.answer()

    def hold_timeouts(self, request: HostRequest) -> None:
        """Until a request brings the time."""
        self._hold_timeouts()
        request.answer()

    def _hold_timeouts(self) -> None:
        for job in self._jobs.running:
            job.hold_timeout()
        for attachment in self._attachments.by_job.values():
            attachment.hold_leases()

    def is_idle(self, request: HostRequest) -> None:
        request.answer({"idle": self._cgroups.task_count() == self._contexts.idle_tasks()})

    def freeze(self, request: HostRequest) -> None:
        """Get ready to be saved, and name the jobs that the saved guest will have.

        Every process stands still until `refresh`, so none runs in a copy with the original's
        clock or randomness, and a copy can be looked at exactly as it was saved.
        """
        fields = request.fields

        def answer() -> None:
            journal, jobs = self._changes.journal, list(self._jobs.by_name)
            for mark in set(journal.marks) - {*fields["keep_marks"], *jobs}:
                journal.unmark(mark)
            journal.mark(fields["mark"])
            if self._root.is_gvisor:  # Its monotonic clock counts the time that it spends saved.
                self._hold_timeouts()
            else:
                # This spares a restored guest, in which it is ten times slower under emulation.
                self._may_have_connections = has_outside_connections()
            request.answer({"jobs": jobs})

        if fields["sync"]:
            os.sync()  # Most of the work, while processes still run.
        self._cgroups.set_frozen(True)
        if fields["sync"]:
            os.sync()  # The disk is then whole without the memory.
        self._changes.when_caught_up(answer)

    def refresh(self, request: HostRequest) -> None:
        """Reseed the kernel from the payload, take any new name, and let processes run."""
        is_gvisor = self._root.is_gvisor
        if not is_gvisor:  # Which takes all its randomness from the host.
            self._identity.reseed(request.payload)
        if request.fields["drop_connections"] and self._may_have_connections:
            with suppress(OSError):
                (probe_outside_connections if is_gvisor else drop_outside_connections)()
        if request.fields["identity"]:
            self._identity.rename(**request.fields["identity"])
        self._may_have_connections = True
        if request.fields["allow_root"] is not None:
            self._privileges.set(allow_root=request.fields["allow_root"])
        self._cgroups.set_frozen(False)
        request.answer({"allow_root": self._privileges.allow_root})

    def changes(self, request: HostRequest) -> None:
        """Some of the paths that have changed since a mark, in order, less the first `skip`.

        The payload is a list of path, signature before and signature after.
        """
        fields = request.fields

        def answer() -> None:
            if fields["mark"] not in self._changes.journal.marks:
                request.refuse(RefusedError("unknown_mark"))
                return
            before, after, complete = self._changes.journal.since(fields["mark"])
            paths = sorted(after)[fields["skip"] :]
            page, size_bytes = [], 0
            for path in paths[:MAX_CHANGES_PER_ANSWER]:
                page.append(json.dumps((printable(path), before[path], after[path])))
                size_bytes += len(page[-1])
                if size_bytes > MAX_PAYLOAD_BYTES // 2:
                    break
            more = len(page) < len(paths)
            request.answer({"complete": complete, "more": more}, f"[{','.join(page)}]".encode())

        self._changes.when_caught_up(answer)

    def start(self, request: HostRequest) -> None:
        """Start a job unless it exists, then do as `wait`.

        The payload is the command, if that is too long for the fields, and then its stdin.
        """
        self._start_once(request, self._start)

    def start_cell(self, request: HostRequest) -> None:
        """As `start`, with a cell's code as the command."""
        self._start_once(request, self._start_cell)

    def _start_once(self, request: HostRequest, start: Callable[[HostRequest], GuestJob]) -> None:
        fields = request.fields
        for name in fields["forget"]:
            self._jobs.forget(name)
        if fields["setup"] is not None:
            self._setup.apply(fields["setup"])
            self._forwards.follow(set(map(int, fields["setup"].get(FORWARDS, "").split())))
            if self._root.image.systemd:
                set_up_containers(self._root, self._setup.for_containers())
        Wait(self._loop, request, self._jobs.by_name.get(fields["job"]) or start(request))

    def _user(self, fields: Fields) -> tuple[Account, shells.ShellState]:
        account = look_up(self._root, fields["user"])
        state = self._defaults.get(account) or default_state(self._root, account)
        return account, state._replace(environment=self._setup.added_to(state.environment))

    def _start(self, request: HostRequest) -> GuestJob:
        fields, shell = request.fields, None
        account, state = self._user(fields)
        if fields["shell"] is not None:
            shell = shells.ShellRun(self._shells, fields, state)
            state = shell.before
        try:
            job = self._jobs.start(
                fields,
                lambda cgroup: start_command(
                    self._root, self._profiles, cgroup, request, account, state, shell
                ),
            )
        except BaseException:
            if shell is not None:
                shell.close()
            raise
        if shell is not None:
            job.listeners.append(lambda: shell.on_change(job.end))
        stdin = request.payload[fields["command_bytes"] :]
        if fields["attached"]:
            self._attachments.start(job, fields)
        if stdin:
            job.write(stdin, close=not (fields["interactive"] or fields["open_stdin"]))
        return job

    def _start_cell(self, request: HostRequest) -> GuestJob:
        fields = request.fields
        account, state = self._user(fields)

        def spawn(cwd: str, cgroup: Cgroup, command: str, descriptors: Mapping[int, int]) -> Child:
            # The cell's variables are not the interpreter's, which outlives them.
            own = {"command": command, "command_bytes": 0, "cwd": cwd, "env": {}, "lent": {}}
            start = Frame(fields | own, b"")
            return start_command(
                self._root, self._profiles, cgroup, start, account, state, None, descriptors
            )

        code = fields["command"] or request.payload.decode()
        cwd = starting_directory(fields, account, state)
        cell = self._contexts.start_cell(fields, code, cwd, spawn)
        if fields["attached"]:
            self._attachments.start(cell, fields)
        return cell

    def read_picture(self, request: HostRequest) -> None:
        fields = request.fields
        picture = self._contexts.picture(fields["job"], fields["index"])
        request.answer({}, picture[fields["offset"] : fields["offset"] + PICTURE_CHUNK_BYTES])

    def list_contexts(self, request: HostRequest) -> None:
        request.answer({"contexts": self._contexts.listed()})

    def create_context(self, request: HostRequest) -> None:
        cwd = starting_directory(request.fields, *self._user(request.fields))
        request.answer(self._contexts.create(request.fields, cwd).listing)

    def end_context(self, request: HostRequest) -> None:
        self._contexts.end(request.fields)
        request.answer()

    def wait(self, request: HostRequest) -> None:
        Wait(self._loop, request, self._jobs.get(request.fields["job"]))

    def wait_for_leftovers(self, request: HostRequest) -> None:
        WaitForLeftovers(self._loop, request, self._jobs.get(request.fields["job"]))

    def write_stdin(self, request: HostRequest) -> None:
        self._jobs.get(request.fields["job"]).write(request.payload, close=request.fields["close"])
        request.answer()

    def list_jobs(self, request: HostRequest) -> None:
        """The name, pid, label and sizes of output of each job that runs."""
        jobs = [
            (name, job.pid, job.label, job.stdout.size_bytes, job.stderr.size_bytes)
            for name, job in self._jobs.by_name.items()
            if job.end is None
        ]
        request.answer({}, json.dumps(jobs).encode())

    def read_attached(self, request: HostRequest) -> None:
        self._attachments.get(request.fields["job"]).read(request)

    def write_attached(self, request: HostRequest) -> None:
        self._attachments.get(request.fields["job"]).write(request)

    def tend_attached(self, request: HostRequest) -> None:
        """Renew or end a reader's lease, and give the job's terminal any new size."""
        fields = request.fields
        attachment = self._attachments.get(fields["job"])
        if fields["reader"] is not None:
            (attachment.leave if fields["leave"] else attachment.renew)(fields["reader"])
            self._attachments.prune()
        if fields["size"]:
            attachment.job.resize(*fields["size"])
        request.answer()

    def connect(self, request: HostRequest) -> None:
        """Join a server to a new connection to the gateway, which begins with the payload."""
        fields = request.fields
        self._relays.open(fields["port"], request.payload, localhost=fields["localhost"])
        request.answer()

    def files(self, request: HostRequest) -> None:
        """Have a worker run the function of `files` or `paths` that `action` names, or watch."""
        if (action := request.fields["action"]) in watches.ACTIONS:
            getattr(self._watches, action)(request)
        else:
            self._workers.submit(request)

    def read(self, request: HostRequest) -> None:
        """Answer at once, with the output so far."""
        request.answer(*self._jobs.get(request.fields["job"]).report(with_output=True))

    def signal(self, request: HostRequest) -> None:
        self._jobs.send(request.fields["job"], signal.Signals[f"SIG{request.fields['signal']}"])
        request.answer()
