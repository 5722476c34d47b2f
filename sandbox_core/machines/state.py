"""Every state of a machine, and every transition between two. Nothing here does any I/O.

`Lifecycle` is the only code that applies an event. The docs draw their diagram from this table.
"""

from enum import Enum

from sandbox_core.api.machines import MachineState


class State(Enum):
    RUNNING = "Its guest runs."
    UNRESPONSIVE = "Its guest runs and has not answered. That can pass, since the host may be busy."
    PAUSED = "Its guest is in memory and does not run."
    HELD = "Its guest is paused until the host's disk has room for its writes."
    HELD_PAUSED = "It is held, and will stay paused when there is room."
    FROZEN = "It is held, and only its agent runs, for requests that read or kill."
    HIBERNATED = "Its memory is saved on disk, and it has no guest."
    STOPPED = "It has lost its processes, and can boot from its disk."
    FAILED = "It has lost its processes, and only a checkpoint can bring it back."
    MIGRATING = "Its files are being copied to another node, so nothing may wake it."
    MIGRATED = "It has left for another node."
    DESTROYED = "It is gone."


class Event(Enum):
    # A new guest takes over: on waking, booting again, a restore or a rollback.
    START = "start"
    HANG = "hang"
    ANSWER = "answer"
    PAUSE = "pause"
    RESUME = "resume"
    HOLD = "hold"
    FREEZE = "freeze"
    RELEASE = "release"
    HIBERNATE = "hibernate"
    STOP = "stop"
    FAIL = "fail"
    MIGRATE = "migrate"
    DESTROY = "destroy"


HELD = frozenset({State.HELD, State.HELD_PAUSED, State.FROZEN})
GONE = frozenset({State.MIGRATED, State.DESTROYED})
# Its processes stand still, or have been lost, until it is next used.
SUSPENDED = HELD | {State.PAUSED, State.HIBERNATED, State.STOPPED, State.MIGRATING}
# Its processes are gone for good.
FINISHED = GONE | {State.FAILED}

_RUNS = frozenset({State.RUNNING, State.UNRESPONSIVE})
_HAS_GUEST = _RUNS | HELD | {State.PAUSED}
_ON_DISK = frozenset({State.HIBERNATED, State.STOPPED, State.FAILED})

TRANSITIONS: dict[tuple[State, Event], State] = {
    (source, event): target
    for sources, event, target in (
        (_HAS_GUEST | _ON_DISK, Event.START, State.RUNNING),
        (_RUNS, Event.HANG, State.UNRESPONSIVE),
        ({State.UNRESPONSIVE}, Event.ANSWER, State.RUNNING),
        (_RUNS, Event.PAUSE, State.PAUSED),
        (HELD, Event.PAUSE, State.HELD_PAUSED),
        ({State.PAUSED}, Event.RESUME, State.RUNNING),
        (_RUNS | {State.HELD, State.FROZEN}, Event.HOLD, State.HELD),
        ({State.HELD, State.HELD_PAUSED}, Event.FREEZE, State.FROZEN),
        ({State.HELD, State.FROZEN}, Event.RELEASE, State.RUNNING),
        ({State.HELD_PAUSED}, Event.RELEASE, State.PAUSED),
        # A migration that is called off ends with one of these three.
        (_RUNS | {State.PAUSED, State.MIGRATING}, Event.HIBERNATE, State.HIBERNATED),
        (_HAS_GUEST | {State.MIGRATING}, Event.STOP, State.STOPPED),
        (_HAS_GUEST | _ON_DISK | {State.MIGRATING}, Event.FAIL, State.FAILED),
        (_ON_DISK, Event.MIGRATE, State.MIGRATING),
        (_HAS_GUEST | _ON_DISK, Event.DESTROY, State.DESTROYED),
        ({State.MIGRATING}, Event.DESTROY, State.MIGRATED),
    )
    for source in sources
}

# What the next daemon must know. It finds out the rest for itself. A state that is not here leaves
# the store as it was.
STORED: dict[State, MachineState] = {
    **dict.fromkeys(_RUNS | {State.HELD, State.FROZEN}, "running"),
    **dict.fromkeys((State.PAUSED, State.HELD_PAUSED), "paused"),
    State.HIBERNATED: "hibernated",
    State.STOPPED: "stopped",
    State.FAILED: "failed",
}
# What callers are told.
SHOWN: dict[State, MachineState] = {
    **STORED,
    **dict.fromkeys(HELD, "paused"),
    State.UNRESPONSIVE: "failed",
}


class TransitionError(Exception):
    """A fault of ours: the event cannot happen in that state."""


def loaded(stored: MachineState) -> State:
    return State[stored.upper()]


def after(state: State, event: Event) -> State:
    """Destroying waits for nothing, so work under way may report to a machine that is gone."""
    if state in GONE:
        return state
    if (state, event) not in TRANSITIONS:
        raise TransitionError(f"{event.name} cannot happen to a machine that is {state.name}")
    return TRANSITIONS[state, event]
