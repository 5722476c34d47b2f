"""The table of a machine's states. These need no machine."""

import itertools
from typing import get_args

import pytest

from sandbox_core.api.machines import MachineState
from sandbox_core.machines import state as states
from sandbox_core.machines.state import GONE, HELD, Event, State, TransitionError, after

LIVING = set(State) - GONE


def run(state, *events):
    for event in events:
        state = after(state, event)
    return state


def reachable(start, without=()):
    found = {start}
    for _ in State:
        found |= {
            target
            for (source, event), target in states.TRANSITIONS.items()
            if source in found and event not in without
        }
    return found


def test_every_state_can_be_reached_and_every_event_can_happen():
    assert reachable(State.RUNNING) == set(State)
    assert {event for _, event in states.TRANSITIONS} == set(Event)


@pytest.mark.parametrize("state", sorted(LIVING, key=str))
def test_a_living_machine_can_be_destroyed_at_once_and_can_run_again(state):
    assert after(state, Event.DESTROY) in GONE
    assert State.RUNNING in reachable(state)


def test_nothing_brings_back_a_machine_that_is_gone():
    assert all(after(state, event) is state for state, event in itertools.product(GONE, Event))


def test_a_migrating_machine_cannot_start_so_it_never_runs_on_two_nodes():
    with pytest.raises(TransitionError, match="START cannot happen to a machine that is MIGRATING"):
        run(State.HIBERNATED, Event.MIGRATE, Event.START)
    assert run(State.HIBERNATED, Event.MIGRATE, Event.HIBERNATE, Event.START) is State.RUNNING


def test_only_a_machine_with_no_guest_can_migrate():
    sources = {state for state, event in states.TRANSITIONS if event is Event.MIGRATE}
    assert sources == {State.HIBERNATED, State.STOPPED, State.FAILED}


@pytest.mark.parametrize("state", sorted(HELD, key=str))
def test_a_held_machine_runs_again_only_when_released_or_given_a_new_disk(state):
    assert State.RUNNING not in reachable(state, without={Event.RELEASE, Event.START})


def test_a_pause_during_a_hold_outlasts_the_hold():
    assert run(State.RUNNING, Event.HOLD, Event.RELEASE) is State.RUNNING
    assert run(State.RUNNING, Event.HOLD, Event.PAUSE, Event.RELEASE) is State.PAUSED


def test_a_hang_is_shown_as_a_failure_and_never_stored_as_one():
    hung = run(State.RUNNING, Event.HANG)
    assert (states.SHOWN[hung], states.STORED[hung]) == ("failed", "running")
    assert after(hung, Event.ANSWER) is State.RUNNING


def test_what_is_stored_loads_as_a_state_that_is_stored_the_same():
    assert set(states.STORED.values()) == set(get_args(MachineState)) - {"unreachable"}
    assert all(states.STORED[states.loaded(each)] == each for each in states.STORED.values())
