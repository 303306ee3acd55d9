"""The tasks that score a model once: a run's stored model for `tunefleet evaluate`, or a baseline."""

import json
import time
from dataclasses import replace
from pathlib import Path

from peft import PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import PreTrainedModel

from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import ChunkTask, Progress, Row
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.store import Store
from tunefleet_gpuworker.models.shared_models import Models
from tunefleet_gpuworker.run.evaluation import evaluate_in_isolation
from tunefleet_gpuworker.run.live_runs import LiveRuns
from tunefleet_gpuworker.run.scoring import Scorer, Scores
from tunefleet_gpuworker.run.training import numbers
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.tasks import failures
from tunefleet_gpuworker.tasks.predictions_file import with_predictions
from tunefleet_gpuworker.trainers.divergence import Diverged

LOSS_OF_EXAMPLES = (
    "The few-shot baseline has none of the trainer's metrics, such as eval_loss: with these rows they would cover its "
    "examples too. Rank by a value from metrics, or give the rows a 'prompt' and a 'completion'."
)


def _pins_of(folder: Path, config: RunConfig) -> Pins:
    exported = json.loads((folder / "tunefleet.json").read_bytes())
    if "pins" in exported:
        return Pins(**exported["pins"])
    # An earlier release wrote only the dtype.
    return replace(Pins.of(config), dtype=exported["model"]["dtype"], adds_dropped_tokens=False, repairs_chats=False)


def _load_weights(model: PreTrainedModel, folder: Path, models: Models) -> None:
    weights = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    if not weights:
        raise InputError("The run's model has no weights in the store. Put its folder back.")
    models.unshare(model, weights)
    if isinstance(model, PeftModel):
        # PEFT saves resized embeddings that are in `modules_to_save` twice, and cannot read this copy back.
        weights = {name: tensor for name, tensor in weights.items() if ".modules_to_save." not in name}
        unknown = set_peft_model_state_dict(model, weights).unexpected_keys
    else:
        if not weights.keys() <= model.state_dict().keys():  # Transformers saves some models under other names.
            weights = type(model).from_pretrained(folder, config=model.config, dtype=model.dtype).state_dict()
        unknown = model.load_state_dict(weights, strict=False).unexpected_keys
    if unknown:
        raise InputError(f"The stored model has {unknown[0]}, which the run's configuration does not build.")


def evaluate_model(task: ChunkTask, live: LiveRuns, store: Store) -> Progress:
    """Builds the trainer as for training, so DPO and GRPO have the reference that they trained against."""
    if not (task.model and store.files(task.model)):
        raise InputError("The run's model is gone from the store.")
    folder = store.local_folder(task.model)
    scores = _scores(task, live, _pins_of(folder, task.config), folder)
    if task.config.trainer_class:
        scores.warnings.append(
            f"{task.config.trainer_class.call} scores these rows as a newly made trainer. If its loss depends on state "
            "that it gathers in training, the scores differ from the sweep's."
        )
    return _report(task, store, scores, step=1)


def evaluate_baseline(task: ChunkTask, live: LiveRuns, store: Store) -> Progress:
    """Scores the model that the sweep's runs start from, with their trainer."""
    scores = _scores(task, live, Pins.of(task.config), None)
    if not scores.values:
        raise InputError(LOSS_OF_EXAMPLES)
    return _report(task, store, scores, step=0)


def _scores(task: ChunkTask, live: LiveRuns, pins: Pins, weights: Path | None) -> Scores:
    live.make_room_for(task)
    live.adopt(task, pins)
    trainer, generation_metrics = live.builder.trainer(task.config, pins, run=task.run)
    is_comparable = trainer.scores_only_answers or trainer.inputs.data.eval_without_examples is None
    try:
        with failures.noting_sizes(trainer, task.config):
            if weights:
                _load_weights(trainer.model, weights, live.builder.models)
            trainer.shard_for_evaluation()
            values = evaluate_in_isolation(trainer) if is_comparable else {}
            scores = Scorer(task.config, generation_metrics)(trainer)
    finally:
        trainer.end_helpers()
        live.note_garbage()
    trainer.tally_losses(wait=True)
    trainer.loss_watch.agree_with_other_ranks()
    if trainer.loss_watch.problem:
        raise Diverged(trainer.loss_watch.problem)
    scores.values = {name: value for name, value in (values | scores.values).items() if name.startswith("eval_")}
    scores.warnings[:0] = [warning for warning in trainer.warnings if " train rows " not in warning]
    if not is_comparable:
        scores.warnings.append(LOSS_OF_EXAMPLES)
    return scores


def _report(task: ChunkTask, store: Store, scores: Scores, step: int) -> Progress:
    row = Row(step=step, at=time.time(), values=numbers(scores.values), samples=scores.samples)
    progress = Progress(lease=task.lease, step=step, total_steps=step, rows=[row], warnings=scores.warnings)
    return with_predictions(progress, scores.predictions, task, store)
