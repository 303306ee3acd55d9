"""A run of `trainer: none`: a model that answers the eval prompts, in an order that is the same for all runs."""

import math
import random
import time
from collections.abc import Iterator

import numpy
from transformers import set_seed

from tunefleet_common.protocol.messages import Look
from tunefleet_common.protocol.predictions import Predictions, RowStatistics
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.evaluation_only import EvaluationArgs
from tunefleet_common.spec.strict import digest
from tunefleet_common.statistics.formulas import scores_from
from tunefleet_common.statistics.racing import GROUPS
from tunefleet_common.statistics.wording import FEW_PROMPTS
from tunefleet_gpuworker.inputs.data import Data
from tunefleet_gpuworker.inputs.eval_rows import eval_rows_of
from tunefleet_gpuworker.process import progress_signal
from tunefleet_gpuworker.run.generation_metrics import Generated, GenerationMetrics
from tunefleet_gpuworker.run.text_generation import Writer

_SLOWEST_CALL_SECONDS = 1.5
_TOO_SLOW = (
    f"metrics.function takes more than {_SLOWEST_CALL_SECONDS} s a call, and telling whether a run has lost takes "
    f"{GROUPS} calls. So some runs may answer all the prompts although they have lost."
)


class Answering:
    """A step is one answered prompt. Rows that share a prompt get the same answer."""

    def __init__(
        self, config: RunConfig, writer: Writer, metrics: GenerationMetrics, data: Data, warnings: list[str]
    ) -> None:
        self.writer, self.metrics, self.data, self.warnings = writer, metrics, data, warnings
        self._config, self._args = config, EvaluationArgs(**config.args)
        self._rows = eval_rows_of(config, data.eval_as_given, repairs_chats=True)
        # A file may be sorted, so only a shuffled order makes the first prompts a fair sample.
        self._order = list(dict.fromkeys(metrics.first_rows))
        random.Random(0).shuffle(self._order)
        self._answers: dict[int, str] = {}
        """By a prompt's first row."""

    @property
    def step(self) -> int:
        return len(self._answers)

    @property
    def total_steps(self) -> int:
        return len(self._order)

    def restore(self, earlier: Predictions) -> None:
        texts = earlier.texts or []
        self._answers = {row: text for row in self._order if (text := texts[row]) is not None}

    def batches_until(self, end: int) -> Iterator[None]:
        """Answers one batch at a time. What is sampled depends only on the seed and on the batch's place."""
        while self.step < end:
            batch = self._order[self.step : min(end, self.step + self._args.per_device_eval_batch_size)]
            set_seed(int(digest(self._args.seed, self.step)[:8], 16))
            texts = self.metrics.generate(self.writer, [self.metrics.rows[row] for row in batch])
            self._answers |= zip(batch, texts, strict=True)
            yield

    def scored(self) -> tuple[Generated, Predictions]:
        texts = [self._answers.get(first) for first in self.metrics.first_rows]
        generated = self.metrics.scored(texts, self._order[: self.step], self.step)
        return generated, self._rows.with_results(
            self.step, generated.texts, generated.statistics, generated.function_metrics
        )

    def look(self, metric: str, generated: Generated) -> Look | None:
        """None if the answers so far cannot show that the run has lost."""
        score = generated.values.get(metric, math.nan)
        if self.step < FEW_PROMPTS or not math.isfinite(score):
            return None
        answered = self._order[: self.step]
        group_of_prompt = {first: place % GROUPS for place, first in enumerate(answered)}
        groups = numpy.array([group_of_prompt.get(first, -1) for first in self.metrics.first_rows])
        if statistics := generated.statistics.get(metric):
            scores = _without_each_group(statistics, groups)
        else:
            scores = self._by_users_function(metric, generated, groups)
        if not scores or not all(map(math.isfinite, scores)):
            return None
        return Look(rows=digest(self._rows.key, groups.tolist()), score=score, without_group=scores)

    def _by_users_function(self, metric: str, generated: Generated, groups: numpy.ndarray) -> list[float]:
        assert self._config.metrics is not None
        if not (self._config.metrics.function and self._config.metrics.resample):
            return []
        scores, began = [], time.monotonic()
        for group in range(GROUPS):
            progress_signal.beat()
            values = self.metrics.score_rows(generated.texts, numpy.flatnonzero(groups != group).tolist())
            scores.append(values.get(metric, math.nan))
            if time.monotonic() - began > _SLOWEST_CALL_SECONDS * len(scores):
                self.warnings.append(_TOO_SLOW)
                return []
        return scores


def _without_each_group(statistics: RowStatistics, groups: numpy.ndarray) -> list[float]:
    values = numpy.array(statistics.values)
    sums = numpy.stack([values[groups != group].sum(axis=0) for group in range(GROUPS)])
    return scores_from(statistics.formula, sums).tolist()
