"""Says whether a run stands at its best model so far, for `select: best` and for `load_best_model_at_end`."""

from tunefleet_common.protocol.messages import ChunkTask
from tunefleet_common.protocol.views import badness
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.run.training import Training


class BestSoFar:
    """The controller keeps the best score between tasks, so a run's state is the same with and without `select`."""

    def __init__(self, task: ChunkTask) -> None:
        self._objective, self._score = task.select_by, task.best_score

    def note_step(self, training: Training) -> bool:
        """Returns whether this step's model is the new best. Call this on every rank, before the step is reported."""
        step = training.global_step
        if training.trainer.args.load_best_model_at_end:
            # Transformers decides, and goes back only to a step at which it has saved.
            is_best = training.trainer.state.best_global_step == step
            return training.trl_saved_at == step and ranks.from_leader(is_best)
        if self._objective is None or training.evaluated_at != step:
            return False
        metric, direction = self._objective
        score = ranks.from_leader(training.unreported_values().get(metric))
        if badness(score, direction) >= badness(self._score, direction):
            return False
        self._score = score
        return True
