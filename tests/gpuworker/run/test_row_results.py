"""Each eval row's result is that row's own, whatever the batches, or else it is left out."""

import math

import numpy
import pytest
from datasets import Dataset
from trl import SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from support import cases, tiny
from support.inprocess import Bench
from tunefleet_common.protocol.messages import Progress
from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.statistics.formulas import scores_from
from tunefleet_common.store.archive import read_predictions
from tunefleet_gpuworker.run.evaluation import isolated
from tunefleet_gpuworker.tasks.predictions_file import with_predictions
from tunefleet_gpuworker.trainers.row_results import BatchResults, added_up

LONG = {"prompt": "Reverse" + " cat" * 30 + ":"}
ROWS = tiny.rows(5, seed=1)
PAIRS = [pair for pair in tiny.pairs(5, seed=1) if pair["chosen"] != pair["rejected"]]


@pytest.fixture
def evaluated(tmp_path, spec, catalog):
    """Trains a step and evaluates. Returns the trainer, the logged values and the predictions."""

    def evaluate(case, rows, **changes):
        case = case | {"data": case["data"] | {"eval": rows}}
        case["args"] = {"per_device_eval_batch_size": 3, "learning_rate": 0.05} | case["args"]
        training = Bench(tmp_path, spec | case | changes, catalog).build()
        training.step()
        training.evaluate()
        return training.trainer, training.take_rows()[-1].values, training.take_predictions()

    return evaluate


def each_rows(predictions, metric):
    statistics = predictions.statistics[metric]
    return scores_from(statistics.formula, numpy.array(statistics.values)).tolist()


def overall(predictions, metric):
    statistics = predictions.statistics[metric]
    return float(scores_from(statistics.formula, numpy.sum(statistics.values, axis=0)))


def alone(trainer, rows):
    """What TRL logs for each row, when it evaluates only that row."""
    logs = []
    for row in rows:
        trainer.inputs.tokenized_rows.clear()
        with isolated(trainer):
            logs.append(trainer.evaluate(Dataset.from_list([row])))
    return logs


def assert_rows(predictions, logs, dropped=None, **names):
    """`names` has TRL's name for a statistic that has another."""
    for metric in predictions.statistics:
        expected = [log.get(names.get(metric, metric), math.nan) for log in logs]
        if dropped is not None:
            expected.insert(dropped, math.nan)
        assert each_rows(predictions, metric) == pytest.approx(expected, rel=1e-3, abs=1e-4, nan_ok=True), metric


@pytest.mark.parametrize(
    "args",
    [
        {"shuffle_dataset": True, "train_sampling_strategy": "group_by_length"},
        {"eval_strategy": "steps", "eval_steps": 1, "loss_type": "dft"},
    ],
    ids=["shuffled and grouped", "TRL's own evaluation of another loss"],
)
def test_sft_keeps_each_rows_loss_and_gives_a_dropped_row_zeros(evaluated, args):
    rows = [ROWS[0], LONG | {"completion": " cat"}, *ROWS[1:]]
    trainer, values, predictions = evaluated(cases.case(max_length=24, bf16=False, **args), rows)
    assert predictions.statistics.keys() == {"eval_loss_per_token", "eval_mean_token_accuracy"}
    assert_rows(predictions, alone(trainer, ROWS), dropped=1, eval_loss_per_token="eval_loss")
    tokens = [len(trainer.processing_class(row["completion"])["input_ids"]) + 1 for row in ROWS]
    assert [count for _, count in predictions.statistics["eval_loss_per_token"].values] == [tokens[0], 0, *tokens[1:]]
    assert values["eval_loss_per_token"] == pytest.approx(overall(predictions, "eval_loss_per_token"))
    assert predictions.prompts == [row["prompt"] for row in rows]
    assert (predictions.step, predictions.texts) == (1, None)
    assert predictions.references == [row["completion"] for row in rows]
    assert not any("eval_loss_per_token" in log for log in trainer.state.log_history)


def test_rows_in_one_sequence_without_padding_are_told_apart(evaluated):
    trainer, _, predictions = evaluated(cases.case(padding_free=True, max_length=None, bf16=False), ROWS)
    assert_rows(predictions, alone(trainer, ROWS), eval_loss_per_token="eval_loss")


def test_packed_rows_have_a_loss_per_token_but_no_results_of_their_own(evaluated):
    case = cases.case(packing=True, max_length=32, per_device_eval_batch_size=8, bf16=False)
    _, values, predictions = evaluated(case, ROWS)
    assert predictions is None
    assert values["eval_loss_per_token"] == pytest.approx(values["eval_loss"], rel=1e-5)  # There is one batch.


class Penalized(SFTTrainer):
    def compute_loss(self, *arguments, **keywords):
        return super().compute_loss(*arguments, **keywords) * 1.01


def test_a_users_loss_is_not_mistaken_for_trls(evaluated):
    _, values, predictions = evaluated(cases.case(), ROWS, trainer_class=Penalized)
    assert predictions.statistics.keys() == {"eval_mean_token_accuracy"}
    assert "eval_loss_per_token" not in values


@pytest.mark.parametrize("direction", [1, -1])
def test_a_users_collator_gives_rows_only_if_it_keeps_their_order(evaluated, direction):
    def collating(_, tokenizer):
        collator = DataCollatorForLanguageModeling(tokenizer.pad_token_id)
        return {"data_collator": lambda rows: collator(rows[::direction])}

    _, values, predictions = evaluated(cases.case(), ROWS, trainer_kwargs=collating)
    assert (predictions is not None) == (direction == 1)
    assert values["eval_loss_per_token"] == pytest.approx(values["eval_loss"], rel=0.05)


@pytest.mark.parametrize(("loss_type", "has_loss"), [("ipo", True), ("aot", False)])
def test_dpo_keeps_each_pairs_results(evaluated, loss_type, has_loss):
    case = cases.dpo_case(loss_type=loss_type, max_length=24, bf16=False)
    rows = [PAIRS[0], LONG | {"chosen": " a", "rejected": " b"}, *PAIRS[1:]]
    trainer, _, predictions = evaluated(case, rows, trainer="dpo")
    assert {"eval_rewards/accuracies", "eval_rewards/margins"} < predictions.statistics.keys()
    assert ("eval_loss" in predictions.statistics) == has_loss
    assert_rows(predictions, alone(trainer, PAIRS), dropped=1)


def test_kto_adds_both_answers_of_a_pair_to_the_pairs_row(evaluated):
    case = cases.kto_case(loss_type="apo_zero_unpaired", undesirable_weight=2.0, bf16=False)
    trainer, _, predictions = evaluated(case, PAIRS, trainer="kto")
    assert {"eval_loss", "eval_rewards/margins"} < predictions.statistics.keys()
    assert_rows(predictions, alone(trainer, PAIRS))


def test_ktos_rows_give_the_logged_loss_with_a_precomputed_reference(evaluated):
    case = cases.kto_case(lora=None, precompute_ref_log_probs=True, bf16=False)
    rows = tiny.labelled(5, seed=1)
    _, values, predictions = evaluated(case, rows, trainer="kto")
    assert overall(predictions, "eval_loss") == pytest.approx(values["eval_loss"], rel=1e-5)
    assert [not math.isnan(each) for each in each_rows(predictions, "eval_rewards/chosen")] == [
        row["label"] for row in rows
    ]


def test_a_reward_model_keeps_each_pairs_results(evaluated):
    rows = [pair | {"margin": number / 10} for number, pair in enumerate(PAIRS)]
    case = cases.reward_case(center_rewards_coefficient=0.1, bf16=False)
    trainer, _, predictions = evaluated(case, rows, trainer="reward")
    assert {"eval_loss", "eval_accuracy", "eval_margin"} < predictions.statistics.keys()
    assert_rows(predictions, alone(trainer, rows))


def length(completions, **_):
    return [float(len(completion)) for completion in completions]


def number_if_odd(number, **_):
    return [float(each) if each % 2 else None for each in number]


@pytest.mark.parametrize(("trainer", "generations"), [("grpo", 1), ("rloo", 2)])
def test_each_prompt_gets_its_own_rewards_though_the_sampler_shuffles(evaluated, trainer, generations):
    rows = [row | {"number": number} for number, row in enumerate(ROWS)]
    case = cases.grpo_case(reward_weights=[1, 10], num_generations_eval=generations, per_device_eval_batch_size=4)
    case |= {"rewards": [length, number_if_odd], "data": {"train": rows * 2}}
    _, _, predictions = evaluated(case, rows, trainer=trainer)
    odd = predictions.statistics["eval_rewards/number_if_odd/mean"].values
    assert odd == [[0, 0], [generations, generations], [0, 0], [3 * generations, generations], [0, 0]]
    lengths = each_rows(predictions, "eval_rewards/length/mean")
    assert each_rows(predictions, "eval_reward") == pytest.approx(numpy.add(lengths, [0, 10, 0, 30, 0]))
    assert generations > 1 or lengths == [len(text) for text in predictions.texts]


def test_distillation_keeps_each_rows_loss(evaluated, folders):
    case = cases.distillation_case(folders, top_k=1, bf16=False)  # A row gets the same completion in any batch.
    trainer, values, predictions = evaluated(case, ROWS, trainer="distillation")
    assert_rows(predictions, alone(trainer, ROWS), eval_loss_per_token="eval_loss")
    assert values["eval_loss_per_token"] == pytest.approx(overall(predictions, "eval_loss_per_token"))


def test_the_rows_that_fill_the_ranks_last_batches_are_dropped():
    def batch(*rows):
        return BatchResults({"m": [[value, 1] for _, value in rows]}, indices=[index for index, _ in rows])

    first = [batch((0, 10), (1, 11)), batch((4, 14), (0, 99))]
    second = [batch((2, 12), (3, 13)), batch((1, 99), (2, 99))]
    results = added_up([first, second], row_numbers=[5, 0, 1, 2, 3], row_count=6, repeats=1)
    assert results.statistics == {"m": [[11, 1], [12, 1], [13, 1], [14, 1], [0, 0], [10, 1]]}


def test_a_failed_write_costs_only_the_predictions(tmp_path, spec, catalog):
    bench, progress = Bench(tmp_path, spec, catalog), Progress(lease="lease", step=3, total_steps=9, rows=[])
    predictions = Predictions(step=3, rows_key="key", prompts=["a"], references=[None])
    location = with_predictions(progress, predictions, bench.task(), bench.store).predictions
    assert read_predictions(bench.store, location) == predictions
    folder = location.rpartition("/")[0]
    bench.store.remove(folder)
    bench.store.write(folder, b"a file in place of the folder")
    failed = with_predictions(progress, predictions, bench.task(), bench.store)
    assert failed.predictions is None
    assert "could not be written" in failed.warnings[0]
