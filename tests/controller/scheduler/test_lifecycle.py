"""The simulation checks each change of a run's state against the table. These tests check the table itself."""

from typing import get_args

import pytest

from support.simulation import Simulation
from tunefleet_common.protocol.views import RunState
from tunefleet_controller.scheduler.events import Stop
from tunefleet_controller.scheduler.lifecycle import TRANSITIONS


def test_the_table_has_every_state_that_users_see():
    assert TRANSITIONS.keys() == {*get_args(RunState), "deleted"}


def test_a_change_that_the_table_lacks_fails_the_simulation(monkeypatch):
    sim = Simulation().join("a0").submit("s", steps=[8])
    monkeypatch.delitem(TRANSITIONS["running"], "stopped")
    with pytest.raises(AssertionError, match="a running run became stopped"):
        sim.apply(Stop("s", [1]))
