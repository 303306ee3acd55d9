"""Each eval row's result reaches the store, the client and a file, and the scores of `evaluate` stay with the sweep."""

import pandas
import pytest

from support import cases, tiny
from support.fleets import wait_until
from tunefleet import InputError
from tunefleet_common.store import FolderStore
from tunefleet_common.store.archive import Archive

METRICS = {"builtin": ["chrf"], "generation": {"max_new_tokens": 3}}


def loss_per_token(frame):
    return (frame.eval_loss_per_token * frame.tokens).sum() / frame.tokens.sum()


def test_a_run_keeps_its_last_predictions_and_its_sweep_keeps_the_scores_of_evaluate(fleet, spec, tmp_path):
    spec |= cases.case(max_steps=3) | {"chunks": 3, "metrics": METRICS, "objective": {"eval_loss_per_token": "min"}}
    sweep = fleet.submit(spec).wait()
    run, view = sweep.runs[1], fleet.reader().sweep(sweep.name)
    frame = run.predictions()
    assert frame.prompt.tolist() == [row["prompt"] for row in cases.EVAL]
    assert frame.prediction.tolist()[:4] == run.samples().query("step == 3").prediction.tolist()
    assert (frame.attrs["step"], loss_per_token(frame)) == (3, pytest.approx(view.run(1).score))

    store = FolderStore(fleet.home / "store")
    folder, _, last = view.run(1).predictions.rpartition("/")
    wait_until(lambda: store.names(folder) == [last])
    clone = run.clone({"args.max_steps": 4}, start="state")
    assert fleet.reader().sweep(sweep.name).run(clone.id).predictions != view.run(1).predictions
    sweep.wait()
    assert (clone.predictions().attrs["step"], run.predictions().attrs["step"]) == (4, 3)

    rows, file = tiny.rows(3, seed=5), tmp_path / "new" / "rows.jsonl"
    scores = sweep.evaluate(rows, predictions=file).set_index("run").eval_loss_per_token.to_dict()
    written = pandas.read_json(file, lines=True)
    assert written.prompt.tolist() == [row["prompt"] for row in rows] * 2
    assert {number: loss_per_token(part) for number, part in written.groupby("run")} == pytest.approx(scores)
    with pytest.raises(InputError, match="exists"):
        sweep.evaluate(rows, predictions=file)

    fleet.submit(spec).wait()
    archive = Archive(store)
    (kept,) = fleet.reader().sweep(sweep.name).evaluations
    assert {each.id: each.metrics["eval_loss_per_token"] for each in kept.runs} == scores
    assert {each.id: each.step for each in kept.runs} == {1: 3, 2: 4}
    wait_until(lambda: archive.sweep(sweep.name).evaluations == [kept])
    assert archive.predictions(view, 1) == fleet.reader().predictions(view, 1)
