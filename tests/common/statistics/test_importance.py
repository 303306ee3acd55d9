"""What mattered, on functions whose answer is known."""

import itertools
import math
import random

import pytest

from support.made_up_views import made_up_run, made_up_sweep
from tunefleet.operations.importance import importance_frame
from tunefleet_common.errors import InputError
from tunefleet_common.statistics import importance
from tunefleet_common.statistics.importance import importance_of


def grid(**values):
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def sweep_of(configurations, score):
    return made_up_sweep([made_up_run(id, values, score(values)) for id, values in enumerate(configurations, 1)])


def shares_of(sweep):
    return {share.parameter: share.importance for share in importance_of(sweep).shares}


def notes_of(sweep):
    return " ".join(importance_of(sweep).notes)


@pytest.mark.parametrize("unit", [1, 1e-9])
def test_each_share_is_its_terms_share_of_the_variance(unit):
    sweep = sweep_of(
        grid(a=range(4), b=range(4), idle=["x", "y", "z"]), lambda each: 1 + unit * (2 * each["a"] + each["b"])
    )
    assert shares_of(sweep) == pytest.approx({"a": 0.8, "b": 0.2, "idle": 0}, abs=0.04)
    assert notes_of(sweep) == ""


def test_a_log_scaled_value_counts_on_the_scale_that_it_was_drawn_on():
    """On a linear scale, the rates under 1e-4 would be a hundredth of the range, and seem not to matter."""
    draw = random.Random(0).uniform
    drawn = [{"rate": 10 ** draw(-6, -2), "decay": draw(0, 1)} for _ in range(100)]
    sweep = sweep_of(drawn, lambda each: (each["rate"] < 1e-4) + each["decay"])
    assert shares_of(sweep) == pytest.approx({"rate": 0.75, "decay": 0.25}, abs=0.06)


def test_the_same_runs_give_the_same_answer_and_are_fitted_once():
    sweep = sweep_of(grid(a=range(3), b=range(3)), lambda each: math.sin(each["a"] + 3 * each["b"]))
    first = importance_of(sweep)
    importance._fitted.cache_clear()
    assert [importance_of(sweep), importance_of(sweep)] == [first, first]
    assert importance._fitted.cache_info().misses == 1


def test_the_seed_is_no_parameter_and_each_configuration_counts_with_its_mean():
    runs = grid(**{"a": range(4), "b": range(4), "args.seed": [-1, 1]})
    sweep = sweep_of(runs, lambda each: each["a"] + 5 * each["args.seed"] * each["b"])
    assert shares_of(sweep) == pytest.approx({"a": 1, "b": 0}, abs=0.03)
    assert importance_of(sweep).configurations == 16
    assert "count once, with their mean" in notes_of(sweep)


def test_pruned_runs_count_by_their_place_and_not_by_their_early_scores():
    """`rate` decides which runs survive. Among those only `b` differs, and the early scores look the best of all."""
    runs = []
    for id, each in enumerate(grid(rate=range(4), b=range(6)), 1):
        step = [100, 50, 25, 12][each["rate"]]
        state = "completed" if step == 100 else "pruned"
        runs.append(made_up_run(id, each, each["b"] - each["rate"] / 100, state=state, step=step))
    sweep = made_up_sweep(runs)
    assert importance_of(sweep).basis == "rank"
    assert shares_of(sweep) == pytest.approx({"rate": 0.94, "b": 0.06}, abs=0.04)
    assert "18 of the 24 runs were pruned" in notes_of(sweep)


def test_diverged_runs_share_the_last_place_whatever_their_ids_and_scores():
    runs = [
        made_up_run(id, each, -each["idle"], state="diverged") if each["rate"] else made_up_run(id, each, 1)
        for id, each in enumerate(grid(idle=range(8), rate=[0, 1]), 1)
    ]
    assert shares_of(made_up_sweep(runs)) == pytest.approx({"rate": 1, "idle": 0}, abs=0.01)


def test_one_run_that_blew_up_does_not_decide_the_shares():
    sweep = sweep_of(grid(a=range(5), b=range(5)), lambda each: 1e6 if each == {"a": 4, "b": 4} else each["a"])
    assert shares_of(sweep)["a"] > 0.95
    assert "Run 25, with eval_loss 1e+06, is so far" in notes_of(sweep)


def test_a_conditional_parameter_does_not_take_its_parents_share():
    adapters = [{"lora.r": r, "lora.lora_alpha": 2 * r} for r in (2, 4, 8, 16)]
    configurations = [adapter | {"rate": rate} for adapter in [*adapters, {"lora": None}] for rate in range(6)]
    sweep = sweep_of(configurations, lambda each: float("lora" in each))
    assert shares_of(sweep) == pytest.approx({"lora": 1, "lora.lora_alpha + lora.r": 0, "rate": 0}, abs=0.01)
    assert "lora.r is set only for some values of lora." in notes_of(sweep)


def test_parameters_that_only_change_together_have_one_share():
    configurations = [each | {"alpha": 64 / each["r"]} for each in grid(r=[2, 4, 8], rate=range(4))]
    sweep = sweep_of(configurations, lambda each: each["r"])
    assert shares_of(sweep) == pytest.approx({"alpha + r": 1, "rate": 0}, abs=0.05)
    assert "alpha and r only changed together" in notes_of(sweep)


def test_parameters_that_mostly_change_together_and_labels_are_named():
    configurations = [
        each | {"big": each["r"] > 2, "run_name": str(each)} for each in grid(r=range(1, 5), rate=range(4))
    ]
    notes = notes_of(sweep_of(configurations, lambda each: each["r"]))
    assert "big and r mostly changed together" in notes
    assert "run_name is left out" in notes
    assert "16 configurations are few for 3 parameters" in notes


def test_warm_clones_and_unfinished_runs_are_left_out_and_a_fresh_clone_counts():
    sweep = sweep_of(grid(a=range(3), b=range(3)), lambda each: each["a"])
    sweep.runs += [
        made_up_run(10, {"a": 0, "b": 7}, -50, parent=1, start="state"),
        made_up_run(11, {"a": 0, "b": 8}, 50, state="running", step=3),
        made_up_run(12, {"a": 3, "b": 0}, 3, parent=1),
    ]
    found = importance_of(sweep)
    assert (found.configurations, found.basis, found.shares[0].parameter) == (10, "score", "a")
    assert found.notes[-2:] == [
        "Left out: 1 run that began from another run's training.",
        "Left out: 1 run that had not reached the last step.",
    ]


def test_shares_of_noise_are_called_chance():
    noise = random.Random(0)
    assert "may be chance" in notes_of(sweep_of(grid(a=range(6), b=range(6)), lambda _: noise.gauss()))


def test_shares_among_runs_that_are_all_tied_may_be_noise():
    sweep = sweep_of(grid(a=range(3), b=range(3)), lambda each: each["b"])
    for run in sweep.runs:
        assert "tied" not in notes_of(sweep)
        run.tied = True
    assert notes_of(sweep).startswith("All the runs are tied with the best")


@pytest.mark.parametrize(
    ("configurations", "reason"),
    [
        ([], "at least 8 configurations that have ended, and this sweep has 0"),
        (grid(**{"a": [1, 2], "b": [1, 2], "args.seed": range(5)}), "and this sweep has 4"),
        (grid(a=range(9)), "two parameters that vary apart, and there is only a"),
        (grid(b=range(3), c=range(3)), "All configurations did equally well"),
    ],
)
def test_a_sweep_that_cannot_tell_is_refused_with_the_reason(configurations, reason):
    with pytest.raises(InputError, match=reason):
        importance_frame(importance_of(sweep_of(configurations, lambda each: each.get("a", 0))))


def test_the_frame_has_the_largest_share_first_and_its_caveats_are_printed(capsys):
    frame = importance_frame(importance_of(sweep_of(grid(a=range(3), b=range(3)), lambda each: each["b"])))
    assert (list(frame.columns), list(frame.parameter)) == (["parameter", "importance"], ["b", "a"])
    assert frame.attrs["notes"] == ["9 configurations are few for 2 parameters, so the shares are rough."]
    assert frame.attrs["notes"][0] in capsys.readouterr().err
