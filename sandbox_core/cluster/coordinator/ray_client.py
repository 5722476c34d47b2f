"""The client of the Ray driver, a process that is started again whenever it has ended or hung.

Each question is a line of JSON, and so is its answer.
"""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import anyio
from anyio import to_thread
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream
from pydantic import BaseModel

from policies.output import clean_line
from sandbox_core.cluster.coordinator.join_actor import JoinResult
from sandbox_core.rpc.protocol import HUNG_UP, MAX_MESSAGE_BYTES

_DRIVER = "sandbox_core.cluster.coordinator.ray_driver"
_CONNECT_TIMEOUT_S = 30
_ANSWER_TIMEOUT_S = 15
_MAX_LOG_BYTES = 4 * 1024 * 1024
_QUOTED_BYTES = 500
_SETTINGS = {
    # With this, a cluster that has no authentication refuses the driver.
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
}

# vCPUs, and memory in MiB.
Load = tuple[int, int]


class RayQuestion(BaseModel):
    # Of the awake machines, by Ray's id for their host. Ray is made to count them first.
    loads: dict[str, Load]
    # The hosts on which to have a daemon join.
    join: list[str] = []
    # If set, Ray is asked for room for this: among the first list of hosts, then the next.
    wanted: Load | None = None
    among: list[list[str]] = []


class RayAnswer(BaseModel):
    # With one, the driver ends.
    problem: str | None = None
    # The IP address of each living host, by its id.
    hosts: dict[str, str] = {}
    joined: dict[str, JoinResult] = {}
    placed_on: str | None = None


class RayLostError(Exception):
    pass


class RayClient:
    def __init__(self, process: Process, log: Path) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._questions, self._answers = process.stdin, BufferedByteReceiveStream(process.stdout)
        self._log = log
        self._timeout_s = _CONNECT_TIMEOUT_S
        self._problem: str | None = None

    async def ask(self, question: RayQuestion) -> RayAnswer:
        """One at a time. Unless it ends in an answer, this client is of no more use."""
        if self._problem is None:
            self._problem = "A question to it was cut short."
            try:
                with anyio.fail_after(self._timeout_s):
                    await self._questions.send(question.model_dump_json().encode() + b"\n")
                    line = await self._answers.receive_until(b"\n", MAX_MESSAGE_BYTES)
            except TimeoutError:
                self._problem = "It does not answer."
            except (*HUNG_UP, anyio.ClosedResourceError):
                last_words = await to_thread.run_sync(self._last_words)
                self._problem = f"Its driver has ended. {last_words}"
            else:
                answer, self._timeout_s = RayAnswer.model_validate_json(line), _ANSWER_TIMEOUT_S
                self._problem = answer.problem
                if answer.problem is None:
                    return answer
        raise RayLostError(self._problem)

    def _last_words(self) -> str:
        with suppress(OSError):
            words = self._log.read_bytes()[-_QUOTED_BYTES:].split()
            return clean_line(b" ".join(words), _QUOTED_BYTES)[0]
        return ""


@asynccontextmanager
async def open_ray(
    address: str, coordinator_certificate: str, log: Path
) -> AsyncIterator[RayClient]:
    with await to_thread.run_sync(_open_log, log) as errors:
        process = await anyio.open_process(
            [sys.executable, "-P", "-m", _DRIVER, address, coordinator_certificate],
            stderr=errors,
            env=os.environ | _SETTINGS,
            cwd="/",
            start_new_session=True,
        )
    try:
        yield RayClient(process, log)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        with anyio.CancelScope(shield=True):
            await process.aclose()


def _open_log(log: Path) -> BinaryIO:
    return log.open("wb" if log.exists() and log.stat().st_size > _MAX_LOG_BYTES else "ab")
