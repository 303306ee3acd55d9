"""The steps of a trainer's build that bring the rows and the chat template together."""

import copy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from peft import PeftModel
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from trl.chat_template_utils import get_training_chat_template

from tunefleet_common.data.chat_traits import Trait, chats_in
from tunefleet_common.data.rows import DataRow, Shape, content_columns
from tunefleet_common.errors import InputError
from tunefleet_common.spec.config import RunConfig
from tunefleet_gpuworker.inputs import chat_repairs
from tunefleet_gpuworker.inputs.arrow_tables import keeping_numbers_exact
from tunefleet_gpuworker.inputs.chat_template import RENDER_ERRORS, ChatTemplate
from tunefleet_gpuworker.inputs.data import Data
from tunefleet_gpuworker.inputs.row_survey import each_row, splits_of, survey_oddities, survey_traits
from tunefleet_gpuworker.models import end_of_turn
from tunefleet_gpuworker.run import chat_checks
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.trainers.base import FleetTrainer


class ChatSetup:
    """Make this before the trainer. Build the trainer on `data` within `building()`, and then ask for `warnings`."""

    def __init__(
        self, config: RunConfig, pins: Pins, data: Data, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._config, self._tokenizer, self._repairs = config, tokenizer, pins.repairs_chats
        self._shape = replace(Shape.of(config), repairs_chats=pins.repairs_chats)
        self._generates = not config.trainer_info.is_scorer and model.can_generate()
        # TRL adds to the model's stop tokens, but whoever loads an adapter gets those of the base.
        self._stops_of_base = end_of_turn.listed_stops(model.generation_config) if self._generates else []
        self.data = chat_repairs.repaired(self._shape, data, self._coming_template) if self._repairs else data

    def _template(self, tokenizer: PreTrainedTokenizerBase, text: str | None) -> ChatTemplate:
        if self._shape.trainer_rows.reads_only_prompts:
            return ChatTemplate(tokenizer, text, self._config.args.get("chat_template_kwargs") or {})
        return ChatTemplate(tokenizer, text)

    def _coming_template(self) -> ChatTemplate | None:
        """The template that the trainer will put in place while it is built. None if it will find none."""
        tokenizer, args = self._tokenizer, self._config.args
        if path := args.get("chat_template_path"):
            tokenizer = copy.copy(tokenizer)
            if Path(path).is_file() and path.endswith((".jinja", ".j2")):
                tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
            else:
                tokenizer = AutoTokenizer.from_pretrained(path)
        if not tokenizer.chat_template:
            return None
        if args.get("assistant_only_loss"):
            return self._template(tokenizer, get_training_chat_template(tokenizer, require_prefix_preservation=False))
        return self._template(tokenizer, None)

    @contextmanager
    def building(self) -> Iterator[None]:
        """Names the row on which the template fails. TRL's own error does not."""
        try:
            with keeping_numbers_exact() if self._repairs else nullcontext():
                yield
        except InputError:
            raise
        except RENDER_ERRORS as error:
            if _is_from_a_template(error) and (template := self._coming_template()):
                for part in self.data.uniform_parts:
                    self._require_rendering(template, part)
            raise

    def _require_rendering(self, template: ChatTemplate, part: Data) -> None:
        for split, rows in splits_of(part).items():
            for number, row in enumerate(each_row(rows), 1):
                try:
                    for chat in chats_in(self._shape, row):
                        template.render(chat, row)
                except RENDER_ERRORS as error:
                    raise InputError(
                        f"The chat template cannot write row {number} of the {split} rows"
                        f"{f' of {part.name}' if part.name else ''}: {error}. Correct or remove the row, whose prompt "
                        f"is {self._shape.prompt_of(row)!r:.80}."
                    ) from error

    def warnings(self, trainer: FleetTrainer) -> list[str]:
        found = (warning for part in self.data.uniform_parts for warning in self._on_part(trainer, part))
        return list(dict.fromkeys(found))

    def _on_part(self, trainer: FleetTrainer, part: Data) -> Iterator[str]:
        row: DataRow = next((rows[0] for rows in splits_of(part).values()), {})
        if not content_columns(self._shape.columns_read(row)):
            return
        yield from self._oddities(part)
        tokenizer, examples = trainer.processing_class, self._examples(part)
        trainer_rows = self._shape.trainer_rows
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            return
        if not chats_in(self._shape, row):
            yield from chat_checks.doubled_in_text(tokenizer, examples, not trainer_rows.reads_only_prompts)
            return
        template = self._template(tokenizer, getattr(trainer, "chat_template", None))
        yield from chat_checks.dropped_by_template(self._shape, template, examples)
        yield from chat_checks.doubled_in_chats(template, examples)
        if Trait("weight 0") in examples and trainer_rows.honours_weights and not self._repairs:
            yield (
                "An earlier release began this run, so turns of weight 0 go on counting towards its loss. Submit the "
                "spec with --replace to train without them."
            )
        if self._generates:
            yield from chat_checks.without_end_of_turn(tokenizer)
            yield from self._on_adapter_that_talks_on(trainer)

    def _examples(self, part: Data) -> chat_checks.Examples:
        examples: chat_checks.Examples = {}
        for split, rows in splits_of(part).items():
            for trait, finding in survey_traits(self._shape, part, split).items():
                if trait not in examples:
                    examples[trait] = finding, {} if trait.is_about_a_token else rows[finding.first]
        return examples

    def _oddities(self, part: Data) -> Iterator[str]:
        """The client has reported the oddities already, unless the rows come from the Hub or through a `format`."""
        if not self._config.data.is_shaped_by_client:
            for split in splits_of(part):
                for oddity, finding in survey_oddities(self._shape, part, split).items():
                    yield f"{oddity} in {finding}, which are kept."

    def _on_adapter_that_talks_on(self, trainer: FleetTrainer) -> Iterator[str]:
        tokenizer = trainer.processing_class
        missed = [end for end in end_of_turn.ends_of_turn(tokenizer) if end not in self._stops_of_base]
        spec = self._config.model
        has_own_base = spec.factory or (spec.adapter and self._config.lora is not None)  # With the adapter's settings.
        if missed and isinstance(trainer.model, PeftModel) and not has_own_base:
            yield (
                f"{spec.label} does not stop at {tokenizer.convert_ids_to_tokens(missed[0])}, the "
                "template's end of turn, and PEFT loads an adapter with its base's generation settings. Export with "
                "--merge, or give generate() the adapter's: generation_config=GenerationConfig.from_pretrained(FOLDER)."
            )


def _is_from_a_template(error: BaseException) -> bool:
    """Searching the rows takes long, so other errors are not held up by that."""
    return any(frame.f_code.co_name == "apply_chat_template" for frame, _ in traceback.walk_tb(error.__traceback__))
