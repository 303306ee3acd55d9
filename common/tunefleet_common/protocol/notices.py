"""Words the caveats about a sweep's best run that come from its seeds, the baselines and its model's step."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tunefleet_common.protocol.ranking import Standing, badness

if TYPE_CHECKING:
    from tunefleet_common.protocol.views import RunView

_CLEAR_SHARE_OF_SCORE = 0.02
_CLEAR_SHARE_OF_GAIN = 0.1


def _count(seeds: int) -> str:
    return f"{seeds} seed{'s' * (seeds > 1)}"


def about_seeds(best: "Standing[RunView]", standings: "list[Standing[RunView]]") -> Iterator[str]:
    run = best.runs[0]
    if best.has_diverged and len(best.runs) > 1:
        diverged = next(each for each in best.runs if each.state == "diverged")
        yield f"Run {run.id} is named best, but run {diverged.id}, which differs only in its seed, has diverged."
    if best.state != "completed" or any(each.state in ("waiting", "running") for each in best.runs):
        return
    completed = [each for each in standings if each.state == "completed" and each.mean is not None]
    most = max((len(each.counted) for each in completed), default=0)
    if len(best.counted) < most:
        rival = next(each for each in completed if len(each.counted) == most)
        yield (
            f"Run {run.id} is named best on {_count(len(best.counted))}, which may be luck. The best configuration "
            f"with {_count(most)} is that of run {rival.runs[0].id}, with a mean of {rival.mean:.5g}. "
            f"`tunefleet confirm` with --seeds {most} adds the missing seeds."
        )


def strongest_baseline(runs: "list[RunView]", direction: str) -> "RunView | None":
    baselines = [run for run in runs if run.is_baseline and run.is_scored]
    return min(baselines, key=lambda run: badness(run.score, direction), default=None)


def about_baselines(best: "RunView", runs: "list[RunView]", metric: str, direction: str) -> Iterator[str]:
    first = strongest_baseline(runs, direction)
    if first is None or best.state != "completed" or best.ranked_by is None:
        return
    if badness(first.score, direction) <= badness(best.ranked_by, direction):
        yield (
            f"No run beats the baseline of run {first.id} ({first.label}), which has {metric} {first.score:.5g}. "
            f"Run {best.id} is named best with {best.ranked_by:.5g}. A baseline never is."
        )


def about_earlier_step(run: "RunView", metric: str, direction: str) -> Iterator[str]:
    """An earlier score counts as clearly better by 2% of its size and a tenth of the run's gain, whichever is more."""
    if not (run.model and run.best_evaluation) or run.selected_step is not None or run.score is None:
        return
    step, score = run.best_evaluation
    gain = 0 if run.baseline is None else abs(score - run.baseline)
    margin = max(_CLEAR_SHARE_OF_SCORE * abs(score), _CLEAR_SHARE_OF_GAIN * gain)
    if step < run.step and badness(run.score, direction) - badness(score, direction) > margin:
        yield (
            f"Run {run.id} was better at step {step}, with {metric} {score:.5g}, than at its last step, with "
            f"{run.score:.5g}. With `select: best`, a sweep ranks and exports each run at its best step."
        )


def about_set_aside_runs(runs: "list[RunView]") -> Iterator[str]:
    """For a sweep that has ended."""
    if count := sum(run.is_set_aside and run.has_only_partial_score for run in runs):
        yield (
            f"{_runs_were(count)} set aside with a score (~) on only some of the eval rows, and might have ended "
            "better than the best. Those that got further rank first. Export one to score it on all rows, or resume "
            "it by its id to train it to its end."
        )
    if count := sum(run.is_set_aside and not run.step for run in runs):
        yield f"{_runs_were(count)} never tried, because the budget had no room."


def _runs_were(count: int) -> str:
    return f"{count:,} runs were" if count > 1 else "1 run was"
