"""What the fleet adds to each evaluation: the loss per token, the generation metrics, and each row's result."""

from dataclasses import dataclass, field

from tunefleet_common.protocol.messages import Sample
from tunefleet_common.protocol.predictions import Predictions, RowStatistics
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.looks import LOSSES
from tunefleet_common.spec.trainers import LOSS_PER_TOKEN
from tunefleet_gpuworker.inputs.eval_rows import eval_rows_of
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.run.evaluation import isolated
from tunefleet_gpuworker.run.generation_metrics import GenerationMetrics
from tunefleet_gpuworker.trainers.base import FleetTrainer
from tunefleet_gpuworker.trainers.row_results import added_up


@dataclass
class Scores:
    """Only rank 0 has more than the values."""

    values: dict[str, float] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    predictions: Predictions | None = None
    warnings: list[str] = field(default_factory=list)
    """These hold for the model as it is now, so they matter only if the model is trained no further."""


class Scorer:
    def __init__(self, config: RunConfig, generation_metrics: GenerationMetrics | None) -> None:
        self._config, self.generation_metrics = config, generation_metrics
        self._keeps_rows = True

    def keep_first(self, count: int) -> None:
        """For timing an evaluation of only the first rows."""
        self._keeps_rows = False
        if self.generation_metrics:
            kept = range(min(count, len(self.generation_metrics.rows)))
            self.generation_metrics = self.generation_metrics.on_rows(kept)

    def __call__(self, trainer: FleetTrainer) -> Scores:
        """Call this on every rank after an evaluation, whether TRL's or the fleet's."""
        scores = Scores()
        statistics, texts = self._from_recording(trainer, scores)
        function_metrics: list[str] = []
        if self.generation_metrics:
            with isolated(trainer):
                generated = self.generation_metrics(trainer)
            scores.values |= generated.values
            scores.samples, scores.warnings, texts = generated.samples, generated.warnings, [*generated.texts]
            # A user's function may return a name that the trainer logs too, and then replaces the trainer's value.
            statistics = {name: rows for name, rows in statistics.items() if name not in generated.values}
            statistics |= generated.statistics
            function_metrics = generated.function_metrics
        data = trainer.inputs.data
        if data.eval and self._keeps_rows and ranks.is_leader() and (statistics or texts):
            described = eval_rows_of(self._config, data.eval_as_given, trainer.inputs.pins.repairs_chats)
            scores.predictions = described.with_results(trainer.state.global_step, texts, statistics, function_metrics)
        return scores

    def on_some_rows(self, trainer: FleetTrainer, rows: list[int], metric: str) -> dict[str, float]:
        """The values after an evaluation of only these rows. It generates no text if `metric` is a loss."""
        scores = Scores()
        self._from_recording(trainer, scores)
        if self.generation_metrics and metric not in LOSSES:
            with isolated(trainer):
                scores.values |= self.generation_metrics.on_rows(rows)(trainer).values
        return scores.values

    def _from_recording(
        self, trainer: FleetTrainer, scores: Scores
    ) -> tuple[dict[str, RowStatistics], list[str | None] | None]:
        """Returns the rows' statistics and texts, and adds the loss per token to `scores`."""
        own, trainer.eval_recording = trainer.eval_recording, None
        of_ranks = ranks.gather(own)
        recordings = [each for each in of_ranks if each and each.is_whole and each.step == trainer.state.global_step]
        if len(recordings) < len(of_ranks) or not recordings[0].batches:
            return {}, None
        numbers = trainer.eval_row_numbers() if all(each.is_in_order for each in recordings) else None
        batches, repeats = [each.batches for each in recordings], trainer.evaluations_per_row
        if numbers is None:  # The sums over all rows hold even so.
            results = added_up(batches, [0] * len(trainer.eval_dataset), 1, repeats)
        else:
            results = added_up(batches, numbers, len(trainer.inputs.data.eval or ()), repeats)
        if rows := results.statistics.get(LOSS_PER_TOKEN):
            loss, tokens = map(sum, zip(*rows, strict=True))
            scores.values |= {LOSS_PER_TOKEN: loss / tokens} if tokens else {}
        if numbers is None:
            return {}, None
        statistics = {
            name: RowStatistics.model_construct(formula="ratio" if len(rows[0]) == 2 else "difference", values=rows)
            for name, rows in results.statistics.items()
        }
        return statistics, results.texts
