"""With `trainer: none`, drops each run that has clearly lost to another on the same prompts.

No run waits for another. The least advanced run goes next anyway, so the runs' looks come close together.
"""

from tunefleet_common.protocol.ranking import badness
from tunefleet_common.statistics.racing import deficit
from tunefleet_common.statistics.wording import give_or_take
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run


def review(fleet: Fleet, sweep: Sweep, changed: list[Run]) -> None:
    """Judges the runs in progress against the leader, at each step at which a changed run has just had a look."""
    steps = {run.step for run in changed if run.step in run.pruning.looks}
    runs, direction = fleet.runs[sweep.id], sweep.objective[sweep.metric]
    comparisons = max(1, sweep.chunks - 1) * max(1, len(runs) + sweep.trials_left - 1)
    for step in sorted(steps):
        rivals = [run for run in runs.values() if step in run.pruning.looks and _may_win(run)]
        if not rivals:
            continue
        leader = min(rivals, key=lambda run: (badness(run.pruning.looks[step].score, direction), run.key))
        # A run that is past this step is judged on its later look, which says more.
        for run in [run for run in rivals if run.step == step and _may_be_dropped(run)]:
            if lost := deficit(run.pruning.looks[step], leader.pruning.looks[step], direction, comparisons):
                run.state = "pruned"
                run.reason = (
                    f"on {step:,} prompts it trailed run {leader.key.run} by {give_or_take(*lost, sweep.metric)}"
                )
                fleet.touch(run)


def _may_win(run: Run) -> bool:
    return (run.active or run.state == "completed") and not run.is_baseline


def _may_be_dropped(run: Run) -> bool:
    """Dropping one seed would bias its configuration's mean."""
    return run.active and not run.pruning.is_exempt and run.configuration is None
