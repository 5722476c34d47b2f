"""The one process that is connected to Ray. Everything here blocks.

Ray ends a driver whose head or raylet has gone, so this cannot be the coordinator's own process.
All that it keeps in Ray goes with it, and the next one makes that anew from what it is told.
"""

import ctypes
import functools
import logging
import math
import os
import signal
import socket
import sys
import time
from ipaddress import ip_address
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from policies.output import clean_line
from sandbox_core.cluster.coordinator.join_actor import NO_DAEMON, JoinActor, JoinResult
from sandbox_core.cluster.coordinator.ray_client import Load, RayAnswer, RayQuestion
from sandbox_core.machines.capacity import DEFAULT_OVERCOMMIT

# Most machines are idle most of the time.
VCPUS_PER_CPU = 16

_MAX_GROUPS_PER_HOST = 32
_JOIN_TIMEOUT_S = 90
# What has been released counts as free only after its raylet's next report.
_RELEASE_LAG_S = 0.3
_MAX_PROBLEM_CHARS = 600
# Well within the 0.1 s after which Ray tries again to place a group that it has refused.
_PLACING_POLL_S = 0.01
_PLACING_POLLS = 500
_NODE_LABEL = "ray.io/node-id"
_PR_SET_PDEATHSIG = 1


class _Reservations:
    """Placement groups that stand for the awake machines, so that Ray knows what is free.

    Each placing adds one. A host's are replaced by a single one when its load has changed in any
    other way, so their number goes by hosts and not by machines.
    """

    def __init__(self) -> None:
        self._groups: dict[str, list[PlacementGroup]] = {}
        self._loads: dict[str, Load] = {}
        # Those whose load does not fit. Ray takes them for empty, so each `follow` asks again.
        self._full: set[str] = set()
        self._released_at = -math.inf

    def follow(self, loads: dict[str, Load]) -> None:
        asked = {}
        for host in self._loads.keys() | loads.keys():
            load, groups = loads.get(host, (0, 0)), self._groups.get(host, [])
            if self._loads.get(host, (0, 0)) != load or len(groups) > _MAX_GROUPS_PER_HOST:
                self._release(host)
                if any(load):
                    asked[host] = _ask_for(load, [host])
        for host, group in asked.items():
            self._hold(loads[host], group)
        self._full = asked.keys() - self._loads.keys()

    def place(self, loads: dict[str, Load], wanted: Load, among: list[list[str]]) -> str | None:
        while True:
            self.follow(loads)
            lag_s = self._released_at + _RELEASE_LAG_S - time.monotonic()
            host = next(filter(None, (self._place(wanted, hosts) for hosts in among)), None)
            if host is not None or lag_s <= 0:
                return host
            time.sleep(lag_s)

    def _place(self, wanted: Load, hosts: list[str]) -> str | None:
        hosts = [host for host in hosts if host not in self._full]
        return self._hold(wanted, _ask_for(wanted, hosts)) if hosts else None

    def _hold(self, load: Load, group: PlacementGroup) -> str | None:
        """No group is left pending. Ray leaks the room of one that is removed as it is placed."""
        if (host := _host_of(group)) is None:
            remove_placement_group(group)
            return None
        vcpus, memory_mib = self._loads.get(host, (0, 0))
        self._loads[host] = vcpus + load[0], memory_mib + load[1]
        self._groups.setdefault(host, []).append(group)
        return host

    def _release(self, host: str) -> None:
        self._loads.pop(host, None)
        for group in self._groups.pop(host, []):
            remove_placement_group(group)
            self._released_at = time.monotonic()


def _ask_for(load: Load, hosts: list[str]) -> PlacementGroup:
    bundle = {"CPU": load[0] / VCPUS_PER_CPU, "memory": load[1] * 2**20 // DEFAULT_OVERCOMMIT}
    group: PlacementGroup = placement_group(
        [bundle], bundle_label_selector=[{_NODE_LABEL: f"in({','.join(hosts)})"}]
    )
    return group


def _host_of(group: PlacementGroup) -> str | None:
    """None if Ray has no room for it. A create is refused then, and never queues."""
    for _ in range(_PLACING_POLLS):
        table = placement_group_table(group)
        if table["state"] == "CREATED":
            return str(table["bundles_to_node_id"][0])
        if table["stats"]["scheduling_state"] in ("NO_RESOURCES", "INFEASIBLE"):
            break
        group.wait(_PLACING_POLL_S)
    return None


class _Joins:
    def __init__(self, coordinator_certificate: str) -> None:
        self._coordinator_certificate = coordinator_certificate
        self._actor = ray.remote(num_cpus=0)(JoinActor)
        # One is kept while its host has no daemon, since that will be asked again.
        self._actors: dict[str, Any] = {}
        # With its deadline.
        self._awaited: dict[str, tuple[Any, float]] = {}

    def begin(self, host: str, ip: str) -> None:
        if host not in self._actors:
            self._actors[host] = self._actor.options(label_selector={_NODE_LABEL: host}).remote()
        if host not in self._awaited:
            awaited = self._actors[host].join.remote(self._coordinator_certificate, ip)
            self._awaited[host] = awaited, time.monotonic() + _JOIN_TIMEOUT_S

    def ended(self, alive: set[str]) -> dict[str, JoinResult]:
        for host in self._actors.keys() - alive:
            ray.kill(self._actors.pop(host))
            self._awaited.pop(host, None)
        results: dict[str, JoinResult] = {}
        for host, (awaited, deadline) in list(self._awaited.items()):
            if ray.wait([awaited], timeout=0)[0]:
                try:
                    results[host] = ray.get(awaited)
                except RayError as error:
                    results[host] = JoinResult(
                        outcome=f"Is this release of firecell installed there? {_say(error)}"
                    )
            elif time.monotonic() > deadline:
                results[host] = JoinResult(outcome="Ray has not run an actor there. See its logs.")
        for host, result in results.items():
            del self._awaited[host]
            if result.outcome != NO_DAEMON:
                ray.kill(self._actors.pop(host))
        return results


@functools.cache
def _ip_address(host: str) -> str:
    try:
        return str(ip_address(host))
    except ValueError:
        return socket.gethostbyname(host)


def _living_hosts() -> dict[str, str]:
    hosts = {}
    for each in ray.nodes():  # type: ignore[no-untyped-call]
        if each["Alive"]:
            try:
                hosts[each["NodeID"]] = _ip_address(each["NodeManagerAddress"])
            except OSError:  # The name of one that has just gone.
                hosts[each["NodeID"]] = ""
    return hosts


def _answer(question: RayQuestion, reservations: _Reservations, joins: _Joins) -> RayAnswer:
    if question.wanted is not None:
        host = reservations.place(question.loads, question.wanted, question.among)
        return RayAnswer(placed_on=host)
    reservations.follow(question.loads)
    hosts = _living_hosts()
    joined = joins.ended(set(hosts))
    for host in (hosts.keys() & question.join) - joined.keys():
        joins.begin(host, hosts[host])
    return RayAnswer(hosts=hosts, joined=joined)


def _say(error: Exception) -> str:
    # Ray's advice goes on to say how to turn authentication off, which a coordinator never does.
    text = " ".join(str(error).split()).partition(" To connect to a cluster with token")[0]
    return clean_line(text or repr(error), _MAX_PROBLEM_CHARS)[0]


def main(address: str, coordinator_certificate: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)  # Ray prints.
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            reservations, joins = _Reservations(), _Joins(coordinator_certificate)
            for line in sys.stdin:
                answer = _answer(RayQuestion.model_validate_json(line), reservations, joins)
                print(answer.model_dump_json(), file=answers)
        except Exception as error:
            print(RayAnswer(problem=_say(error)).model_dump_json(), file=answers)
            raise


if __name__ == "__main__":
    main(*sys.argv[1:])
