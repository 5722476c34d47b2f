"""Runs cells in IPython, or as plain Python where there is none.

The user's own Python runs this, so that it sees what pip has installed. That may be as old as 3.8.
"""

from __future__ import annotations

import sys

# A user's `random.py` in the working directory must not pass for the library's while we start.
_OWN_DIRECTORY = [sys.path.pop(0)] if sys.path[0] == "" else []

import ast
import asyncio
import base64
import builtins
import inspect
import io
import json
import linecache
import os
import signal
import subprocess
import tempfile
import threading
import traceback
import types
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

_REQUESTS, _REPLIES, _RECEIPTS, _UNUSED = 4, 5, 6, 7
# Where Debian has IPython, which a venv does not see.
_DEBIAN_PACKAGES = "/usr/lib/python3/dist-packages"
_BACKEND = "firecell_plots"
_TABLE = "application/vnd.firecell.table+json"
_CHART = "application/vnd.firecell.chart+json"
_MAX_TABLE_VALUES = 100_000
_MAX_ERROR_CHARS = 200_000
_REPRESENTATIONS = {"image/png": "png", "image/jpeg": "jpeg", "text/html": "html"}


class Channel:
    """To the guest agent. An interrupt waits until a reply is whole, and needs a running cell."""

    def __init__(self) -> None:
        for descriptor in (_REQUESTS, _REPLIES, _RECEIPTS, _UNUSED):
            os.set_inheritable(descriptor, False)
        self.requests = os.fdopen(_REQUESTS, "rb")
        self._replies = os.fdopen(_REPLIES, "wb")
        self._lock = threading.Lock()
        self.pid = os.getpid()
        self.cell: dict[str, Any] = {}
        self.is_interruptible = self.is_interrupted = False

    def take_interrupts(self) -> None:
        for number in (signal.SIGINT, signal.SIGURG):
            signal.signal(number, self.on_interrupt)

    def on_interrupt(self, *_: object) -> None:
        if self.is_interruptible:
            raise KeyboardInterrupt
        self.is_interrupted = True

    def send(self, kind: str, text: str) -> None:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        is_guarded = self.is_interruptible and threading.current_thread() is threading.main_thread()
        if is_guarded:
            self.is_interruptible = False
        with self._lock:
            self._replies.write(f"{kind}{text}\n".encode())
            self._replies.flush()
            if kind == "D":
                os.read(_RECEIPTS, 1)
        if is_guarded:
            self.is_interruptible = True
            if self.is_interrupted:
                self.is_interrupted = False
                raise KeyboardInterrupt

    def display(self, data: dict[str, Any], is_result: bool = False) -> None:
        if os.getpid() != self.pid:  # A worker of multiprocessing.
            print(data.get("text/plain", ""))
            return
        event = {"type": "display", "data": data, "is_result": is_result}
        try:
            text = json.dumps(event, default=_encoded, allow_nan=False)
        except (TypeError, ValueError):
            text = json.dumps({**event, "data": {"text/plain": str(data.get("text/plain", data))}})
        if len(text) > self.cell["max_bytes"]:
            plain = _cut(str(data.get("text/plain", "")))
            note = f"{plain}\n(This takes {len(text)} bytes, too many to show. Write it to a file.)"
            text = json.dumps({**event, "data": {"text/plain": note}})
        self.send("D", text)


def _encoded(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _cut(text: str) -> str:
    half = _MAX_ERROR_CHARS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}...{text[-half:]}"


def _as_chart(channel: Channel, figure: Any) -> Any:
    """A cell that asks for charts comes with the source of `charts.py`."""
    if source := channel.cell.get("charts"):
        module: dict[str, Any] = {}
        with suppress(Exception):  # A figure that cannot be read is still shown.
            exec(source, module)
            return json.loads(json.dumps(module["describe"](figure), allow_nan=False))
    return None


class Plots:
    """matplotlib's backend, set as pyplot is imported. MPLBACKEND would reach child processes."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "matplotlib.pyplot":
            backend = sys.modules[_BACKEND] = types.ModuleType(_BACKEND)
            canvas = import_module("matplotlib.backends.backend_agg").FigureCanvasAgg
            vars(backend).update(FigureCanvas=canvas, show=lambda *_, **__: self.show())
            sys.modules["matplotlib"].rcParams["backend"] = f"module://{_BACKEND}"

    def show(self) -> None:
        """Each open figure, which is then closed."""
        pyplot: Any = sys.modules.get("matplotlib.pyplot")
        for number in pyplot.get_fignums() if hasattr(pyplot, "get_fignums") else ():
            figure = pyplot.figure(number)
            data = {"text/plain": repr(figure), "image/png": self.png(figure)}
            if chart := _as_chart(self._channel, figure):
                data[_CHART] = chart
            self._channel.display(data)

    @staticmethod
    def png(figure: Any) -> bytes:
        import_module("matplotlib.pyplot").close(figure)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", bbox_inches="tight")
        return picture.getvalue()


class Awaiter:
    """One event loop for all cells. It runs only while one awaits, so `asyncio.run` works too."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()

    def __call__(self, coroutine: Any) -> Any:
        if self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        except KeyboardInterrupt:
            if task.cancel():  # Or it would go on during the next cell that awaits.
                with suppress(asyncio.CancelledError):
                    self._loop.run_until_complete(task)
            raise


def _plain_runner(channel: Channel) -> Callable[[str], None]:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    wait_for = Awaiter()

    def display(value: object, is_result: bool = False) -> None:
        data: dict[str, Any] = {"text/plain": repr(value)}
        for media_type, name in _REPRESENTATIONS.items():
            method = getattr(value, f"_repr_{name}_", None)
            if inspect.ismethod(method) and (shown := method()) is not None:
                data[media_type] = shown
        channel.display(data, is_result)

    def evaluate(tree: Any, name: str, mode: str) -> object:
        code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(code, vars(main))
        return wait_for(value) if code.co_flags & inspect.CO_COROUTINE else value

    def run(code: str) -> None:
        name = channel.cell["name"]
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        tree: Any = compile(code, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        evaluate(tree, name, "exec")
        if last and (value := evaluate(ast.Expression(last.value), name, "eval")) is not None:
            display(value, is_result=True)

    vars(builtins)["display"] = display
    return run


def _ipython_runner(channel: Channel) -> Callable[[str], None]:
    core: Any = import_module("IPython.core.interactiveshell")
    config = import_module("traitlets.config").Config()
    errors: list[BaseException | None] = []

    class Hook(core.DisplayHook):  # type: ignore[misc]
        def write_output_prompt(self) -> None:
            pass

        def write_format_data(self, data: dict[str, Any], metadata: object = None) -> None:
            channel.display(data, is_result=True)

    class Publisher(core.DisplayPublisher):  # type: ignore[misc]
        def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
            self._validate_data(data)
            channel.display(data)

        def clear_output(self, wait: bool = False) -> None:
            pass

    class Compiler(core.CachingCompiler):  # type: ignore[misc]
        def get_code_name(self, *_: object) -> Any:
            return channel.cell["name"]

    class Shell(core.InteractiveShell):  # type: ignore[misc]
        def showtraceback(self, *_: object, **__: object) -> None:
            errors.append(sys.exc_info()[1])

        showsyntaxerror = showindentationerror = show_usage_error = showtraceback

        def system(self, command: str) -> None:
            """IPython's own gives it a terminal, and swallows an interrupt."""
            sys.stdout.flush()
            argv = [os.environ.get("SHELL", "sh"), "-c", self.var_expand(command, depth=1)]
            self.user_ns["_exit_code"] = subprocess.call(argv)

        def enable_gui(self, gui: object = None) -> None:
            pass

        def enable_matplotlib(self, gui: object = None) -> tuple[None, str]:
            return None, "inline"

    config.HistoryManager.enabled = False
    config.HistoryManager.hist_file = ":memory:"
    shell = Shell.instance(
        config=config,
        # In memory, where it is not among the files that a cell has changed.
        ipython_dir=tempfile.mkdtemp(prefix=".ipython-", dir="/dev/shm"),
        displayhook_class=Hook,
        display_pub_class=Publisher,
        compiler_class=Compiler,
        loop_runner=Awaiter(),
        colors="nocolor",
    )
    shell.user_ns.update(exit=sys.exit, quit=sys.exit)
    warnings.filterwarnings("ignore", "To exit: use|This is now an optional IPython")
    _add_formats(shell.display_formatter, channel)

    def run(code: str) -> None:
        errors.clear()
        result = shell.run_cell(code, store_history=True)
        for error in (result.error_before_exec, result.error_in_exec, *errors):
            if error is not None:
                raise error

    return run


def _add_formats(formats: Any, channel: Channel) -> None:
    def as_text(frame: Any, printer: Any, cycle: bool) -> None:
        pandas = sys.modules["pandas"]
        # By default pandas fits a terminal of 80 characters, and leaves out the other columns.
        columns = pandas.get_option("display.max_columns")
        wide = ("display.max_columns", 30 if columns == 0 else columns)
        with pandas.option_context(*wide, "display.expand_frame_repr", False):
            printer.text(repr(frame))

    def as_table(frame: Any) -> dict[str, Any] | None:
        if not channel.cell["is_for_program"] or frame.size > _MAX_TABLE_VALUES:
            return None
        options = {"orient": "values", "date_format": "iso", "double_precision": 15}
        return {
            str(name): json.loads(column.to_json(default_handler=str, **options))
            for name, column in frame.items()
        }

    for media_type, name in ((_TABLE, "table"), (_CHART, "chart")):
        formats.formatters[media_type] = type(formats.formatters["application/json"])(
            parent=formats, format_type=media_type, print_method=f"_repr_firecell_{name}_"
        )
    for module in ("pandas", "pandas.core.frame"):
        formats.formatters["text/plain"].for_type_by_name(module, "DataFrame", as_text)
        formats.formatters[_TABLE].for_type_by_name(module, "DataFrame", as_table)
    formats.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", Plots.png)
    as_chart = partial(_as_chart, channel)
    formats.formatters[_CHART].for_type_by_name("matplotlib.figure", "Figure", as_chart)


def _described(error: BaseException) -> dict[str, str] | None:
    if isinstance(error, SystemExit) and not error.code:
        return None
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if frame.filename != "<interpreter>"]
    first = next((n for n, f in enumerate(frames) if f.filename.startswith("<cell")), len(frames))
    report.stack = traceback.StackSummary.from_list(frames[first:])
    value = ""
    with suppress(Exception):
        value = str(error)
    return {
        "name": type(error).__name__,
        "value": _cut(value),
        "traceback": _cut("".join(report.format())),
    }


def _run_cell(channel: Channel, steps: list[Callable[[], None]]) -> BaseException | None:
    """Each step runs, also after one that has failed. Returns the first error."""
    errors = []
    before = {name: os.environ.get(name) for name in channel.cell["env"]}
    os.environ.update(channel.cell["env"])
    for step in steps:
        try:
            try:
                channel.is_interrupted, channel.is_interruptible = False, True
                step()
            finally:
                channel.is_interruptible = False
        except BaseException as error:
            errors.append(error)
        if os.getpid() != channel.pid:  # The cell has forked, and this is the child.
            os._exit(0)
        channel.take_interrupts()
    for name, value in before.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    return errors[0] if errors else None


def _open_streams(*, only_closed: bool) -> None:
    """By the line, so that one `print` is one event. One that a cell has closed is made again."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        with suppress(Exception):  # A cell may have put anything there.
            if not only_closed or getattr(sys, name).closed:
                stream = os.fdopen(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)
                vars(sys).update({name: stream, f"__{name}__": stream})


def main() -> None:
    channel = Channel()
    channel.take_interrupts()
    _open_streams(only_closed=False)
    sys.argv = [""]
    if sys.base_prefix == "/usr" and _DEBIAN_PACKAGES not in sys.path:
        sys.path.append(_DEBIAN_PACKAGES)
    try:
        run = _ipython_runner(channel)
    except ImportError:
        run = _plain_runner(channel)
    sys.path[:0] = _OWN_DIRECTORY
    plots = Plots(channel)
    channel.send("R", "")
    for line in channel.requests:
        channel.cell = json.loads(line)
        _open_streams(only_closed=True)
        error = _run_cell(channel, [lambda: run(channel.cell["code"]), plots.show])
        channel.send("E", json.dumps(None if error is None else _described(error)))


if __name__ == "interpreter":
    main()
