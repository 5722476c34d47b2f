"""What is kept of a run in the home, and the locks by which its processes take turns."""

import fcntl
import os
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
from pydantic import BaseModel

from mcp_server.cli.operator import Operator
from policies.names import LOCAL_TENANT
from sandbox_core.api.machines import GetMachine
from sandbox_core.errors import FirecellError, not_found
from sandbox_core.system.files import opened, replace_whole
from sandbox_core.system.locks import try_lock

# A label of the machine, which tells it from a later one with the same name.
ID_LABEL = "firecell.run"
_LOCK_POLL_S = 0.02


class Ending(BaseModel):
    exit_code: int
    summary: list[str]
    """Sanitized lines."""
    work_is_out: bool


class Record(BaseModel):
    """Stored, so fields can only be added."""

    id: str
    agent: str
    arguments: list[str]
    project: Path
    guest_directory: str
    is_checkout: bool
    credentials: list[str]
    is_headless: bool
    keep: bool
    started_at: float
    # When the agent is stopped, so that its work is out before the machine expires.
    stop_at: float
    # Where the audit log ended before the run.
    audit_position: tuple[str, int]
    # Set before the agent's start is asked for. From then on the machine may hold work.
    may_have_work: bool = False
    job: str | None = None
    branch: str | None = None
    ending: Ending | None = None


@dataclass(frozen=True)
class Run:
    """Its machine has the same name. Change its record only while it is `locked`."""

    operator: Operator
    name: str

    @property
    def directory(self) -> Path:
        return self.operator.home.runs(self.operator.tenant) / self.name

    @property
    def archive(self) -> Path:
        return self.directory / "work.tar.gz"

    def find(self) -> Record | None:
        with suppress(FileNotFoundError):
            return Record.model_validate_json((self.directory / "run.json").read_bytes())
        return None

    def load(self) -> Record:
        if (record := self.find()) is None:
            raise self._unknown()
        return record

    def _unknown(self) -> FirecellError:
        return not_found(f"There is no run {self.name!r}. See `firecell runs`.")

    def save(self, record: Record) -> None:
        replace_whole(self.directory / "run.json", record.model_dump_json().encode())

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    async def has_machine(self, record: Record) -> bool:
        try:
            machine = await self.operator.ask(GetMachine(machine=self.name))
        except FirecellError as error:
            if error.code != "not_found":
                raise
            return False
        return machine.labels.get(ID_LABEL) == record.id

    def command(self, *words: str) -> str:
        """A command for the person to type. Its words need no quotes."""
        tenant = self.operator.tenant
        flags = () if tenant == LOCAL_TENANT else ("--tenant", tenant)
        return f"`{' '.join(('firecell', *words, *flags))}`"

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Its holder starts or ends the run, and each step of that has a deadline."""
        while self.directory.is_dir():
            with try_lock(self.directory / "lock") as taken:
                if taken:
                    yield
                    return
            await anyio.sleep(_LOCK_POLL_S)
        raise self._unknown()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """The machine has the agent's output, so it stays while anybody is in this block."""
        with opened(self.directory / "attached.lock", os.O_RDWR | os.O_CREAT) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            yield

    def is_attached(self) -> bool:
        with try_lock(self.directory / "attached.lock") as taken:
            return not taken
