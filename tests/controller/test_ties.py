"""The ties that a controller shows and stores, for runs that the tests play."""

import threading
from unittest import mock

import pytest

from support.judged_sweeps import archive, evaluate, finish, next_lease, predictions_of, run_creator_of, submit_runs
from support.played import clear
from support.servers import SHA256, TOKEN, running_controller
from tunefleet.fleet.api import Api
from tunefleet_common.protocol import messages as m
from tunefleet_common.protocol.predictions import RESAMPLES_DONE
from tunefleet_common.statistics.resampling import Prompts
from tunefleet_common.store import layout
from tunefleet_common.store.archive import Archive
from tunefleet_controller import ties
from tunefleet_controller.sweeps.resampling import Resampler
from tunefleet_gpuworker.tasks.resample import resampled

FLAT, CLOSE, FAR = [1] * 100, [2.1, 0.1] * 50, [3, 1] * 50


@pytest.fixture(scope="module")
def served(tmp_path_factory, fields):
    with running_controller(tmp_path_factory.mktemp("ties"), fields) as api:
        yield api


@pytest.fixture
def api(served):
    yield served
    clear(served)
    served.store.remove(layout.SWEEPS)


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


def with_users_metric(api, model, rows_by_run):
    """Ends a sweep, and returns a function that gives the resampler its turn."""
    metrics = {"function": {"call": "score", "code": SHA256}}
    id = submit_runs(api, model, "s", len(rows_by_run), metrics=metrics, objective={"eval_own": "min"})
    predictions = {run: predictions_of(FLAT, texts=["text"] * 100) for run in rows_by_run}
    finish(api, predictions, {run: {"eval_loss": 1, "eval_own": sum(rows) / 100} for run, rows in rows_by_run.items()})
    return lambda: Resampler(api.controller, api.views, run_creator_of(api))(id, [])


def helpers(api):
    with api.controller.reading() as fleet:
        return [sweep.id for sweep in fleet.sweeps.values() if sweep.purpose == "resample" and not sweep.deleted]


def play_resampling(api, rows_by_run):
    """A run whose rows are None fails."""
    while lease := next_lease(api):
        with api.controller.reading() as fleet:
            values = rows_by_run[fleet.run(lease.run).parent]
        if values is None:
            api.controller.apply([m.ChunkFailed(lease=lease.id, cause="input", message="It raised.")])
            continue
        result = resampled(
            lambda rows, values=values: {"eval_own": sum(values[row] for row in rows) / len(rows)},
            Prompts(predictions_of(FLAT).prompts),
        )
        api.store.write(layout.resampled(lease.run), result.model_dump_json().encode())
        row = m.Row(step=1, at=1, values={RESAMPLES_DONE: 500})
        api.controller.apply([m.Progress(lease=lease.id, step=1, total_steps=1, rows=[row])])
        api.controller.apply([m.ChunkDone(lease=lease.id)])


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
