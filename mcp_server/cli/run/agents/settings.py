"""Putting an agent's settings into a machine."""

import io
import tarfile
import time
from collections.abc import Mapping

from anyio import to_thread

from mcp_server.cli.machine.attachment import AttachedJob
from mcp_server.cli.operator import Operator
from mcp_server.cli.run.agents.agent import Agent, Project
from mcp_server.cli.run.agents.personal import GuestFile, PersonalFiles
from policies.output import clean_line
from sandbox_core.api.streams import MAX_INPUT_BYTES
from sandbox_core.errors import machine_failed
from sandbox_core.guest.agent.protocol import HOMES, NO_PROFILES, TOOLS

_UNPACK = f"{TOOLS}/tar -xf - -C {HOMES['agent']}"
_MAX_COMPLAINT_BYTES = 500


async def set_up(operator: Operator, machine: str, agent: Agent, project: Project) -> list[str]:
    """Once for each machine, before the agent starts. Returns notes for the person."""
    personal = PersonalFiles()
    await to_thread.run_sync(agent.configure, personal, project)
    if not personal.files:
        return personal.notes
    archive = await to_thread.run_sync(_pack, personal.files)
    complaint = bytearray()

    async def read() -> bytes:
        return archive.read(MAX_INPUT_BYTES)

    async def keep(data: bytes) -> None:
        complaint.extend(data[: _MAX_COMPLAINT_BYTES - len(complaint)])

    arguments = {"machine": machine, "command": _UNPACK, "env": NO_PROFILES}
    job = await AttachedJob.start(operator, arguments)
    if (await job.run(read, keep, keep)).exit_code != 0:
        raise machine_failed(
            f"The settings of {agent.title} could not be written. See that the user `agent` may "
            f"write to its home in this image: {clean_line(complaint.decode(errors='replace'))[0]}"
        )
    return personal.notes


def _pack(files: Mapping[str, GuestFile]) -> io.BytesIO:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for path, file in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mtime = len(file.content), int(time.time())
            member.mode = 0o700 if file.is_executable else 0o600
            tar.addfile(member, io.BytesIO(file.content))
    archive.seek(0)
    return archive
