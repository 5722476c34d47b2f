"""Having a fork take the place of a machine that it came from.

The fork keeps its id, and with that its checkpoints, permissions, expiry, tokens and timeline. It
takes what others know the machine by: the name, the exposed URLs, and the record of what was
copied out to the host.
"""

import logging

import anyio
from anyio import to_thread

from sandbox_core.errors import FirecellError, invalid_argument
from sandbox_core.machines import copy_records
from sandbox_core.machines.machine import Machine
from sandbox_core.machines.refusals import moving
from sandbox_core.machines.registry import Registry

logger = logging.getLogger(__name__)


def check_is_fork(name: str, machine_id: str, fork_name: str, ancestors: str) -> None:
    if machine_id not in ancestors.split():
        raise invalid_argument(
            f"`{fork_name}` was not forked from the machine that is now `{name}`, so nothing was "
            "destroyed. Name one of its forks, or leave `replace_with` out."
        )


async def replace(registry: Registry, machine: Machine, fork: Machine) -> None:
    check_is_fork(machine.row.name, machine.row.id, fork.row.name, fork.row.ancestors)
    if fork.is_leaving:
        raise moving(fork.row.name)
    fork.open_calls += 1
    try:
        # Without its lock, for which a machine that hangs could make us wait.
        delivered = (
            await to_thread.run_sync(copy_records.read, machine.supervisor.bundle)
        ).deliveries
        with anyio.CancelScope(shield=True):
            await registry.replace(machine, fork)
            await _take_deliveries(fork, delivered)
    finally:
        fork.open_calls -= 1


async def _take_deliveries(fork: Machine, delivered: dict[str, str]) -> None:
    """As after a restore, copy_out may then replace what it wrote before, if nobody has edited it.

    Without this it would report a conflict there, so a failure loses nothing.
    """

    def merge() -> None:
        bundle = fork.supervisor.bundle
        own, at_birth = (copy_records.read(each).deliveries for each in (bundle, bundle.birth))
        newer = {key: each for key, each in delivered.items() if own.get(key) == at_birth.get(key)}
        copy_records.update(bundle, {}, newer)

    try:
        if delivered:
            async with fork.supervisor.locked():
                await to_thread.run_sync(merge)
    except (FirecellError, OSError) as error:
        logger.warning("%s lacks the record of earlier copies: %r", fork.row.name, error)
