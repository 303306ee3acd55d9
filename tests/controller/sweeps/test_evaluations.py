"""`evaluate` from the client to the kept scores, on a controller whose runs the tests play."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.fleets import wait_until
from support.judged_sweeps import (
    finish,
    helpers,
    next_lease,
    play_resampling,
    predictions_of,
    run_creator_of,
    submit_runs,
)
from support.servers import SHA256, TOKEN
from tunefleet import Client, InputError, choice
from tunefleet.cli.result_tables import print_evaluation
from tunefleet.operations import evaluate
from tunefleet_common.protocol import messages as m
from tunefleet_common.statistics import wording
from tunefleet_controller.sweeps.resampling import Resampler

ROWS = [{"prompt": "a", "completion": "b"}]


@pytest.fixture
def sweep(api, monkeypatch):
    """Returns a function that ends the sweep's runs with these losses, and gives its handle."""
    monkeypatch.setattr(evaluate, "require_room", lambda *_: None)  # The played worker joins only later.
    with Client(api.url, TOKEN) as client:

        def end(*losses):
            finish(api, {run: predictions_of([loss]) for run, loss in enumerate(losses, 1)}, has_models=True)
            return client.sweep("s")

        yield end


def scoring_sweep(api):
    with api.controller.reading() as fleet:
        return next((id for id, each in fleet.sweeps.items() if each.purpose == "evaluate" and not each.deleted), None)


def played(api, call, predictions, values=None, afterwards=lambda id: None):
    """Plays the evaluation that `call` submits. Its runs are numbered from 1, in the order of the scored runs' ids."""
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(call)
        wait_until(lambda: scoring_sweep(api) or result.done())
        if id := scoring_sweep(api):
            finish(api, predictions, values)
            afterwards(id)
        return result.result()


def test_seeds_are_ranked_and_tied_by_their_means_under_the_runs_own_ids(api, model, sweep, capsys):
    submit_runs(api, model, "s", 3, seeds=[1, 2])
    handle = sweep(1, 1, 1, 1, 1, 1)
    losses = {1: 0.9, 2: 1.9, 3: 1.2, 4: 1.0}  # Of the runs 3 to 6. The best single run has the worse mean.
    predictions = {run: predictions_of([loss] * 10) for run, loss in losses.items()}
    result = played(api, lambda: evaluate.evaluate(handle._connection, "s", [6, 5, 4, 3], ROWS), predictions)
    assert [(run.id, run.configuration, run.seeds, run.tied) for run in result.runs] == [
        (6, 5, 2, True),
        (5, 5, 2, True),
        (3, 3, 2, True),
        (4, 3, 2, True),
    ]
    assert [run.mean for run in result.runs] == pytest.approx([1.1, 1.1, 1.4, 1.4])
    assert result.runs[2].difference == pytest.approx(0.3)
    assert result.finding.startswith("The configuration of run 6 ranks first, but the data cannot tell it from the")
    assert wording.ONE_SEED not in result.interval_notes

    (kept,) = api.views.named("s").evaluations
    assert [(run.id, run.mean) for run in kept.runs] == [(run.id, run.mean) for run in result.runs]
    assert (kept.finding, kept.interval_notes) == (result.finding, result.interval_notes)
    assert kept.warnings == wording.few_prompts(10) != []

    capsys.readouterr()
    print_evaluation(result, json=False)
    table, remarks = map(str.splitlines, capsys.readouterr())
    assert "eval_loss mean spread" in " ".join(table[0].split())
    assert remarks[0].startswith("The configuration of run 3 minus that of run 6: +0.3 ± ")
    assert remarks[1:] == [result.finding, *result.interval_notes]


def test_a_diverged_seed_is_not_left_out_in_silence(api, model, sweep, capsys):
    submit_runs(api, model, "s", 1, seeds=[1, 2])
    lease = next_lease(api)
    api.controller.apply([m.ChunkFailed(lease=lease.id, cause="diverged", message="Its loss is NaN.")])
    handle = sweep(1, 1)
    played(api, lambda: handle.evaluate(ROWS), {1: predictions_of([1])})
    assert "run 1, which differs from run 2 only in its seed, has diverged" in capsys.readouterr().err


def test_a_users_metric_is_resampled_and_the_frame_has_the_intervals(api, model, sweep):
    metrics = {"function": {"call": "score", "code": SHA256}}
    submit_runs(api, model, "s", 3, metrics=metrics, objective={"eval_own": "min"})
    finish(api, dict.fromkeys((1, 2, 3)), {run: {"eval_own": run} for run in (1, 2, 3)}, has_models=True)
    handle, rows = sweep(), {1: [3, 1] * 50, 2: [1] * 100}

    def resample(id):
        take_turn = Resampler(api.controller, api.views, run_creator_of(api))
        take_turn(id, [])
        play_resampling(api, rows)
        take_turn(id, [])

    texts = predictions_of([1] * 100, statistics={}, texts=["text"] * 100, function_metrics=["eval_own"])
    values = {1: {"eval_loss": 1, "eval_own": 2}, 2: {"eval_loss": 1, "eval_own": 1}}
    frame = played(api, lambda: handle.evaluate(ROWS, [2, 3]), dict.fromkeys(rows, texts), values, resample)
    assert frame[["run", "tied", "difference"]].to_numpy().tolist() == [[3, True, 0], [2, False, 1]]
    assert (frame.interval_low[1], frame.interval_high[1]) == pytest.approx((0.8, 1.2), abs=0.02)
    assert frame.attrs["finding"].startswith("Run 3 wins: it beats the next best, run 2, by 1.00 in eval_own")
    assert (frame.attrs["notes"], helpers(api)) == ([wording.ONE_SEED], [])

    alone = played(api, lambda: handle.evaluate(ROWS, [2]), {1: texts}, values)  # It waits for no resampling.
    assert (alone.tied.tolist(), alone.attrs["notes"]) == ([None], [])


def test_predictions_that_cannot_be_written_are_an_error(api, model, sweep, tmp_path, capsys):
    submit_runs(api, model, "s", 2, args={"packing": True, "eval_packing": choice(True, False)})
    handle, file, values = sweep(1, 2), tmp_path / "rows.csv", {run: {"eval_loss": run} for run in (1, 2)}
    with pytest.raises(InputError, match=r"would be nothing to write to rows\.csv: .*`eval_packing: false`"):
        handle.evaluate(ROWS, [1], predictions=file)
    assert api.views.named("s").evaluations == []
    with pytest.raises(InputError, match=r"nothing to write to rows\.csv: the results of the eval rows were not kept"):
        played(api, lambda: handle.evaluate(ROWS, [2], predictions=file), {1: None}, values)
    assert (file.exists(), len(api.views.named("s").evaluations)) == (False, 1)
    played(api, lambda: handle.evaluate(ROWS, predictions=file), {1: None, 2: predictions_of([2])}, values)
    assert (file.exists(), "rows.csv lacks run 1: packed eval rows" in capsys.readouterr().err) == (True, True)


def test_an_evaluation_without_rows_does_not_advise_evaluating(api, model, sweep):
    submit_runs(api, model, "s", 2)
    handle, values = sweep(1, 2), {run: {"eval_loss": run} for run in (1, 2)}
    frame = played(api, lambda: handle.evaluate(ROWS), dict.fromkeys(values), values)
    assert frame.attrs["notes"] == [wording.NO_ROWS]
