"""The logs of the daemon and of `firecell serve`: one JSON object on each line."""

import json
import logging
import os
import queue
import threading
from contextlib import suppress
from datetime import UTC, datetime

_MAX_WAITING_LINES = 10_000
_DRAIN_S = 2


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(record.created),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class BackgroundHandler(logging.Handler):
    """Writes to standard error from a thread. If nobody reads that, lines are dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = queue.Queue[str | None](_MAX_WAITING_LINES)
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(_DRAIN_S)
        super().close()

    def _write_all(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                os.write(2, f"{line}\n".encode())


def log_to(handler: logging.Handler) -> None:
    """A call can add members to its line with `extra={"fields": {...}}`."""
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    # At INFO these would log each URL that is asked for, and where keys were found.
    for name in ("httpx2", "botocore"):
        logging.getLogger(name).setLevel(logging.ERROR)
