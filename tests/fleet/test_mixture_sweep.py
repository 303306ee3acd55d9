"""A sweep over a mixture's `repeat` and a function's parameter, through a whole fleet."""

import pytest

from support import cases, tiny
from tunefleet import InputError, choice


def sweep_of(spec, repeat, title, function=lambda row, title: f"{title}: {row['note']}"):
    notes = {"file": [{"note": row["prompt"]} for row in tiny.rows(4, seed=2)], "repeat": repeat}
    notes["format"] = {"call": function, "kwargs": {"title": title}}
    train = [{"file": list(map(cases.conversation, tiny.rows(4)))}, notes]
    args = cases.ARGS | {"num_train_epochs": 1}
    return spec | {"chunks": 1, "args": args, "data": {"train": train, "eval": cases.EVAL}}


def test_other_values_add_runs_and_the_runs_are_cloned_and_evaluated(fleet, spec):
    assert fleet.train(sweep_of(spec, 1, "A"))["runs"][0]["error"] is None
    sweep = fleet.submit(sweep_of(spec, choice(1, 2), "A")).wait()
    fleet.submit(sweep_of(spec, 3, "B")).wait()
    with pytest.raises(InputError, match="changes what its runs are compared on"):
        fleet.submit(sweep_of(spec, 3, "B", function=lambda row, title: title))
    sweep.runs[3].clone({"data.train.1.repeat": 4, "data.train.1.format.kwargs.title": "C"})
    view = fleet.sweep(sweep.wait().name)
    assert [(run["state"], run["step"], *run["params"].values()) for run in view["runs"]] == [
        ("completed", 2, 1, "A"),
        ("completed", 3, 2, "A"),
        ("completed", 4, 3, "B"),
        ("completed", 5, 4, "C"),
    ]
    assert not [warning for warning in view["warnings"] if "may not measure" in warning]
    scores = sweep.evaluate([{"file": cases.EVAL[:2]}, {"file": cases.EVAL[2:]}], runs=[4])
    assert scores["eval_loss"].tolist() == [view["runs"][3]["score"]]
