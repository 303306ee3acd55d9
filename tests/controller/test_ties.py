"""The ties that a controller shows and stores, for runs that the tests play."""

import threading
from unittest import mock

import pytest

from support.judged_sweeps import (
    WORKER,
    archive,
    evaluate,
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
from tunefleet.fleet.api import Api
from tunefleet_common.errors import TunefleetError
from tunefleet_common.protocol import messages as m
from tunefleet_common.statistics.missing_rows import PACKED
from tunefleet_common.statistics.resampling import Prompts
from tunefleet_common.store import layout
from tunefleet_common.store.archive import Archive
from tunefleet_controller import ties
from tunefleet_controller.sweeps.resampling import Resampler
from tunefleet_gpuworker.tasks.resample import resampled

FLAT, CLOSE, FAR = [1] * 100, [2.1, 0.1] * 50, [3, 1] * 50


def finished(api, model):
    id = submit_runs(api, model, "s", 3)
    finish(api, {1: predictions_of(CLOSE), 2: predictions_of(FLAT), 3: predictions_of(FAR)})
    return id


def shown(api, seconds=60):
    api.views.ties.mark(view := api.views.named("s"), seconds)
    return view


def marks(view):
    return [(run.tied, run.difference and round(run.difference, 6)) for run in view.runs]


def test_the_api_and_the_store_have_the_ties_and_a_new_controller_reads_no_rows_again(api, model):
    archive(api, id := finished(api, model))
    view = Api(api.url, TOKEN).sweep("s")
    assert (marks(view), view.intervals_pending) == ([(True, 0.1), (True, 0), (False, 1)], False)
    assert Archive(api.store).sweep("s") == view
    api.views.ties.forget(id)
    with mock.patch.object(ties, "read_predictions", side_effect=AssertionError):
        assert shown(api) == view


def test_deleting_the_best_run_judges_the_others_anew(api, model):
    archive(api, id := finished(api, model))
    api.http.post("/sweeps/s/delete", json={"runs": [2]}).raise_for_status()
    assert marks(shown(api)) == [(True, 0), (False, 0.9)]
    api.views.ties.forget(id)  # The stored ties are out of date.
    assert marks(shown(api)) == [(True, 0), (False, 0.9)]


def test_a_new_score_never_shows_with_an_old_interval_and_no_request_waits_for_the_store(api, model):
    submit_runs(api, model, "s", 3)
    for losses in (FLAT, FAR):
        evaluate(api, lease := next_lease(api), predictions_of(losses))
        api.controller.apply([m.ChunkDone(lease=lease.id, model="nowhere")])
    evaluate(api, lease := next_lease(api), predictions_of(FAR, step=4))
    assert marks(shown(api)) == [(True, 0), (False, 1), (False, 1)]
    evaluate(api, lease, predictions_of(CLOSE, step=6))
    answers, read, locations = threading.Event(), ties.read_predictions, []

    def read_slowly(store, location):
        locations.append(location)
        answers.wait(60)
        return read(store, location)

    with mock.patch.object(ties, "read_predictions", read_slowly):
        view = Api(api.url, TOKEN).sweep("s")
        answers.set()
        assert (marks(view), view.intervals_pending) == ([(True, 0), (False, 1), (None, None)], True)
        assert marks(shown(api)) == [(True, 0), (False, 1), (True, 0.1)]
    assert locations == [view.runs[2].predictions]


def test_a_store_that_fails_costs_the_ties_only_until_it_answers(api, model):
    id = finished(api, model)
    with mock.patch.object(ties, "read_predictions", side_effect=OSError("no route")):
        assert shown(api).interval_notes == ["The intervals cannot be worked out now: no route"]
        with pytest.raises(OSError, match="no route"):
            archive(api, id)
    with mock.patch.object(ties, "_RETRY_SECONDS", 0):
        archive(api, id)
    assert marks(Archive(api.store).sweep("s")) == [(True, 0.1), (True, 0), (False, 1)]


def test_a_damaged_file_costs_only_its_runs_interval(api, model):
    finished(api, model)
    api.store.write(api.views.named("s").runs[0].predictions, b"{")
    assert marks(shown(api)) == [(None, None), (True, 0), (False, 1)]


def with_users_metric(api, model, rows_by_run, returned="eval_own", **metrics):
    """Ends a sweep, and returns a function that gives the resampler its turn."""
    metrics |= {"function": {"call": "score", "code": SHA256}}
    id = submit_runs(api, model, "s", len(rows_by_run), metrics=metrics, objective={"eval_own": "min"})
    predictions = {run: predictions_of(FLAT, texts=["text"] * 100, function_metrics=[returned]) for run in rows_by_run}
    finish(api, predictions, {run: {"eval_loss": 1, "eval_own": sum(rows) / 100} for run, rows in rows_by_run.items()})
    return lambda: Resampler(api.controller, api.views, run_creator_of(api))(id, [])


def test_a_users_metric_is_resampled_once_and_a_failure_costs_only_its_runs_interval(api, model):
    logged = {1: CLOSE, 2: FLAT, 3: FAR, 4: FAR, 5: FAR}
    take_turn = with_users_metric(api, model, logged)
    take_turn(), take_turn()
    (helper,) = helpers(api)
    view = shown(api)
    assert (view.state, view.intervals_pending, marks(view)) == ("finished", True, [(None, None)] * 5)
    assert [sweep.name for sweep in api.views.fleet().sweeps] == ["s"]
    play_resampling(api, logged | {4: None, 5: CLOSE})
    take_turn(), take_turn()
    archive(api, helper)
    view = Archive(api.store).sweep("s")
    assert (helpers(api), view.intervals_pending, api.store.files(layout.sweep(helper))) == ([], False, {})
    assert marks(view) == [(True, 0.1), (True, 0), (False, 1), (None, None), (None, None)]
    assert view.runs[2].interval == pytest.approx((0.8, 1.2), abs=0.02)
    assert view.interval_notes[-2:] == [
        "No interval for run 4: resampling the metric failed (It raised).",
        "No interval for run 5: metrics.function gave another eval_own when it scored the same texts again.",
    ]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"returned": "eval_other"}, "eval_own cannot be worked out from the rows' results"),
        ({"resample": False}, "`metrics.resample: false` keeps metrics.function from being called on resamples"),
    ],
    ids=["the objective is not the function's", "it is turned off"],
)
def test_a_function_is_not_resampled_in_vain_or_against_the_spec(api, model, changes, reason):
    with_users_metric(api, model, {1: CLOSE, 2: FLAT}, **changes)()
    view = shown(api)
    assert (helpers(api), view.intervals_pending, marks(view)) == ([], False, [(None, None)] * 2)
    (note,) = view.interval_notes
    assert note.startswith(f"There are no intervals, because {reason}")
    with Client(api.url, TOKEN) as client, pytest.raises(InputError, match=reason.partition(" from")[0]):
        client.sweep("s").runs[1].compare(client.sweep("s").runs[2])


def test_compare_says_how_to_wait_for_the_resampling(api, model):
    with_users_metric(api, model, {1: CLOSE, 2: FLAT})()
    with Client(api.url, TOKEN) as client, pytest.raises(InputError) as raised:
        client.sweep("s").runs[1].compare(client.sweep("s").runs[2])
    assert str(raised.value) == (
        "s:1 and s:2 cannot be compared yet: eval_own comes from metrics.function, and its intervals for 's' are still "
        "being worked out. Try again after `tunefleet wait s`."
    )


@pytest.mark.parametrize("loss", ["leaves", "restarts", "crashes"])
def test_a_resampling_that_loses_its_worker_is_tried_again(api, model, loss):
    take_turn = with_users_metric(api, model, rows := {1: CLOSE, 2: FLAT})
    take_turn()
    lease = next_lease(api)
    events = {
        "leaves": m.Left(worker=WORKER.id),
        "restarts": m.Heartbeat(worker=WORKER.model_copy(update={"session": "new"}), pid=2),
        "crashes": m.ChunkFailed(lease=lease.id, cause="crash", message="It was killed."),
    }
    api.controller.apply([events[loss]])
    assert next_lease(api).id != lease.id
    take_turn()
    play_resampling(api, rows)
    take_turn()
    assert marks(shown(api)) == [(True, 0.1), (True, 0)]


@pytest.mark.parametrize(
    "predictions", [None, predictions_of([1], statistics={}, texts=["a"])], ids=["alone", "metrics"]
)
def test_packed_eval_rows_get_the_advice_that_helps(api, model, predictions):
    submit_runs(api, model, "s", 2, args={"packing": True, "learning_rate": choice(1.0, 2.0)})
    finish(api, dict.fromkeys((1, 2), predictions), {1: {"eval_loss": 1}, 2: {"eval_loss": 2}})
    assert shown(api).interval_notes == [f"There are no intervals, because {PACKED}."]
    with Client(api.url, TOKEN) as client, pytest.raises(TunefleetError, match="`eval_packing: false`"):
        client.sweep("s").runs[1].compare(client.sweep("s").runs[2])


def test_deleting_a_sweep_ends_its_resampling(api, model):
    take_turn = with_users_metric(api, model, {1: CLOSE, 2: FLAT})
    take_turn()
    assert helpers(api)
    api.http.post("/sweeps/s/delete").raise_for_status()
    take_turn()
    assert helpers(api) == []


@pytest.mark.parametrize(("seconds_a_call", "calls", "resamples"), [(0, 501, 500), (0.25, 41, 40), (2, 2, 0)])
def test_resampling_is_bounded_in_time(seconds_a_call, calls, resamples):
    score = mock.Mock(return_value={"eval_own": 1.0})
    result = resampled(score, Prompts(["a", "b"]), clock=lambda: score.call_count * seconds_a_call)
    assert (score.call_count, len(result.resamples.get("eval_own", ()))) == (calls, resamples)
    assert bool(result.problem) == (resamples == 0)
