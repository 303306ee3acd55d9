"""The task that scores resamples of a run's generated texts with the user's `metrics.function`. It loads no model."""

import itertools
import math
import time
from collections.abc import Callable, Sequence

from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import ChunkTask, Progress, Row
from tunefleet_common.protocol.predictions import RESAMPLES_DONE, Resampled
from tunefleet_common.statistics.resampling import Prompts
from tunefleet_common.store import Store, layout
from tunefleet_common.store.archive import read_predictions
from tunefleet_gpuworker.process import progress_signal
from tunefleet_gpuworker.run.live_runs import LiveRuns

Score = Callable[[Sequence[int]], dict[str, float]]
"""Calls the user's function on the rows with these numbers."""

_MOST_RESAMPLES, _USUAL_SECONDS = 500, 5
_FEWEST_RESAMPLES, _MOST_SECONDS = 40, 60


def resample_metrics(task: ChunkTask, live: LiveRuns, store: Store) -> Progress:
    """`task.model` is the location of the predictions."""
    live.make_room_for(task)
    predictions = read_predictions(store, task.model) if task.model else None
    if predictions is None or predictions.texts is None:
        raise InputError("The run's generated texts are gone from the store.")
    texts, metrics = predictions.texts, live.builder.generation_metrics(task.config)
    result = resampled(lambda rows: metrics.score_rows(texts, rows), Prompts(predictions.prompts))
    store.write(layout.resampled(task.run), result.model_dump_json().encode())
    count = max(map(len, result.resamples.values()), default=0)
    row = Row(step=1, at=time.time(), values={RESAMPLES_DONE: count})
    return Progress(lease=task.lease, step=1, total_steps=1, rows=[row])


def resampled(score: Score, prompts: Prompts, clock: Callable[[], float] = time.monotonic) -> Resampled:
    """Takes the resamples in their fixed order while time allows, so all runs have the first ones in common."""
    scores = {name: value for name, value in score(range(len(prompts.of_row))).items() if math.isfinite(value)}
    resamples: dict[str, list[float | None]] = {name: [] for name in scores}
    began = clock()  # The first call may have loaded what the function needs.
    for done, rows in enumerate(itertools.islice(prompts.halves(), _MOST_RESAMPLES), 1):
        progress_signal.beat()
        values = score(rows.tolist())
        for name, so_far in resamples.items():
            so_far.append(values[name] if math.isfinite(values.get(name, math.nan)) else None)
        seconds = clock() - began
        if done >= _FEWEST_RESAMPLES and seconds > _USUAL_SECONDS:
            break
        if seconds / done * _FEWEST_RESAMPLES > _MOST_SECONDS:
            limit = _MOST_SECONDS / _FEWEST_RESAMPLES
            return Resampled(problem=f"metrics.function takes more than {limit:g} s a call, too long to resample")
    return Resampled(scores=scores, resamples=resamples)
