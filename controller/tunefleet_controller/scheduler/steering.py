"""Applies submits, stops, resumes and deletes to the records. `machine.py` then follows up on the workers."""

from collections.abc import Iterable

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.views import StoppedBy
from tunefleet_common.spec.looks import LOOKS
from tunefleet_common.spec.policies import Priority
from tunefleet_controller.scheduler import pruning, rounds, saves
from tunefleet_controller.scheduler.events import (
    Collected,
    Delete,
    Grouped,
    ParentEnded,
    Prioritized,
    Renamed,
    Restored,
    Resubmitted,
    Resume,
    RoundPlanned,
    RunsAdded,
    Score,
    Steering,
    Stop,
    Submitted,
    UndoStop,
)
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run


def steer(fleet: Fleet, event: Steering) -> None:
    sweep = event.sweep if isinstance(event, Submitted | Restored) else fleet.sweeps[event.sweep]
    if sweep.deleted:
        return
    if sweep.id not in fleet.competing_sweeps():
        _start_level(fleet, sweep)
    sweep.is_data_released &= isinstance(event, Restored)
    fleet.touch_sweep(sweep)
    match event:
        case Submitted():
            _add(fleet, sweep, event.runs)
        case Restored():
            sweep.pauses = {}
            for run in sorted(event.runs, key=lambda run: (run.progress.total_steps is None, run.key)):
                run.leased, run.saves.writing = False, None
                run.saves.snapshot, run.saves.unsaved_since, run.saves.checkpoint_problem = None, None, None
                fleet.touch(run)
        case RunsAdded():
            sweep.trials_left = max(0, sweep.trials_left - event.trials)
            sweep.warn(event.warnings)
            _add(fleet, sweep, event.runs)
        case Resubmitted():
            _resubmit(fleet, sweep, event)
        case Grouped():
            _group(fleet, sweep, event.configurations)
        case Renamed():
            sweep.name = event.name
        case Prioritized():
            _prioritize(fleet, sweep, event.priority)
        case Collected():
            sweep.is_data_released = event.releases_data
            for run in _chosen(fleet, sweep, event.runs):
                saves.free(run)
                fleet.touch(run)
        case ParentEnded():
            _end_wait(fleet, sweep, event)
        case RoundPlanned():
            rounds.start_round(fleet, sweep, event)
        case Score():
            rounds.want_models(fleet, _chosen(fleet, sweep, event.runs))
        case Stop(runs=None):
            stop_sweep(fleet, sweep, None)
        case Stop():
            for run in _chosen(fleet, sweep, event.runs):
                if run.active or run.state == "stopped" or run.is_set_aside:
                    _stop(fleet, run, "user", None)
        case Resume():
            _resume(fleet, sweep, event)
        case Delete():
            if event.runs is None:
                sweep.deleted, sweep.trials_left, sweep.rounds_are_over = True, 0, True
            for run in _chosen(fleet, sweep, event.runs):
                run.state = "deleted"
                fleet.touch(run)
    if sweep.id in fleet.admitted and sweep.notified != "paused":
        sweep.notified = None


def _start_level(fleet: Fleet, sweep: Sweep) -> None:
    """The sweep starts level with the least-served sweep of its priority, so that no sweep is starved of workers."""
    others = [fleet.sweeps[id] for id in fleet.competing_sweeps() if id != sweep.id]
    sweep.seconds_served = min((each.seconds_served for each in others if each.priority == sweep.priority), default=0)


def _prioritize(fleet: Fleet, sweep: Sweep, priority: Priority) -> None:
    if priority != sweep.priority:
        sweep.priority = priority
        _start_level(fleet, sweep)


def _chosen(fleet: Fleet, sweep: Sweep, numbers: Iterable[int] | None) -> list[Run]:
    return [
        fleet.run(RunKey(sweep.id, number)) for number in sorted(fleet.runs[sweep.id] if numbers is None else numbers)
    ]


def _add(fleet: Fleet, sweep: Sweep, runs: list[Run]) -> None:
    for run in runs:
        if run.is_trial:
            run.pruning.cohort = _cohort_for(fleet, sweep, run)
            if sweep.stopped:  # The run was being sampled when the sweep stopped.
                run.state, run.stopped_by = "stopped", "sweep"
        fleet.touch(run)


def _cohort_for(fleet: Fleet, sweep: Sweep, run: Run) -> int:
    """A configuration's seeds are in one cohort."""
    if first := fleet.runs[sweep.id].get(run.configuration_or_number):
        return first.pruning.cohort
    if not sweep.has_rounds and len(fleet.cohorts.get((sweep.id, sweep.cohort), ())) >= sweep.concurrent:
        sweep.cohort += 1
    return sweep.cohort


def _group(fleet: Fleet, sweep: Sweep, configurations: dict[int, int]) -> None:
    for run in _chosen(fleet, sweep, configurations):
        fleet.forget_configuration(run)
        run.configuration = configurations[run.key.run]
        run.pruning.cohort = _cohort_for(fleet, sweep, run)
        fleet.touch(run)


def _end_wait(fleet: Fleet, sweep: Sweep, event: ParentEnded) -> None:
    """A run that got no model asks its parent again if it is resumed."""
    sweep.warn(event.warnings)
    for run in _chosen(fleet, sweep, event.problems):
        if (problem := event.problems[run.key.run]) is None:
            run.awaits_parent = False
        elif run.active and event.parent_has_models:
            _stop(fleet, run, "parent", problem)
        elif run.active:
            run.state, run.failures.error = "failed", problem
        fleet.touch(run)


def _stop(fleet: Fleet, run: Run, by: StoppedBy, reason: str | None) -> None:
    run.state, run.stopped_by, run.reason = "stopped", by, reason
    fleet.touch(run)


def stop_sweep(fleet: Fleet, sweep: Sweep, reason: str | None) -> None:
    active = [run for run in _chosen(fleet, sweep, None) if run.active]
    sweep.stopped |= bool(active or sweep.has_more_to_come)
    fleet.touch_sweep(sweep)
    for run in active:
        _stop(fleet, run, "sweep", reason)


def _revive(fleet: Fleet, run: Run) -> None:
    fleet.sweeps[run.key.sweep].misnamed_objective = False
    fleet.sweeps[run.key.sweep].rounds_are_over = False
    run.pruning.is_exempt |= run.state == "pruned"
    run.pruning.was_set_aside = False
    run.state, run.stopped_by, run.reason = "waiting", None, None
    run.failures.error, run.failures.is_bad_input = None, False
    run.failures.since_commit, run.failures.since_furthest_step = {}, 0
    run.saves.missing_since = run.saves.unwritable_step = None
    fleet.touch(run)


def _resume(fleet: Fleet, sweep: Sweep, order: Resume) -> None:
    """Resuming a whole sweep revives its stopped and failed runs. Pruned or unlisted runs must be named by id."""
    numbers = order.runs
    left_alone = ("spec", "user") if isinstance(order, UndoStop) else ("spec",)
    stays_stopped = numbers is not None and bool(
        sweep.trials_left
        or any(run.stopped_by == "sweep" and run.key.run not in numbers for run in _chosen(fleet, sweep, None))
    )
    for run in [run for run in _chosen(fleet, sweep, numbers) if not run.is_freed]:
        wanted = run.state in ("stopped", "failed") and run.stopped_by not in left_alone
        if wanted or (numbers is not None and run.state in ("stopped", "pruned")):
            # A run resumed alone cannot wait for its stopped cohort, and must not set the cohort's pruning threshold.
            is_alone = run.stopped_by == "sweep" and (stays_stopped or not sweep.has_rounds)
            run.pruning.is_exempt |= numbers is not None and (is_alone or run.pruning.was_set_aside)
            _revive(fleet, run)
    sweep.stopped &= stays_stopped


def _resubmit(fleet: Fleet, sweep: Sweep, event: Resubmitted) -> None:
    new = event.settings
    _adopt_rounds(fleet, sweep, new, has_new_trials=bool(event.runs) or new.trials_left > sweep.trials_left)
    sweep.concurrent, sweep.trials_left, sweep.prune = new.concurrent, new.trials_left, new.prune
    sweep.cadence, sweep.fail_fast, sweep.trackers, sweep.stopped = new.cadence, new.fail_fast, new.trackers, False
    sweep.seeds, sweep.tags, sweep.notify = new.seeds, new.tags, new.notify
    _prioritize(fleet, sweep, new.priority)
    sweep.warn(new.warnings)
    if any(key.startswith(f"{sweep.cohort}/") for key in sweep.bars):
        sweep.cohort += 1  # The last cohort has been judged without the new runs.
    for run in _chosen(fleet, sweep, None):
        unfinished = run.state == "failed" or (run.state == "stopped" and run.stopped_by != "user")
        if (run.step or run.pruning.rung_scores) and run.state != "deleted":
            pruning.adopt_rungs(sweep, run)
            fleet.touch(run)
        if run.pruning.is_unlisted != (is_unlisted := run.key.run in event.unlisted):
            run.pruning.is_unlisted = is_unlisted
            fleet.touch(run)
        if is_unlisted:
            if run.active or unfinished:
                run.failures.error, run.failures.is_bad_input = None, False
                _stop(fleet, run, "spec", "the spec no longer lists it")
        elif unfinished:
            _revive(fleet, run)
        elif run.active:
            fleet.touch(run)  # The rules for admitting and pruning the run may have changed.
    _add(fleet, sweep, event.runs)


def _adopt_rounds(fleet: Fleet, sweep: Sweep, new: Sweep, has_new_trials: bool) -> None:
    """Call this while the sweep still has its old settings."""
    runs = _chosen(fleet, sweep, None)
    if new.has_rounds and not sweep.has_rounds:
        # A run that is past a look has its score there from all rows, so the other runs must too.
        has_begun = any(run.progress.total_steps or run.leased for run in runs)
        sweep.partial_rows = {} if has_begun else new.partial_rows
    elif sweep.has_rounds and not new.has_rounds:
        sweep.partial_rows = {}
        for run in runs:  # A run has no full score at the rungs that it was sent past, so halving lets it pass those.
            run.pruning.cleared_rung = max([run.pruning.granted, *run.pruning.rung_scores])
            run.pruning.rung_scores, run.pruning.granted, run.pruning.is_length_wanted = {}, 0, False
            fleet.touch(run)
    elif has_new_trials and any(run.pruning.granted > LOOKS[0] for run in runs):
        sweep.cohort += 1  # The new runs bring quotas of their own, since the earlier runs have taken the places.
    if new.budget and not new.budget.is_written_as(sweep.budget):  # The round under way may not fit any more.
        for run in [run for run in runs if run.active]:
            run.pruning.granted = max(run.pruning.rung_scores, default=0)
            fleet.touch(run)
    if new.has_rounds and any(run.is_set_aside and run.is_freed for run in runs):
        sweep.warn(["The runs that `tunefleet gc` has freed take no part in further rounds."])
    if (new.budget, new.deadline) != (sweep.budget, sweep.deadline):
        sweep.budget, sweep.deadline, sweep.budget_warning = new.budget, new.deadline, None
    sweep.rounds_are_over = False
