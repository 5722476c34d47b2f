"""Choosing the names of new machines, within a tenant's quotas."""

import itertools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from policies import delegation
from policies.limits import Limits
from policies.names import MAX_NAME_CHARS
from sandbox_core.api.base import Caller, Grant
from sandbox_core.api.machines import CreateMachine
from sandbox_core.api.saving import Fork
from sandbox_core.engines.bundle import Size
from sandbox_core.errors import FirecellError, already_exists, invalid_argument


def total_size(sizes: Sequence[Size]) -> dict[str, int]:
    return {name: sum(map(attrgetter(name), sizes)) for name in Size.model_fields}


class Wanted(NamedTuple):
    """A name that is taken is passed over, unless they must be `exact`."""

    names: Iterator[str]
    number: int
    exact: bool
    # The id of the run's machine, if it is a run that wants them.
    delegator: str | None = None

    @classmethod
    def granted(cls, grant: Grant) -> "Wanted":
        return cls(iter(grant.names), len(grant.names), exact=True)

    @classmethod
    def of(cls, request: CreateMachine | Fork, caller: Caller) -> "Wanted":
        if caller.grant is not None:
            return cls.granted(caller.grant)
        wanted, run_id = cls._as_asked(request), caller.delegate_of
        if run_id is None:
            return wanted
        names = (delegation.check_name(delegation.own_name(x, run_id)) for x in wanted.names)
        return wanted._replace(names=names, delegator=run_id)

    @classmethod
    def _as_asked(cls, request: CreateMachine | Fork) -> "Wanted":
        if isinstance(request, Fork):
            return cls(_fork_names(request), request.count, exact=bool(request.name))
        if request.name:
            return cls(iter([request.name]), 1, exact=True)
        return cls(iter(lambda: f"cell-{secrets.token_hex(3)}", ""), 1, exact=False)

    def choose(self, taken: Mapping[str, Size], size: Size, limits: Limits) -> list[str]:
        chosen: list[str] = []
        for name in self.names:
            if name in taken and self.exact:
                raise name_taken(name)
            limits.check_count(existing=len(taken), adding=self.number)
            if name not in taken:
                chosen.append(name)
            if len(chosen) == self.number:
                break
        limits.check_totals(total_size([*taken.values()] + [size] * self.number))
        return chosen


def name_taken(name: str) -> FirecellError:
    return already_exists(f"There is already a machine `{name}`. Use it, or choose another name.")


def _fork_names(request: Fork) -> Iterator[str]:
    if request.name and request.count == 1:
        return iter([request.name])
    room = MAX_NAME_CHARS - len("-9999")
    if request.name and len(request.name) > room:
        raise invalid_argument(f"For several copies, keep `name` to {room} characters.")
    stem = request.name or request.machine[: room - len("-fork")].rstrip("-") + "-fork"
    return (f"{stem}-{number}" for number in itertools.count(1))
