"""`baselines` on a controller whose runs the tests play."""

import numpy
import pytest

from support import judged_sweeps as played
from support.servers import TOKEN
from tunefleet import loguniform
from tunefleet.fleet.api import Api
from tunefleet_common.protocol import messages as m
from tunefleet_common.protocol.views import RunHistory
from tunefleet_common.statistics.importance import importance_of
from tunefleet_common.store import layout
from tunefleet_controller.sweeps import chains

BOTH = ["untuned", {"few_shot": 5}]


def losses(*means):
    chance = numpy.random.default_rng(0)
    return {run: played.predictions_of(chance.normal(mean, 0.1, 100)) for run, mean in enumerate(means, 1)}


def kinds(api):
    return [(run.params.get("baseline"), run.state) for run in api.views.named("s").runs]


def test_the_finding_says_how_far_the_best_is_ahead_of_each_baseline(api, model):
    played.submit_runs(api, model, "s", 2, baselines=BOTH)
    played.finish(api, losses(1.0, 1.5, 3.0, 2.0))
    view = api.views.with_ties("s")
    assert [run.id for run in view.ranking()] == [1, 2, 4, 3]
    assert [(run.tied, round(run.difference)) for run in view.runs[2:]] == [(False, 2), (False, 1)]
    assert view.finding.startswith("Run 1 wins: it beats the next best, run 2, by 0.4")
    assert "It is better than 5-shot prompting (run 4) by 0.9" in view.finding
    assert "It is better than the untuned model (run 3) by 1.9" in view.finding
    assert view.notices == []


@pytest.mark.parametrize(
    ("loss", "sentence"),
    [(0.5, "Run 1 is worse than 5-shot prompting (run 2) by 0.5"), (1.0, "The data cannot tell run 1 from 5-shot")],
)
def test_a_baseline_that_ranks_first_is_not_the_best_and_starts_no_chain(api, model, loss, sentence):
    played.submit_runs(api, model, "s", 1, baselines=BOTH[1:])
    played.finish(api, losses(1.0, loss), has_models=True)
    view = api.views.with_ties("s")
    assert ([run.id for run in view.ranking()], view.best, view.leader) == ([2, 1], 1, 1)
    assert view.finding.startswith(sentence)
    assert view.notices[0].startswith("No run beats the baseline of run 2 (baseline=5-shot)")
    assert [run.id for run in chains._best_models(view)] == [1]


def test_baselines_are_added_once_and_stopped_when_the_spec_drops_them(api, model):
    played.submit_runs(api, model, "s", 1, seeds=[1, 2], baselines=BOTH[:1])
    for count in (1, 2):
        played.submit_runs(
            api, model, "s", count, seeds=[1, 2], baselines=BOTH[1:], lora={"r": 2} if count > 1 else None
        )
        assert [each for each in kinds(api) if each[0]] == [("untuned", "stopped"), ("5-shot", "waiting")]


def test_a_baseline_is_no_trial_of_a_search_and_gets_no_seeds(api, model):
    search = {"search": {"method": "random", "trials": 2}, "args": {"learning_rate": loguniform(1, 2)}}
    for _ in range(2):
        played.submit_runs(api, model, "s", 1, baselines=BOTH[:1], **search)
    played.finish(api, losses(2.0, 3.0, 1.0))
    assert "baseline" not in importance_of(api.views.named("s")).model_dump_json()
    Api(api.url, TOKEN).confirm("s", 1, 2)
    assert [(run.parent, run.is_baseline) for run in api.views.named("s").runs[2:]] == [(None, True), (1, False)]


def test_a_baselines_history_is_stored_although_it_has_no_steps(api, model):
    sweep_id = played.submit_runs(api, model, "s", 1, baselines=BOTH[:1])
    while lease := played.next_lease(api):
        step = 0 if lease.run.run == 2 else 8
        row = m.Row(step=step, at=0, values={"eval_loss": 1})
        progress = m.Progress(lease=lease.id, step=step, total_steps=step, rows=[row])
        api.controller.apply([progress, m.ChunkDone(lease=lease.id, model="nowhere" if step else None)])
    played.archive(api, sweep_id)
    stored = RunHistory.model_validate_json(api.store.find(layout.history(m.RunKey(sweep_id, 2))))
    assert [row.values for row in stored.rows] == [{"eval_loss": 1}]


def test_a_baseline_takes_no_place_at_a_rung(api, model):
    played.submit_runs(api, model, "s", 2, baselines=BOTH[:1], prune={"method": "halving", "at": [0.5], "keep": 0.5})
    while kinds(api)[2][1] != "completed":
        lease = played.next_lease(api)
        if api.views.named("s").run(lease.run.run).state == "pruned":
            api.controller.apply([m.ModelWritten(lease=lease.id, step=4, location="x"), m.ChunkDone(lease=lease.id)])
            continue
        step, total = (0, 0) if lease.run.run == 3 else (4, 8)
        row = m.Row(step=step, at=0, values={"eval_loss": lease.run.run % 3})
        state = m.Saved(id=lease.id, step=step, host="h", location="x", bytes=1, checksum="") if step else None
        progress = m.Progress(lease=lease.id, step=step, total_steps=total, rows=[row])
        api.controller.apply([progress, m.ChunkDone(lease=lease.id, state=state)])
    assert [state for _, state in kinds(api)][1:] == ["pruned", "completed"]
    assert api.views.named("s").run(1).state in ("waiting", "running")
