"""Works out whether a plan keeps to a budget of steps, or of time."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tunefleet_common.spec import chunking
from tunefleet_common.spec.policies import rung_step
from tunefleet_common.spec.shapes import shape_of
from tunefleet_common.spec.strict import digest
from tunefleet_controller.rounds.contenders import Contender, Seed
from tunefleet_controller.scheduler.run_record import Pace

_MARGIN = 1.15
"""A plan must fit even if everything takes this many times as long as it has so far."""


class Move(NamedTuple):
    """A configuration's training from one share of its steps to another."""

    contender: Contender
    start: float
    end: float


Round = Sequence[Move]


class Limit(Protocol):
    def fits(self, rounds: Sequence[Round]) -> bool: ...


class StepLimit:
    """Counts what the runs were granted. Steps that a fault repeats do not count, so no fault changes a choice."""

    def __init__(self, steps: int, contenders: Sequence[Contender]) -> None:
        known = {each: total for each in contenders if (total := max(seed.total_steps or 0 for seed in each.all_seeds))}
        lacking = [each for each in contenders if each not in known and each.config and each.may_win]
        by_shape = {_shape(each): total for each, total in known.items()} if lacking else {}
        self._totals = known | {each: by_shape.get(_shape(each), 0) for each in lacking}
        self._shortest = min(known.values(), default=0)
        self.unmeasured = list({_shape(each): each for each in lacking if not self._totals[each]}.values())
        """One configuration of each shape whose number of steps is not known yet."""
        self.steps_left = steps - sum(self._spent(each, seed) for each in known for seed in each.all_seeds)

    def fits(self, rounds: Sequence[Round]) -> bool:
        return sum(self.steps(move) for moves in rounds for move in moves) <= self.steps_left

    def steps(self, move: Move) -> int:
        contender, steps = move.contender, 0
        for seed in contender.seeds:
            first = max(self._step(contender, seed, move.start), self._spent(contender, seed))
            steps += max(0, self._step(contender, seed, move.end) - first)
        return steps

    def _spent(self, contender: Contender, seed: Seed) -> int:
        """A run that has ended within a round has spent only the steps that it took."""
        granted, reached = self._step(contender, seed, seed.granted), self._step(contender, seed, seed.stage)
        taken = seed.step if seed.counts else min(granted, seed.step)
        return max(reached, taken, granted if seed.is_active else 0)

    def _step(self, contender: Contender, seed: Seed, share: float) -> int:
        """A configuration that has yet to be drawn is worth drawing if the shortest would fit."""
        return rung_step(share, seed.total_steps or self._totals.get(contender) or self._shortest)


def _shape(contender: Contender) -> str:
    """Equal for configurations that have as many steps."""
    assert contender.config is not None
    return digest(shape_of(contender.config.model_copy(update={"lora": None})))


@dataclass(frozen=True)
class Clock:
    """What a plan's time depends on, beside its runs."""

    seconds_left: float
    workers: float
    """The sweep's fair share of the fleet's devices."""
    chunks: int
    evaluation_seconds: float


class TimeLimit:
    """A run that has not been timed is taken to be like the median of those that have."""

    def __init__(self, clock: Clock, contenders: Sequence[Contender]) -> None:
        self.clock = clock
        seeds = [seed for each in contenders for seed in each.all_seeds]
        timed = [(seed.total_steps, seed.pace) for seed in seeds if seed.total_steps and seed.pace]
        self.is_timed = bool(timed)
        timed = timed or [(1, Pace(0, 0))]
        self._total = statistics.median_high(total for total, _ in timed)
        self._run_seconds = statistics.median(total * pace.step for total, pace in timed)
        self._start_seconds = statistics.median_low([pace.start for _, pace in timed if pace.start is not None] or [0])
        self._end_seconds = statistics.median_low(pace.end for _, pace in timed)

    @property
    def ending_seconds(self) -> float:
        """For writing a run's model, and evaluating it on all rows."""
        return self.clock.evaluation_seconds + self._start_seconds

    def fits(self, rounds: Sequence[Round]) -> bool:
        return _MARGIN * sum(map(self.seconds, rounds)) <= self.clock.seconds_left

    def seconds(self, moves: Round) -> float:
        """The runs of a round share the devices, and the round lasts at least as long as its longest run."""
        times = [(self._seconds(seed, move), seed.devices) for move in moves for seed in move.contender.seeds]
        if not (times := [(seconds, devices) for seconds, devices in times if seconds]):
            return 0
        longest = max(seconds for seconds, _ in times)
        work = sum(seconds * devices for seconds, devices in times)
        return max(longest, work / self.clock.workers)

    def step_seconds(self, moves: Round) -> float:
        """The time for only the steps, if the runs took turns."""
        return sum(self._seconds(seed, move, only_steps=True) for move in moves for seed in move.contender.seeds)

    def _seconds(self, seed: Seed, move: Move, only_steps: bool = False) -> float:
        total = seed.total_steps or self._total
        # A run that has lost its state trains its earlier steps again, in the first round that it is in.
        first = seed.step if move.start <= seed.stage else max(seed.step, rung_step(move.start, total))
        if first >= (last := rung_step(move.end, total)) or seed.stage >= move.end:
            return 0
        step = seed.pace.step if seed.pace else self._run_seconds / total
        if only_steps:
            return (last - first) * step
        done_before, done_after = (chunking.chunks_done(each, total, self.clock.chunks) for each in (first, last))
        overheads = self._start_seconds + max(1, done_after - done_before) * self._end_seconds
        return (last - first) * step + overheads + (self.clock.evaluation_seconds if move.end == 1 else 0)
