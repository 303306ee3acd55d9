"""A few-shot baseline's prompts, and what it is scored by."""

import pytest

from support import cases, tiny
from support.inprocess import Bench
from support.scoring import plain_evaluation
from tunefleet_common.errors import InputError
from tunefleet_common.spec.config import Baseline
from tunefleet_common.store.archive import read_predictions
from tunefleet_gpuworker.run.live_runs import LiveRuns
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.tasks.evaluate import LOSS_OF_EXAMPLES, evaluate_baseline

TRAIN, EVAL = tiny.rows(6), tiny.rows(3, seed=1)
METRICS = {"builtin": ["chrf"], "generation": {"max_new_tokens": 3}}
SYSTEM = {"role": "system", "content": "Be brief."}


def as_messages(row):
    chat = tiny.as_chat(row)
    return {"messages": [SYSTEM, *chat["prompt"], *chat["completion"]]}


def baseline(tmp_path, spec, catalog, examples):
    bench = Bench(tmp_path, spec, catalog)
    bench.config = bench.config.model_copy(update={"baseline": Baseline(few_shot=examples)})
    return bench


def built(bench):
    return bench.builder.trainer(bench.config, Pins.of(bench.config))


def scored(bench):
    progress = evaluate_baseline(bench.task(), LiveRuns(bench.builder, bench.files, 0), bench.store)
    return progress, read_predictions(bench.store, progress.predictions)


def test_the_loss_is_plain_trls_on_the_same_answers_however_short_max_length_is(tmp_path, spec, catalog, model):
    spec |= {"data": {"train": TRAIN, "eval": EVAL}, "args": {"max_length": 20}}
    bench = baseline(tmp_path, spec, catalog, 3)
    rows = list(built(bench)[0].inputs.data.eval)
    for row, given in zip(rows, EVAL, strict=True):
        *examples, prompt = row["prompt"].split("\n\n")
        assert prompt == given["prompt"]
        assert len(set(examples) & {each["prompt"] + each["completion"] for each in TRAIN}) == 3
    (progress, few_shot), (_, untuned) = scored(bench), scored(baseline(tmp_path, spec, catalog, 0))
    assert progress.rows[0].values["eval_loss"] == pytest.approx(plain_evaluation(model, spec, rows)["eval_loss"])
    assert (few_shot.rows_key, few_shot.prompts) == (untuned.rows_key, [row["prompt"] for row in EVAL])
    tokens = [[count for _, count in each.statistics["eval_loss_per_token"].values] for each in (few_shot, untuned)]
    assert tokens[0] == tokens[1]


def test_a_function_gets_the_prompts_without_examples_and_all_of_a_rows_answers(tmp_path, spec, catalog):
    def seen(predictions, references, prompt):
        return {"answers": len(predictions), "references": len(references), "letters": sum(map(len, prompt))}

    generation = {"max_new_tokens": 2, "do_sample": True, "num_return_sequences": 2}
    spec |= {"data": {"train": TRAIN, "eval": EVAL}, "metrics": {"function": seen, "generation": generation}}
    progress, kept = scored(baseline(tmp_path, spec, catalog, 2))
    found = [progress.rows[0].values[f"eval_{name}"] for name in ("answers", "references", "letters")]
    assert (found, len(kept.texts)) == ([6, 3, sum(len(row["prompt"]) for row in EVAL)], 3)


def test_examples_that_pass_the_models_length_get_a_warning(tmp_path, spec, catalog):
    spec |= {"data": {"train": tiny.rows(300), "eval": EVAL}}
    for examples, count in ((2, 0), (60, 1)):
        trainer, _ = built(baseline(tmp_path, spec, catalog, examples))
        assert sum("the model is made for 512" in warning for warning in trainer.warnings) == count


def test_examples_follow_the_system_turn_and_a_loss_over_them_is_left_out(tmp_path, spec, catalog):
    spec |= {"data": {"train": list(map(as_messages, TRAIN)), "eval": list(map(as_messages, EVAL))}}
    bench = baseline(tmp_path, spec | {"metrics": METRICS}, catalog, 2)
    messages = built(bench)[0].inputs.data.eval[0]["messages"]
    assert [each["role"] for each in messages] == ["system", *["user", "assistant"] * 3]
    assert messages[-2:] == as_messages(EVAL[0])["messages"][1:]
    progress, predictions = scored(bench)
    assert (progress.rows[0].values.keys(), progress.warnings) == (
        {"eval_chrf", "eval_distinct_texts"},
        [LOSS_OF_EXAMPLES],
    )
    assert predictions.statistics.keys() == {"eval_chrf"}
    with pytest.raises(InputError, match="would cover its examples"):
        scored(baseline(tmp_path, spec, catalog, 2))


def test_an_answer_in_plain_text_ends_where_the_next_example_would_begin(tmp_path, spec, catalog):
    train = [row | {"completion": " one\n\ntwo"} for row in TRAIN]
    for rows, separator in ((TRAIN, "\n\n"), (train, "\n\n---\n\n")):
        bench = baseline(tmp_path, spec | {"data": {"train": rows, "eval": EVAL}, "metrics": METRICS}, catalog, 1)
        trainer, metrics = built(bench)
        assert trainer.inputs.data.eval[0]["prompt"].endswith(separator + EVAL[0]["prompt"])
        assert metrics.generate.up_to_separator(f"\n\n cat{separator}Reverse dog:") == "\n\n cat"


def test_no_example_gives_an_eval_prompts_answer_away(tmp_path, spec, catalog):
    spec |= {"data": {"train": [*EVAL, TRAIN[0], TRAIN[0]], "eval": EVAL}}
    assert built(baseline(tmp_path, spec, catalog, 1))[0].inputs.data.eval[0]["prompt"].startswith(TRAIN[0]["prompt"])
    with pytest.raises(InputError, match=r"needs 2 train rows .* There are 1\."):
        built(baseline(tmp_path, spec, catalog, 2))


@pytest.mark.parametrize("trainer", ["dpo", "kto", "grpo"])
def test_other_trainers_take_their_examples_from_good_answers(tmp_path, spec, catalog, trainer):
    with_references = [{"prompt": row["prompt"], "reference": row["completion"]} for row in TRAIN]
    train = {"dpo": tiny.pairs(6), "kto": tiny.labelled(6), "grpo": with_references}[trainer]
    spec |= {"trainer": trainer, "data": {"train": train, "eval": train[:2]}, "metrics": METRICS, "args": {}}
    if trainer == "grpo":
        spec |= {key: cases.grpo_case()[key] for key in ("rewards", "args")}
    bench = baseline(tmp_path, spec, catalog, 2)
    examples = built(bench)[0].inputs.data.eval[0]["prompt"].split("\n\n")[:-1]
    assert set(examples) <= {row["prompt"] + row["completion"] for row in TRAIN}
    assert {"eval_loss", "eval_chrf"} <= scored(bench)[0].rows[0].values.keys()
