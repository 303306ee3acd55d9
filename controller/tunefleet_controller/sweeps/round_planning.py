"""The follower that plans a sweep's next round, and hands it to the scheduler."""

import time
from collections.abc import Iterable

from tunefleet_controller.loop import Controller
from tunefleet_controller.rounds import planner
from tunefleet_controller.scheduler.events import RoundPlanned
from tunefleet_controller.sweeps.run_creation import RunCreator


class RoundPlanning:
    def __init__(self, controller: Controller, run_creator: RunCreator) -> None:
        self._controller, self._run_creator = controller, run_creator

    def __call__(self, sweep_id: str, _: Iterable[int]) -> None:
        if self._situation(sweep_id) is None:
            return
        with self._run_creator.lock:  # A spec that is submitted again meanwhile would make the plan wrong.
            situation = self._situation(sweep_id)
            decision = planner.decide(situation) if situation else None
            if situation and isinstance(decision, planner.Draw):
                self._run_creator.add_draws(situation.sweep, decision.configurations)
            elif isinstance(decision, RoundPlanned):
                self._controller.apply([decision])

    def _situation(self, sweep_id: str) -> planner.Situation | None:
        with self._controller.reading() as fleet:
            if (sweep := fleet.sweeps.get(sweep_id)) is None:
                return None
            runs = self._controller.definitions.runs
            return planner.situation_of(fleet, sweep, lambda key: runs[key].config, time.time())
