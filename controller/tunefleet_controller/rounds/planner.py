"""Says what a sweep with rounds does next: nothing yet, a draw of its search, or a new round."""

import math
from dataclasses import dataclass, replace

from tunefleet_common.spec.looks import LOOKS
from tunefleet_common.spec.policies import Auto
from tunefleet_controller.rounds import reasons
from tunefleet_controller.rounds.contenders import ConfigOf, Contender, contenders_of, takes_part
from tunefleet_controller.rounds.limits import Clock, Move, Round, StepLimit, TimeLimit
from tunefleet_controller.rounds.policy import next_round, unseen
from tunefleet_controller.scheduler.events import RoundPlanned
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.priorities import expected_share
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.topology import device_of

_GRACE = 0.03
"""A run may complete this share of the budget late. Stopping it just before its end would save next to nothing."""
_MARGIN_FOR_THE_LAST = 1.1
"""A round is cut short once completing one of its runs afterwards would not fit with this margin."""


@dataclass(frozen=True)
class Draw:
    configurations: int


@dataclass(frozen=True)
class Situation:
    """A copy of all that the planning needs."""

    sweep: Sweep
    contenders: list[Contender]
    clock: Clock | None

    @property
    def under_way(self) -> Round:
        """What is left of the current round."""
        return [
            Move(each, each.stage, max(shares))
            for each in self.contenders
            if (shares := [seed.granted for seed in each.seeds if seed.is_active and seed.granted > seed.stage])
        ]

    @property
    def has_result(self) -> bool:
        return any(each.stage == 1 and each.may_win for each in self.contenders)


def situation_of(fleet: Fleet, sweep: Sweep, config_of: ConfigOf, now: float) -> Situation | None:
    """None if there is clearly nothing to decide. `now` is in seconds since the epoch."""
    if not sweep.has_rounds or sweep.stopped or sweep.deleted:
        return None
    active = [run for run in fleet.admitted.get(sweep.id, {}).values() if takes_part(fleet, run)]
    if not (sweep.deadline or all(run.pruning.is_held for run in active)):
        return None
    if not active and (sweep.rounds_are_over or fleet.holds_no_draw_of(sweep)):
        return None
    return Situation(replace(sweep), contenders_of(fleet, sweep, config_of), _clock(fleet, sweep, now))


def _clock(fleet: Fleet, sweep: Sweep, now: float) -> Clock | None:
    if sweep.deadline is None:
        return None
    devices = {device_of(worker) for worker in fleet.workers.values() if worker.usable}
    evaluations = (run.progress.evaluation_seconds or 0 for run in fleet.runs[sweep.id].values())
    workers = max(1, len(devices)) * expected_share(fleet, sweep)
    return Clock(sweep.deadline.ends_at - now, workers, sweep.chunks, max(evaluations, default=0))


def decide(situation: Situation) -> RoundPlanned | Draw | None:
    sweep, contenders = situation.sweep, situation.contenders
    if situation.clock:
        return _against_the_clock(situation, TimeLimit(situation.clock, contenders))
    limit = StepLimit(sweep.budget.steps, contenders) if sweep.budget and sweep.budget.steps else None
    if limit and limit.unmeasured:
        return RoundPlanned(sweep.id, 0, [each.seeds[0].number for each in limit.unmeasured], set_aside={})
    moves = next_round(contenders, limit, isinstance(sweep.prune, Auto), sweep.concurrent)
    if limit and not moves and not situation.has_result and (unfinished := _ways_to_the_end(contenders)):
        return _ending_early(situation, reasons.too_few_steps(limit.steps_left, min(map(limit.steps, unfinished))))
    return _carrying_out(situation, moves)


def _against_the_clock(situation: Situation, limit: TimeLimit) -> RoundPlanned | Draw | None:
    sweep, under_way, seconds_left = situation.sweep, situation.under_way, limit.clock.seconds_left
    assert sweep.deadline is not None
    grace = _GRACE * (sweep.deadline.ends_at - sweep.deadline.set_at)
    if under_way and _may_go_on(situation, limit, grace):
        return None
    if not limit.is_timed and seconds_left > 0 and (firsts := unseen(situation.contenders)):
        width = min(math.ceil(limit.clock.workers), sweep.concurrent)
        return _carrying_out(situation, [Move(each, 0, LOOKS[0]) for each in firsts[:width]])
    moves = next_round(situation.contenders, limit, isinstance(sweep.prune, Auto), sweep.concurrent)
    unfinished = _ways_to_the_end(situation.contenders)
    if situation.has_result or not unfinished:
        return _carrying_out(situation, moves if seconds_left > 0 else [])
    if moves and seconds_left > 0:
        return _carrying_out(situation, moves)
    # No run fits with a margin, so all the time that is left goes to the run that is nearest to its end.
    nearest = min(unfinished, key=lambda move: (not move.contender.stage, limit.seconds([move])))
    needed = limit.seconds([nearest])
    if limit.is_timed and _may_complete([nearest], limit, grace):
        return _carrying_out(situation, [nearest])
    if seconds_left <= limit.ending_seconds:
        return _ending_early(situation, reasons.OUT_OF_TIME)
    return _carrying_out(situation, [nearest], sweep.budget_warning or reasons.too_little_time(seconds_left, needed))


def _may_go_on(situation: Situation, limit: TimeLimit, grace: float) -> bool:
    """Whether the current round, and then the completion of one of its runs, still fits."""
    moves, seconds_left = situation.under_way, limit.clock.seconds_left
    if not limit.is_timed:
        return seconds_left > 0
    if all(move.end == 1 for move in moves):
        return _may_complete(moves, limit, grace)
    afterwards = min(limit.seconds([Move(move.contender, move.end, 1)]) for move in moves)
    return limit.seconds(moves) + _MARGIN_FOR_THE_LAST * afterwards <= seconds_left


def _may_complete(moves: Round, limit: TimeLimit, grace: float) -> bool:
    """A run that is stopped needs its evaluation too, so stopping it saves only the time of its steps."""
    return limit.seconds(moves) <= limit.clock.seconds_left + grace or limit.step_seconds(moves) <= grace


def _ways_to_the_end(contenders: list[Contender]) -> list[Move]:
    return [Move(each, each.stage, 1) for each in contenders if each.config and each.may_win and each.stage < 1]


def _ending_early(situation: Situation, warning: str) -> RoundPlanned:
    """With no completed run, the run that has come furthest gets its model, so that there is something to export."""
    ending = _round(situation, [], warning)
    seeds = [(seed, each) for each in situation.contenders if each.may_win for seed in each.seeds if seed.step]
    furthest = min(
        seeds,
        key=lambda pair: (-pair[0].step / (pair[0].total_steps or 1), pair[1].costs.get(pair[1].stage, 0)),
        default=None,
    )
    return replace(ending, models_wanted=[furthest[0].number] if furthest else [])


def _carrying_out(situation: Situation, moves: Round, warning: str | None = None) -> RoundPlanned | Draw | None:
    if undrawn := sum(move.contender.config is None for move in moves):
        return Draw(undrawn)
    is_unchanged = moves and {(move.contender, move.end) for move in moves} == {
        (move.contender, move.end) for move in situation.under_way
    }
    if is_unchanged and warning in (None, situation.sweep.budget_warning):
        return None
    return _round(situation, moves, warning)


def _round(situation: Situation, moves: Round, warning: str | None) -> RoundPlanned:
    sweep, share = situation.sweep, moves[0].end if moves else 0
    chosen = {move.contender for move in moves}
    waiting = [each for each in situation.contenders if each not in chosen and any(s.is_active for s in each.seeds)]
    held = _kept_waiting(situation, waiting, share, room=sweep.concurrent - len(moves)) if moves else set()
    set_aside = [each for each in waiting if each not in held]
    why = reasons.for_setting_aside(sweep, situation.contenders, set_aside, is_last=not moves)
    return RoundPlanned(
        sweep.id,
        share,
        going_on=[seed.number for move in moves for seed in move.contender.seeds if seed.stage < share],
        set_aside={seed.number: why[each] for each in set_aside for seed in each.seeds if seed.is_active},
        warnings=reasons.about_unlike_rows(situation.contenders),
        budget_warning=warning,
    )


def _kept_waiting(situation: Situation, waiting: list[Contender], share: float, room: int) -> set[Contender]:
    """The configurations that wait for this round without being set aside, which spares them a rebuild."""
    interrupted = {move.contender for move in situation.under_way}
    able = [each for each in waiting if each.may_win and each not in interrupted]
    before_first_look = {each for each in able if each.stage == 0 and share == LOOKS[0]}
    ahead = sorted((each for each in able if each.stage >= share), key=lambda each: each.costs[share])
    return before_first_look | set(ahead[: max(0, room)])
