"""What `seeds`, `select` and `load_best_model_at_end` accept and refuse."""

import pytest

from tunefleet import choice, loguniform
from tunefleet.cli.preview import _list_runs
from tunefleet_common.errors import SpecError
from tunefleet_common.spec.catalog import load_catalog
from tunefleet_common.spec.cloning import warm_faults
from tunefleet_common.spec.plan import make_plan

SPEC = {"name": "s", "trainer": "sft", "model": "m", "data": {"train": {"hub": "rows"}, "eval": 0.1}}
LOADS_BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 4}


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    return load_catalog(tmp_path_factory.mktemp("cache"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seeds": 3}, r"seeds: list the seeds as whole numbers, such as \[1, 2, 3\]"),
        ({"seeds": []}, "list the seeds"),
        ({"seeds": choice(1, 2)}, "cannot be a choice"),
        ({"seeds": [1, True]}, "list the seeds"),
        ({"seeds": [1, 2, 1]}, "1 is listed twice"),
        ({"seeds": [-1]}, "between 0 and"),
        ({"seeds": [1], "args": {"seed": 1}}, "args.seed: the spec's seeds set this"),
        ({"seeds": [1], "configs": [{}, {"args": {"seed": choice(1, 2)}}]}, "args.seed: the spec's seeds set this"),
        ({"configs": [{"seeds": [1]}]}, "holds for the whole sweep"),
        (
            {"seeds": [1, 2, 3], "search": {"method": "tpe", "trials": 7000}, "args": {"beta": loguniform(1, 2)}},
            "makes 21,000 runs",
        ),
        ({"select": "best", "objective": {"loss": "min"}}, "select: this chooses among evaluations"),
        ({"select": "best", "data": {"train": {"hub": "rows"}}}, "select: this chooses among evaluations"),
        ({"select": "best", "args": LOADS_BEST}, "Keep one of them"),
        ({"args": {"load_best_model_at_end": True}}, "TRL needs an eval_strategy"),
        ({"args": LOADS_BEST | {"save_strategy": "epoch"}}, "the same save_strategy"),
        ({"args": LOADS_BEST | {"save_steps": 3}}, "args.save_steps: .* a multiple of the 2 steps"),
        ({"args": LOADS_BEST | {"metric_for_best_model": "bleu"}}, "TRL's own evaluation does not log this"),
    ],
)
def test_a_fault_says_what_to_do(catalog, changes, message):
    with pytest.raises(SpecError, match=message):
        make_plan(SPEC | changes, catalog)


def test_load_best_model_at_end_needs_no_warning_and_rules_out_only_a_state_clone(catalog):
    plan = make_plan(SPEC | {"args": LOADS_BEST | {"metric_for_best_model": "mean_token_accuracy"}}, catalog)
    (run,) = plan.runs
    assert plan.warnings == []
    assert [len(list(warm_faults(run, run, start))) for start in ("fresh", "weights", "state")] == [0, 0, 1]


def test_check_lists_each_configuration_with_the_ids_of_its_runs(catalog, capsys):
    plan = make_plan(SPEC | {"seeds": [4, 5, 6], "args": {"learning_rate": choice(1.0, 2.0)}}, catalog)
    _list_runs(plan, plan.runs)
    assert capsys.readouterr().out.splitlines() == [
        "s: 6 runs, ranked by eval_loss (min)",
        "Each configuration is trained with the seeds 4, 5, 6.",
        "  1-3  learning_rate=1",
        "  4-6  learning_rate=2",
    ]
