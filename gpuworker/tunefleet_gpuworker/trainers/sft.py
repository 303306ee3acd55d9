"""The adapter for supervised fine-tuning."""

from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerBase
from trl import SFTConfig, SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from tunefleet_common.data.chat_traits import Trait, has_only_weightless_answers
from tunefleet_common.data.rows import DataRow, Shape
from tunefleet_common.errors import InputError
from tunefleet_common.spec.trainers import LOSS_PER_TOKEN
from tunefleet_gpuworker.inputs.chat_template import ChatTemplate
from tunefleet_gpuworker.inputs.row_survey import Finding, splits_of, survey_traits
from tunefleet_gpuworker.inputs.turn_weights import without_weightless_turns
from tunefleet_gpuworker.process import progress_signal
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.base import FleetInputs, FleetTrainer
from tunefleet_gpuworker.trainers.mixed_forms import MixedForms, only_tokenizing
from tunefleet_gpuworker.trainers.preview import marked_sequences
from tunefleet_gpuworker.trainers.row_results import BatchResults, gives, per_row

_WEIGHT_ZERO, _NO_ANSWER = Trait("weight 0"), Trait("all answers weight 0")


class Sft(FleetTrainer, MixedForms, compat.SftHooks):
    trl_class, config_class = SFTTrainer, SFTConfig
    chat_columns = ("prompt", "messages")
    args_for_long_prompts = MappingProxyType({"max_length": None, "packing": False, "eval_packing": False})

    def __init__(self, inputs: FleetInputs, /, **arguments: Any) -> None:
        super().__init__(inputs, **arguments)
        self.warnings += self._warnings_on_weights()

    def preview(self) -> Iterator[str]:
        return marked_sequences(self.processing_class, self.collate_first_row(), ["first row"])

    @property
    def scores_only_answers(self) -> bool:
        has_answers = ("completion" in part.eval.column_names for part in self.inputs.data.uniform_parts if part.eval)
        return all(has_answers) and self.args.completion_only_loss is not False

    def read_eval_batch(self, variables: compat.Variables, loss: torch.Tensor, indices: list[int]) -> BatchResults:
        outputs = variables["outputs"]
        is_flattened = len(outputs.label_mask) != len(indices)  # Without padding, the rows stand in one sequence.
        lengths = list(map(len, self.eval_dataset[indices]["input_ids"])) if is_flattened else None
        tokens = _sums_by_row(outputs.label_mask, lengths)
        statistics = {"eval_mean_token_accuracy": per_row(_sums_by_row(outputs.is_top1, lengths), tokens)}
        if "per_token_loss" in variables:  # Not with label smoothing, or with a user's `compute_loss_func`.
            losses = per_row(_sums_by_row(variables["per_token_loss"], lengths), tokens)
            of_router = variables["weighted_aux_loss"]
            if gives(losses, loss if of_router is None else loss - of_router):
                statistics[LOSS_PER_TOKEN] = losses
        return BatchResults(statistics)

    def is_collated_in_order(self, batch: Any, indices: list[int]) -> bool:
        if "input_ids" not in self.eval_dataset.column_names:
            return False
        expected = [token for row in self.eval_dataset[indices]["input_ids"] for token in row]
        tokens = batch["input_ids"][batch["attention_mask"].bool()] if "attention_mask" in batch else batch["input_ids"]
        return tokens.flatten()[: len(expected)].tolist() == expected

    def prepared(
        self,
        rows: Dataset,
        tokenizer: PreTrainedTokenizerBase,
        args: SFTConfig,
        packs: bool,
        prepare: Callable[..., Dataset],
    ) -> Dataset:
        """Has TRL tokenize the rows, masks the turns of weight 0, and only then has TRL cut, pack and shuffle them."""
        if "input_ids" in rows.column_names or not self._rows_with(_WEIGHT_ZERO):
            return prepare(rows, args, packs)
        template = ChatTemplate(tokenizer, self.chat_template)
        masked = prepare(self._with_answers(rows), only_tokenizing(args), False).map(
            without_weightless_turns, fn_kwargs={"template": template}, num_proc=args.dataset_num_proc
        )
        return prepare(masked, args, packs)

    def rows_to_expect(self, rows: Dataset) -> int:
        if not self._rows_with(_NO_ANSWER):
            return len(rows)
        with progress_signal.locked(self.inputs.data.lock):
            return len(self._with_answers(rows))

    def _rows_with(self, trait: Trait) -> list[Finding]:
        """For train and eval, the rows with a trait that has to do with weights. No rows under the earlier rules."""
        if not self.inputs.pins.repairs_chats:
            return []
        parts = self.inputs.data.uniform_parts
        surveys = [survey_traits(Shape("sft"), part, split) for part in parts for split in splits_of(part)]
        return [traits[trait] for traits in surveys if trait in traits]

    def _with_answers(self, rows: Dataset) -> Dataset:
        findings = self._rows_with(_NO_ANSWER)
        for finding in findings:
            if finding.count == finding.total:
                raise InputError(f"Every answer has weight 0 in {finding}. Give some answers weight 1.")
        # `check` prepares single rows too, and TRL cannot take a table without rows.
        return (rows.filter(_has_an_answer) or rows) if findings else rows

    def _warnings_on_weights(self) -> Iterator[str]:
        is_prepared = not (self.args.dataset_kwargs or {}).get("skip_prepare_dataset")
        for finding in self._rows_with(_WEIGHT_ZERO):
            if not is_prepared:
                yield f"Turns of weight 0 are not left out of the loss in {finding}: TRL does not prepare the rows."
            elif not isinstance(self.data_collator, DataCollatorForLanguageModeling):
                yield f"Turns of weight 0 are left out of the loss in {finding} only if your collator keeps 'labels'."
        for finding in self._rows_with(_NO_ANSWER) if is_prepared else ():
            yield f"Every answer has weight 0 in {finding}, so those rows are left out."


def _has_an_answer(row: DataRow) -> bool:
    return not has_only_weightless_answers(row)


def _sums_by_row(values: torch.Tensor, lengths: list[int] | None) -> torch.Tensor:
    """`values` has a value for each token but a sequence's first. With `lengths`, one sequence holds all the rows."""
    if lengths is None:
        return values.sum(dim=1, dtype=torch.float32)
    (sequence,) = torch.nn.functional.pad(values.float(), (1, 0))
    return torch.stack([row.sum() for row in sequence[: sum(lengths)].split(lengths)])
