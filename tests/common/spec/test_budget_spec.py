"""The spec's `budget`, and the moment that a time of day stands for."""

import time
from datetime import UTC, datetime

import pytest

from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet_common.errors import SpecError
from tunefleet_common.spec.budgets import Budget, next_time_of_day
from tunefleet_common.spec.plan import make_plan


@pytest.fixture
def in_zone(monkeypatch):
    def set_zone(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    yield set_zone
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ({"budget": 8}, "give one of hours, until and steps"),
        ({"budget": {}}, "give one of hours, until and steps"),
        ({"budget": {"hours": 1, "steps": 5}}, "give one of hours, until and steps"),
        ({"budget": {"hours": 0}}, "budget.hours"),
        ({"budget": {"hours": 1e30}}, "budget.hours"),
        ({"budget": {"hour": 1}}, "hours"),
        ({"budget": {"until": "24:00"}}, 'write a time of day from "00:00" to "23:59"'),
        ({"budget": {"until": 540}}, "write a time of day"),
        ({"budget": {"hours": 1}, "prune": "halving"}, "a budget decides which runs go on, so remove halving"),
        ({"budget": {"steps": 9}, "args": {"max_steps": 10}}, "not even one run fits: a run takes at least 10 steps"),
        ({"budget": {"steps": 19}, "args": {"max_steps": 10}, "seeds": [1, 2]}, "2 seeds take at least 20 steps"),
    ],
)
def test_a_budget_that_cannot_work_is_refused_with_the_cause(spec, catalog, more, problem):
    with pytest.raises(SpecError, match=problem), stage(load_spec(spec | more), catalog):
        pass


def test_a_time_of_day_is_the_clients_and_leaves_the_sweeps_name_alone(spec, catalog, in_zone):
    del spec["name"]
    staged = []
    for zone in ("AAA-9", "BBB+5"):
        in_zone(zone)
        with stage(load_spec(spec | {"budget": {"until": "9:00"}}), catalog) as each:
            staged.append(each.spec)
    in_zone("UTC0")
    budgets = [make_plan(each, catalog).settings.budget for each in staged]
    assert [datetime.fromtimestamp(budget.deadline(0), UTC).hour for budget in budgets] == [0, 14]
    assert staged[0]["name"] == staged[1]["name"]
    assert budgets[0].is_written_as(budgets[1]) and not budgets[0].is_written_as(Budget(until="09:01"))


@pytest.mark.parametrize(
    ("now", "hours_ahead"), [("2027-03-20 08:00", 1), ("2027-03-20 09:00", 24), ("2027-03-27 22:00", 10)]
)
def test_a_time_of_day_is_the_next_one_even_across_a_change_of_the_clocks(in_zone, now, hours_ahead):
    in_zone("CET-1CEST,M3.5.0,M10.5.0/3")
    after = datetime.fromisoformat(now).timestamp()
    assert next_time_of_day("09:00", after).timestamp() - after == hours_ahead * 3600
