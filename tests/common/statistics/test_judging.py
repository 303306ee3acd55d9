"""Which runs of a made-up sweep tie with the best, and what the tables say of that."""

import numpy
import pytest

from support.judged_sweeps import predictions_of
from support.made_up_views import made_up_run, made_up_sweep
from tunefleet.cli.result_tables import print_evaluation
from tunefleet.display import notebook, tables, ties
from tunefleet.operations.evaluate import Evaluation, Scored
from tunefleet_common.protocol.predictions import Resampled, RowStatistics
from tunefleet_common.statistics import wording
from tunefleet_common.statistics.judging import judge
from tunefleet_common.statistics.measurements import measure
from tunefleet_common.statistics.verdicts import Basis

FLAT = numpy.ones(100)
WAVE = numpy.resize([1.0, -1.0], 100)
"""Its mean has a standard error of 0.1, and so a margin of 0.2. The fixed resamples make that 0.19."""


def judged(*runs, **more):
    """Each run is its rows' losses or its predictions, perhaps in a pair with fields of its view."""
    views, kept = [], {}
    for id, run in enumerate(runs, 1):
        rows, fields = run if isinstance(run, tuple) else (run, {})
        kept[id] = predictions_of(rows.tolist()) if isinstance(rows, numpy.ndarray) else rows
        fields = {"score": rows.mean() if isinstance(rows, numpy.ndarray) else 9} | fields
        views.append(made_up_run(id, {"lora.r": id}, **fields))
    sweep = made_up_sweep(views, **more)
    verdict = judge(sweep, lambda run: kept[run.id] and measure(kept[run.id], sweep.metric))
    verdict.apply(sweep, Basis.of(sweep))
    return sweep


def tied(sweep):
    return [run.tied for run in sweep.runs]


def test_a_clear_winner():
    sweep = judged(FLAT + WAVE + 1, FLAT, FLAT + WAVE + 0.5)
    assert (tied(sweep), sweep.compared_metric, sweep.warnings) == ([False, True, False], "eval_loss_per_token", [])
    assert [run.difference for run in sweep.runs] == pytest.approx([1, 0, 0.5])
    assert (sweep.runs[1].interval, sweep.runs[2].interval) == ((0, 0), pytest.approx((0.3, 0.7), abs=0.01))
    assert (
        sweep.finding == "Run 2 wins: it beats the next best, run 3, by 0.50 in eval_loss_per_token, give or take 0.19."
    )
    assert sweep.interval_notes == [wording.judged_per_token("eval_loss", "eval_loss_per_token"), wording.ONE_SEED]


def test_a_tie_and_how_the_tables_show_it(capsys):
    sweep = judged(FLAT, FLAT + WAVE + 0.1, FLAT + WAVE + 1)
    assert tied(sweep) == [True, True, False]
    assert sweep.finding.startswith("Run 1 ranks first, but the data cannot tell it from run 2: it leads by 0.10 in")
    tables.print_ranking(sweep)
    lines, remarks = map(str.splitlines, capsys.readouterr())
    assert "eval_loss tied vs best" in " ".join(lines[1].split())
    assert [" ".join(line.split()[6:-1]) for line in lines[2:]] == ["yes best", "yes +0.10 ± 0.19", "no +1.00 ± 0.19"]
    assert remarks == [sweep.finding, *sweep.interval_notes]
    assert all(part in notebook.as_html(sweep) for part in ("<td>yes</td><td>+0.10 ± 0.19</td>", sweep.finding))
    columns = {"tied": False, "difference": 1, "interval_low": 0.8, "interval_high": 1.2}
    assert ties.frame_columns(sweep.runs[2]) == pytest.approx(columns, abs=0.01)


def test_identical_runs_tie():
    sweep = judged(FLAT, FLAT)
    assert (tied(sweep), sweep.runs[1].interval) == ([True, True], (0, 0))
    assert sweep.finding.endswith("cannot tell it from run 2: it has the same eval_loss_per_token.")


def test_evaluate_says_how_each_run_stands_against_the_best(capsys):
    metrics = {"eval_loss": 1, "eval_loss_per_token": 1}
    runs = [Scored(4, {}, metrics, None, True, 0, (0, 0)), Scored(2, {}, metrics, None, True, 0.1, (-0.1, 0.3))]
    runs.append(Scored(3, {}, {}, "It failed."))
    print_evaluation(Evaluation("name", {"eval_loss": "min"}, runs, "eval_loss_per_token"), json=False)
    assert capsys.readouterr().err == "Run 2 minus run 4: +0.10 ± 0.20 in eval_loss_per_token, a tie.\n"


def test_the_best_by_the_logged_loss_may_lose_per_token():
    sweep = judged((FLAT + WAVE + 0.5, {"score": 0.9}), FLAT)
    assert (sweep.best, tied(sweep), sweep.runs[1].difference) == (1, [True, False], pytest.approx(-0.5))
    assert sweep.finding.startswith("Run 1 ranks first, but run 2 is better by 0.50 in eval_loss_per_token")
    assert sweep.interval_notes[1].startswith("Run 1 is ranked with eval_loss 0.9, but has eval_loss_per_token 1.5.")


@pytest.mark.parametrize(
    ("logged", "weights", "note"),
    [
        (
            0.75,  # The mean of a batch of 8 with 4 right, and a batch of 1 that is right.
            [1] * 9,
            "Run 1 is ranked with eval_accuracy 0.75, but the differences use its rows' score, 0.5556. TRL logs a mean "
            "of its batches' means, in which a short last batch counts too much. Set args.per_device_eval_batch_size "
            "so that the batches divide the 9 eval rows, as batches of 3 rows do.",
        ),
        (
            0.75,
            [1] * 8 + [2],
            "Run 1 is ranked with eval_accuracy 0.75, but the differences use its rows' score, 0.6. TRL logs a mean of "
            "its batches' means, which weighs the rows otherwise.",
        ),
        (
            0.56,
            [1] * 9,
            "Differences count each eval row alike, so they are not quite those of TRL's logged eval_accuracy.",
        ),
    ],
    ids=["a short last batch", "rows of unequal weights", "a small gap"],
)
def test_a_logged_score_that_is_far_from_the_rows_score_is_given_with_both_numbers(logged, weights, note):
    def run(hits, score):
        statistics = RowStatistics(values=[[hit * weight, weight] for hit, weight in zip(hits, weights, strict=True)])
        return predictions_of(hits, statistics={"eval_accuracy": statistics}), {"score": score}

    sweep = judged(run([0] * 4 + [1] * 5, logged), run([0] * 9, 0), objective={"eval_accuracy": "max"})
    assert sweep.interval_notes == [note, wording.ONE_SEED]


def test_runs_that_cannot_be_compared_get_no_interval_and_a_reason():
    on_other_rows, without = predictions_of([9] * 100, first_row=1), predictions_of([9] * 100, metric="eval_other")
    failed, pruned = (FLAT, {"state": "failed"}), (FLAT + 1, {"state": "pruned"})
    sweep = judged(FLAT, on_other_rows, without, None, failed, pruned)
    assert tied(sweep) == [True, None, None, None, None, False]
    assert sweep.finding.startswith("Of the runs that have intervals, run 1 wins")
    *reasons, advice = sweep.interval_notes[-4:]
    assert [note.split(":")[0] for note in reasons] == [f"No interval for run {n}" for n in (2, 3, 4)]
    assert (advice, "compare" in reasons[0]) == (wording.SCORE_ON_SAME_ROWS, False)
    assert any("have not completed" in note for note in sweep.interval_notes)


def test_a_sweep_without_rows_or_with_a_training_objective_says_why_it_has_no_intervals():
    sweep = judged(None, None)
    assert (tied(sweep), sweep.finding, sweep.interval_notes) == ([None, None], None, [wording.NO_ROWS_KEPT])
    sweep = judged(FLAT, FLAT + 1, objective={"loss": "min"})
    assert sweep.interval_notes == ["There are no intervals, because loss is not measured on eval rows."]
    assert (tied(sweep), tables.uncertainty_columns(sweep)) == ([None, None], {})


def test_a_users_value_named_loss_per_token_does_not_stand_in_for_the_loss():
    resampled = Resampled(scores={"eval_loss_per_token": 1}, resamples={"eval_loss_per_token": [0.9, 1.1]})
    own = predictions_of([1] * 100, statistics={}, function_metrics=["eval_loss_per_token"], resampled=resampled)
    sweep = judged(own, own)
    assert (tied(sweep), sweep.compared_metric, sweep.intervals_pending) == ([None, None], None, False)


def test_many_rows_with_few_prompts_get_a_warning():
    prompts = [f"prompt {row % 5}" for row in range(100)]
    sweep = judged(*(predictions_of(losses, prompts=prompts) for losses in ([9] * 100, [10] * 100)))
    assert [warning.split(".")[0] for warning in sweep.warnings] == [
        f"{wording.FEW_PROMPTS_WARNING}: they hold 5 distinct prompts"
    ]


def test_seeds_are_judged_by_their_mean_and_their_spread():
    def of_configuration(id, *losses):
        return [(FLAT * loss, {"configuration": id}) for loss in losses]

    stopped = (FLAT * 0.1, {"configuration": 1, "state": "stopped"})
    sweep = judged(*of_configuration(1, 1.0, 1.4), stopped, *of_configuration(4, 1.3, 1.5))
    assert tied(sweep) == [True, True, None, True, True]
    assert [run.difference for run in sweep.runs] == [0, 0, None, pytest.approx(0.2), pytest.approx(0.2)]
    assert sweep.finding.startswith("The configuration of run 1 ranks first, but the data cannot tell it from the conf")
    assert wording.ONE_SEED not in sweep.interval_notes
    cells = {name: cell(sweep.runs[1]) for name, cell in tables.uncertainty_columns(sweep).items()}
    assert cells == {"mean": "1.2000", "spread": "0.2828", "tied": "yes", "vs best": "best"}
