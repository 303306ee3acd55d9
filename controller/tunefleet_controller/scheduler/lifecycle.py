"""A run's life: its states, and every change between them that the scheduler may make."""

from typing import Literal

from tunefleet_common.protocol.views import RunState

State = RunState | Literal["deleted"]

ACTIVE: tuple[State, ...] = ("waiting", "running")

_TOO_LATE: dict[State, str] = {
    "completed": "its worker was already taking the last step",
    "diverged": "its worker met numbers that were not finite before it handed the run back",
}
_DELETED: dict[State, str] = {"deleted": "a user deletes the run or its sweep"}

TRANSITIONS: dict[State, dict[State, str]] = {
    "waiting": {
        "running": "a worker leases it",
        "stopped": "a user, fail_fast or a resubmitted spec stops it, or its parent sweep has too few models",
        "pruned": "it has lost at a rung, in a race or in a round, or its seeds' mean has ceased to improve",
        "failed": "no run logs the objective, or its parent sweep has no model",
        **_DELETED,
    },
    "running": {
        "waiting": "its chunk has ended, or will be tried again",
        "completed": "it has taken its last step",
        "stopped": "a user, fail_fast or a resubmitted spec stops it",
        "pruned": "its score has ceased to improve, or it has lost at a rung, in a race or in a round",
        "diverged": "its loss, weights or probabilities are not finite",
        "failed": "its task has failed for good, or no run logs the objective",
        **_DELETED,
    },
    "stopped": {"waiting": "it is resumed, or its spec is submitted again", **_TOO_LATE, **_DELETED},
    "pruned": {
        "waiting": "a user resumes it by its number, or it was set aside and a round brings it back",
        "stopped": "it was set aside, and a user keeps it from coming back",
        **_TOO_LATE,
        **_DELETED,
    },
    "failed": {
        "waiting": "it is resumed, or its spec is submitted again",
        "stopped": "a resubmitted spec no longer lists it",
        **_TOO_LATE,
        **_DELETED,
    },
    "diverged": _DELETED,
    "completed": _DELETED,
    "deleted": {},
}
"""For each state, the possible next states and their causes. The property tests check every transition against this."""


def allows(before: State, after: State) -> bool:
    return after in TRANSITIONS[before]
