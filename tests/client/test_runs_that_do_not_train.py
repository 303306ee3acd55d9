"""What the client shows of baselines, and of sweeps with `trainer: none`."""

from unittest import mock

import pytest

from support.made_up_views import made_up_run, made_up_sweep
from tunefleet import NotFoundError
from tunefleet.cli.result_tables import print_estimate, print_evaluation
from tunefleet.display import notebook, tables
from tunefleet.operations.estimate import Estimate, Shape
from tunefleet.operations.evaluate import Evaluation, Scored
from tunefleet.sweep import Sweep
from tunefleet_common.protocol.timings import Timings


def baseline(id, score):
    return made_up_run(id, {"baseline": "untuned"}, score, is_baseline=True, step=0, total_steps=0, baseline=score)


def handle_on(view):
    connection = mock.Mock()
    connection.reader().sweep.return_value = view
    return Sweep(connection, view.name)


def test_a_sweep_that_only_evaluates_counts_prompts_and_has_no_columns_of_training(capsys):
    runs = [made_up_run(1, {"n": 1}, 1), made_up_run(2, {"n": 2}, 2, state="pruned", step=40)]
    sweep = made_up_sweep(runs, trains=False)
    tables.print_ranking(sweep)
    tables.console().print(tables.progress_table(sweep, most_rows=9, width=200))
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split() == ["rank", "run", "configuration", "state", "prompts", "eval_loss"]
    assert lines[4] == "Ending runs early saved 60 of 200 prompts (30%)."
    assert lines[6].split() == ["run", "configuration", "state", "progress", "prompts", "eval_loss", "left"]
    html = notebook.as_html(sweep)
    assert "<th>prompts</th><th>eval_loss</th><th>note</th>" in html
    assert html.count("<td") == 2 * html.count("<th>")


def test_a_baseline_has_no_progress_and_no_score_at_step_0_and_is_marked_in_the_frame(capsys):
    sweep = made_up_sweep([made_up_run(1, {}, 1, baseline=2), baseline(2, 2)])
    tables.print_ranking(sweep)
    row = capsys.readouterr().out.splitlines()[3]
    assert row.split() == ["2", "2", "baseline=untuned", "completed", "-", "2.0000", "-"]
    assert notebook.as_html(sweep).count("<progress") == 1
    assert handle_on(sweep).results().is_baseline.tolist() == [False, True]
    with pytest.raises(NotFoundError, match="apart from the baselines"):
        handle_on(made_up_sweep([baseline(1, 2)])).best()


def test_evaluate_measures_from_the_best_run_when_a_baseline_ranks_first(capsys):
    runs = [Scored(2, {}, {}, None, False, -1, (-1.5, -0.5), is_baseline=True), Scored(1, {}, {}, None, True, 0)]
    print_evaluation(Evaluation("name", {"eval_loss": "min"}, runs, "eval_loss"), json=False)
    assert capsys.readouterr().err.startswith("Run 2 minus run 1: ")


def test_the_estimate_of_a_sweep_that_only_evaluates_shows_nothing_that_was_not_measured(capsys):
    unmeasured = ("evaluations", "evaluation", "warming_up", "snapshots", "peak_memory", "tokens_per_second")
    shape = Shape({}, 2, Timings(total_steps=60, step=1, **dict.fromkeys(unmeasured, 0)), None)
    print_estimate(Estimate("name", 1, [shape], 1, 120, 0, 1, trains=False, races=True), json=False)
    headings, row, *_, remark = capsys.readouterr().out.splitlines()
    assert (headings, row.split()) == ("shape  runs  prompts  a prompt  a run", ["all", "2", "60", "1", "s", "1m00s"])
    assert "Racing" in remark
