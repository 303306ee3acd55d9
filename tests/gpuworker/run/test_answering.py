"""A run with `trainer: none` gives Transformers' own answers, however it is interrupted."""

import pytest
import sacrebleu
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import tiny
from support.inprocess import Bench
from tunefleet_common.statistics.racing import GROUPS
from tunefleet_gpuworker.state.pins import Pins

ROWS = list({row["prompt"]: row for row in tiny.rows(44)}.values())[:40]


def answering(tmp_path, catalog, model, rows=ROWS, generation=None, args=None, **metrics):
    metrics = {"builtin": ["chrf"], "generation": {"max_new_tokens": 3} | (generation or {})} | metrics
    spec = {"trainer": "none", "model": model, "data": {"eval": rows}, "metrics": metrics, "args": args or {}}
    bench = Bench(tmp_path, spec, catalog)
    return lambda: bench.builder.answering(bench.config, Pins.of(bench.config))


def until(run, end):
    list(run.batches_until(end))
    return run.scored()


def test_the_answers_are_those_of_plain_peft_and_a_prompt_is_answered_once(tmp_path, catalog, folders):
    rows = [*ROWS[:5], ROWS[0] | {"completion": " other"}]
    run = answering(tmp_path, catalog, {"name": folders["other"], "adapter": folders["adapter"]}, rows)()
    generated, predictions = until(run, run.total_steps)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folders["other"]), folders["adapter"])
    tokenizer, texts = AutoTokenizer.from_pretrained(folders["other"]), []
    for inputs in (tokenizer(row["prompt"], return_tensors="pt") for row in rows):
        output = model.generate(**inputs, max_new_tokens=3, do_sample=False)
        texts.append(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    assert (run.total_steps, predictions.texts) == (5, texts)
    references = [[row["completion"] for row in rows[:5]], [" other", *[None] * 4]]
    assert generated.values["eval_chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts[:5], references).score)


def test_sampled_answers_follow_the_seed_and_not_the_interruptions(tmp_path, catalog, model):
    build, other_seed = (
        answering(tmp_path, catalog, model, generation={"do_sample": True}, args={"seed": seed}) for seed in (1, 2)
    )
    whole = until(build(), 20)[1]
    next((stopped := build()).batches_until(20))
    (resumed := build()).restore(stopped.scored()[1])
    assert (stopped.step, resumed.step) == (8, 8)
    assert until(resumed, 20)[1] == whole
    assert until(other_seed(), 20)[1].texts != whole.texts
    assert None in whole.texts[:20] and whole.texts.count(None) == 20  # A sorted file's first rows are no sample.


def test_a_users_function_gets_only_answered_rows_and_the_same_look_as_a_builtin_metric(tmp_path, catalog, model):
    def own(predictions, references):
        from sacrebleu import corpus_chrf

        return {"own": corpus_chrf(predictions, [references]).score, "rows": len(predictions)}

    run = answering(tmp_path, catalog, model, generation={"do_sample": True}, function=own)()
    assert run.look("eval_chrf", until(run, 29)[0]) is None
    generated, predictions = until(run, 32)
    builtin, users = run.look("eval_chrf", generated), run.look("eval_own", generated)
    assert (generated.values["eval_rows"], predictions.function_metrics) == (32, ["eval_own", "eval_rows"])
    assert len(set(users.without_group)) == GROUPS
    assert users.without_group == pytest.approx(builtin.without_group)
    paid = answering(tmp_path, catalog, model, function=own, resample=False)()
    assert paid.look("eval_own", until(paid, 32)[0]) is None
