"""`--set` reaches every run, however its entry of `configs` is written."""

import json

import pytest

from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet_common.spec.plan import make_plan


@pytest.mark.parametrize(
    "args",
    [
        {"seed": {"choice": [1, 2]}, "max_steps": 5},
        {"choice": [{"seed": 1}, {"seed": 2, "max_steps": 5}]},
        {"choice": [{"seed": 1}, {"choice": [{"seed": 2}]}]},
    ],
)
def test_a_set_value_wins_in_each_run(tmp_path, spec, catalog, args):
    (tmp_path / "spec.json").write_text(json.dumps(spec | {"name": "set", "configs": [{"args": args}]}))
    with stage(load_spec(tmp_path / "spec.json", ["args.max_steps=7"]), catalog) as staged:
        runs = make_plan(staged.spec, catalog).runs
    assert [(run.args["seed"], run.args["max_steps"]) for run in runs] == [(1, 7), (2, 7)]
