"""A job that is a cell. It has no process of its own, and is stopped by being interrupted.

For a program, its stdout is a line of JSON for each event. For a model its streams are its own,
with the text of each display, and its end has the last value and counts the pictures.
"""

import binascii
import json
import os
import signal
import time
from collections.abc import Callable

from .cgroups import JobCgroups, describe_processes
from .changes import Changes
from .codec import Fields
from .commands import Child
from .interpreter import Interpreter, read_source
from .job import GuestJob
from .loop import Loop, Timer
from .protocol import INTERRUPT_GRACE_S, MAX_CELL_TEXT_CHARS, MAX_PICTURE_BYTES, MAX_PICTURES
from .streams import JobOutput

# A cell may catch an interrupt, or miss it.
_REPEAT_S = 1
_INTERRUPTIONS = ("KeyboardInterrupt", "Interrupted")
_INTERRUPTED_CODE = 128 + signal.SIGINT
_PICTURE_TYPES = ("image/png", "image/jpeg")
# The best for a model first.
_TEXT_TYPES = ("text/markdown", "text/plain", "application/json", "text/latex", "text/html")
# All that IPython says in plain text of its own classes for display.
_NO_TEXT = "<IPython.core.display."
_GAP = "\n(The middle is left out.)\n"


class _Fed(JobOutput):
    def __init__(
        self, loop: Loop, on_change: Callable[[], None], on_hold: Callable[[], None]
    ) -> None:
        super().__init__(loop, None, on_change)
        self._on_hold = on_hold

    def add(self, data: bytes) -> None:
        self._keep(data)
        self._on_change()

    def hold(self, held: bool) -> None:
        if held != self.held:
            self.held = held
            self._on_hold()


class GuestCell(GuestJob):
    def __init__(
        self,
        loop: Loop,
        cgroups: JobCgroups,
        changes: Changes,
        interpreter: Interpreter,
        fields: Fields,
        code: str,
        *,
        context_was_lost: bool,
    ) -> None:
        child = Child(interpreter.pid, None, None, None)
        super().__init__(loop, cgroups, changes, interpreter.cgroup, child, fields)
        self._interpreter = interpreter
        self._is_for_program = fields["attached"]
        self._request = {"code": code, "env": fields["env"] | fields["lent"]}
        if fields.get("charts"):
            self._request["charts"] = read_source("charts.py").decode()
        self._outputs = {
            name: _Fed(loop, lambda: self._notify(self.listeners), self._hold_if_unread)
            for name in ("stdout", "stderr")
        }
        self.stdout, self.stderr = self._outputs.values()
        self._is_running = False
        self._stopping: Timer | None = None
        self._left = describe_processes([], nested=False)
        self.pictures: list[bytes] = []
        self._result: str | None = None
        self._pictures_left_out = 0
        self._ending: Fields = {
            "execution_count": None,
            "error": None,
            "context_lost": False,
            "context_was_lost": context_was_lost,
        }

    def begin(self, number: int) -> Fields:
        self._is_running, self._ending["execution_count"] = True, number
        request, self._request = self._request, {}
        return {**request, "number": number, "is_for_program": self._is_for_program}

    def kill(self, status: str = "killed") -> None:
        if self._exit_code is not None or self._stopping is not None:
            return
        self._ended_by = status
        if self._is_running:
            self._stop(INTERRUPT_GRACE_S)
            self._hold_if_unread()
        else:
            self._interpreter.withdraw(self)
            self._end(_INTERRUPTED_CODE)

    def _stop(self, left_s: float) -> None:
        if left_s > 0:
            self._stopping = self._loop.call_later(
                _REPEAT_S, lambda: self._stop(left_s - _REPEAT_S)
            )
            self._interpreter.interrupt(again=left_s < INTERRUPT_GRACE_S)
        else:
            self._interpreter.kill()

    def send(self, number: int) -> None:
        self._signalled = True
        if not self._is_running or number not in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            self.kill()
        elif number == signal.SIGINT:
            self._interpreter.interrupt()
        else:
            self._interpreter.signal({self.pid}, number)

    @property
    def _is_unread(self) -> bool:
        return self.stdout.held or self.stderr.held

    def _hold_if_unread(self) -> None:
        """One that is being stopped must not wait for a reader, so what it then writes is lost."""
        if self._is_running:
            self._interpreter.hold(self._is_unread and self._stopping is None)

    def on_written(self, stream: str, data: bytes) -> None:
        if self._is_for_program:
            encoded = binascii.b2a_base64(data, newline=False)
            stream, data = "stdout", b'{"type": "%s", "data": "%s"}\n' % (stream.encode(), encoded)
        self._add(stream, data)

    def _add(self, stream: str, data: bytes) -> None:
        if not (self._is_unread and self._stopping):
            self._outputs[stream].add(data)

    def on_display(self, event: bytes) -> None:
        if self._is_for_program:
            if b"\\ud" in event:  # Half of a surrogate pair is JSON that strict parsers refuse.
                text = json.dumps(json.loads(event), ensure_ascii=False, separators=(",", ":"))
                event = text.encode(errors="replace")
            self._add("stdout", event + b"\n")
            return
        shown = json.loads(event)
        data = shown["data"]
        if pictures := [data[kind] for kind in _PICTURE_TYPES if isinstance(data.get(kind), str)]:
            self._add_picture(pictures)
        elif shown["is_result"]:
            self._result = _cut(_as_text(data))
        else:
            self._add("stdout", f"{_as_text(data)}\n".encode(errors="replace"))

    def _add_picture(self, forms: list[str]) -> None:
        room_bytes = MAX_PICTURE_BYTES - sum(map(len, self.pictures))
        fitting = [form for form in forms if len(form) * 3 // 4 <= room_bytes]
        try:
            if len(self.pictures) < MAX_PICTURES:
                self.pictures.append(binascii.a2b_base64(fitting[0]))
                return
        except (IndexError, ValueError):
            pass
        self._pictures_left_out += 1

    def on_end(self, error: Fields | None) -> None:
        code = 0
        if error is not None:
            error = {name: _valid(error[name]) for name in ("name", "value", "traceback")}
            self._ending["error"], code = error, 1
            if error["name"] in _INTERRUPTIONS and (self._signalled or self._ended_by):
                self._ended_by, code = self._ended_by or "killed", _INTERRUPTED_CODE
        started = self._interpreter.new_pids()
        if self._stopping is not None:
            self._interpreter.signal(started, signal.SIGKILL)
        else:
            self._left = describe_processes(sorted(started), nested=self._cgroups.has_systemd)
        self._end(code)

    def on_exit(self, wait_status: int) -> None:
        code = os.waitstatus_to_exitcode(wait_status)
        self._ending["context_lost"] = True
        if code < 0:
            self._ended_by = self._ended_by or "killed"
        self._end(code if code >= 0 else 128 - code)

    def on_exhausted(self, what: str) -> None:
        if what not in self._exhausted:
            self._exhausted.append(what)

    def _end(self, exit_code: int) -> None:
        self._is_running, self._request = False, {}
        self._exit_code, self._exited = exit_code, time.monotonic()
        self._loop.cancel(self._stopping)
        if self._is_for_program:
            self._outputs["stdout"].add(
                json.dumps({"type": "end", **self._ending}).encode() + b"\n"
            )
        self._finish()

    def _details(self) -> Fields:
        error = self._ending["error"]
        cell = {
            **self._ending,
            "error": error and {name: _cut(text) for name, text in error.items()},
            "result": self._result,
            "picture_sizes": [len(picture) for picture in self.pictures],
            "pictures_left_out": self._pictures_left_out,
        }
        return {**self._left, "cell": cell}


def _as_text(data: Fields) -> str:
    for kind in _TEXT_TYPES:
        if kind in data:
            text = data[kind] if isinstance(data[kind], str) else json.dumps(data[kind])
            if not text.startswith(_NO_TEXT):
                return _valid(text)
    return "(Only text, PNG and JPEG can be shown.)"


def _valid(text: object) -> str:
    return str(text).encode(errors="replace").decode()


def _cut(text: str) -> str:
    """The host cuts further, and says so, unless sanitizing has left little."""
    half = (MAX_CELL_TEXT_CHARS - len(_GAP)) // 2
    return text if len(text) <= MAX_CELL_TEXT_CHARS else text[:half] + _GAP + text[-half:]
