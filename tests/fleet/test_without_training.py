"""Baselines and `trainer: none`, on a real fleet."""

import pytest

from support import cases, tiny
from tunefleet import InputError, NotFoundError, choice

EVAL = list({row["prompt"]: row for row in tiny.rows(90, seed=1)}.values())[:64]


def test_baselines_are_ranked_on_the_runs_rows_and_on_others_and_never_exported(fleet, spec, tmp_path):
    spec |= cases.case(lora=None, data={"eval": EVAL}, learning_rate=1e-2, max_steps=8)
    sweep = fleet.submit(spec | {"chunks": 1, "baselines": ["untuned", {"few_shot": 2}]}).wait(timeout=300)
    view = fleet.reader().sweep(sweep.name)
    trained, untuned, few_shot = view.runs
    assert (view.best, untuned.score) == (1, trained.baseline)
    assert few_shot.score != untuned.score and few_shot.interval[0] > 0
    assert "better than 2-shot prompting (run 3)" in view.finding
    assert sweep.runs[3].compare(sweep.runs[1]).difference == pytest.approx(few_shot.difference)
    with pytest.raises(NotFoundError, match="only evaluates"):
        sweep.runs[2].export(tmp_path / "model")
    again = sweep.evaluate(EVAL).set_index("run").eval_loss.to_dict()
    assert again == pytest.approx({run.id: run.score for run in view.runs})
    clone = sweep.runs[3].clone({"data.eval_limit": 8})
    assert fleet.reader().sweep(sweep.wait().name).run(clone.id).is_baseline


def test_a_sweep_of_prompts_drops_the_loser_and_compares_the_rest(fleet, spec):
    def ask(row, ending):
        return {"prompt": row["prompt"] + ending, "ending": ending}

    def liked(predictions, references, ending):
        scores = [len(end) + len(text) % 2 for end, text in zip(ending, references, strict=True)]
        return {"liked": sum(scores) / len(scores)}

    data = {"eval": EVAL, "format": {"call": ask, "kwargs": {"ending": choice(" now", " cat", "")}}}
    metrics = {"function": liked, "generation": {"max_new_tokens": 2}}
    spec = {key: spec[key] for key in ("name", "model", "trackers")} | {"trainer": "none", "chunks": 4}
    spec |= {"data": data, "metrics": metrics, "objective": {"eval_liked": "max"}, "search": {"concurrent": 3}}
    sweep = fleet.submit(spec).wait(timeout=300)
    first, second, loser = fleet.reader().sweep(sweep.name).runs
    assert [(run.state, run.step, run.tied) for run in (first, second)] == [("completed", 64, True)] * 2
    assert (loser.state, loser.tied, loser.difference) == ("pruned", None, None)
    with pytest.raises(InputError, match=f"have answered 64 and {loser.step} prompts"):
        sweep.runs[1].compare(sweep.runs[3])
    assert sweep.runs[3].predictions().prediction.notna().sum() == loser.step < 64
    with pytest.raises(InputError, match="only evaluates"):
        sweep.runs[1].clone(start="weights")
    sweep.runs[3].resume()
    clone = sweep.runs[1].clone({"data.format.kwargs.ending": " sleeps"})
    assert (sweep.wait().best().id, sweep.runs[3].step) == (clone.id, 64)
    assert sweep.evaluate(EVAL[:4], [1, 3]).run.tolist() == [1, 3]
