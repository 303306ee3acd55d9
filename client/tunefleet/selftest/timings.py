"""Times a step and a switch on a fleet and under plain TRL. The figures are reported, but cannot fail the selftest."""

from contextlib import closing
from itertools import pairwise
from statistics import median

from tunefleet.selftest import verdicts
from tunefleet.selftest.cases import Spec, function, sweep_of, timing_spec
from tunefleet.selftest.failures import reason_of
from tunefleet.selftest.fleet import TemporaryFleet
from tunefleet.selftest.plain_trl import PlainProcess, recorded_times
from tunefleet.selftest.report import Timing
from tunefleet_common.protocol.selftest import TIMING_TURNS, PlainFolder, read_notes
from tunefleet_common.protocol.views import RunView

_TIMED_STEPS = 50
_WARM_UP_STEPS = 10
_SWITCH_CHUNKS = 4


def time_step(label: str, fleet: TemporaryFleet, folder: PlainFolder) -> Timing:
    """Times the start of one step to the start of the next, within a chunk. The turn with the median ratio counts."""
    try:
        pairs = _time_steps_in_turns(fleet, folder)
    except Exception as error:  # noqa: BLE001 - The checks go on, and show what is wrong.
        return Timing(device=label, name="step", detail=f"not measured: {reason_of(error)}")
    ours, plain = sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]
    detail = f"{_shown(ours)}, and under plain TRL {_shown(plain)}: an overhead of {ours / plain - 1:+.1%}"
    return Timing(device=label, name="step", seconds=ours, plain_seconds=plain, detail=detail)


def time_switch(label: str, name: str, fleet: TemporaryFleet, folder: PlainFolder) -> Timing:
    """Times the gap from one run's last step to the next run's first step, on the same worker."""
    try:
        ours = median(_time_switches(name, fleet, folder))
    except Exception as error:  # noqa: BLE001 - The checks go on, and show what is wrong.
        return Timing(device=label, name=name, detail=f"not measured: {reason_of(error)}")
    timing = Timing(device=label, name=name, seconds=ours, detail=_shown(ours))
    if plain_switches := [seconds for times in recorded_times(folder) for seconds in times.switches]:
        timing.plain_seconds = median(plain_switches)
        timing.detail += f", and under plain TRL {_shown(timing.plain_seconds)} to save, build and resume"
    return timing


def _time_steps_in_turns(fleet: TemporaryFleet, folder: PlainFolder) -> list[tuple[float, float]]:
    """Times the fleet and plain TRL in turns, so that a change in load hits both. Returns (fleet, plain) pairs."""
    spec, pairs = timing_spec(folder, _TIMED_STEPS), []
    # The worker goes first, so that on a GPU that admits only one process, plain TRL fails and not the worker.
    _time_fleet_steps("warm-up", timing_spec(folder, _WARM_UP_STEPS + 2), fleet)
    with closing(PlainProcess("time", folder, fleet.devices[0])) as process:
        for turn in range(TIMING_TURNS):
            plain = _step_seconds(process.time(spec, turn).step_starts)
            pairs.append((_time_fleet_steps(f"steps {turn}", spec, fleet), plain))
    return pairs


def _time_fleet_steps(name: str, spec: Spec, fleet: TemporaryFleet) -> float:
    sweep = fleet.train(sweep_of(name, [spec | {"trainer_kwargs": function("stopwatch")}], chunks=1))
    (run,) = sweep.runs
    verdicts.require_completed(run)
    return _step_seconds(read_notes(sweep.logs[run.id])[-1]["step_starts"])


def _time_switches(name: str, fleet: TemporaryFleet, folder: PlainFolder) -> list[float]:
    spec = timing_spec(folder, _SWITCH_CHUNKS)
    seeds = range(len(fleet.devices) + 2)  # With more runs than workers, a run is always waiting.
    specs = [spec | {"args": spec["args"] | {"seed": seed}} for seed in seeds]
    runs = fleet.train(sweep_of(name, specs, _SWITCH_CHUNKS)).runs
    for run in runs:
        verdicts.require_completed(run)
    return _switch_seconds(runs)


def _step_seconds(step_starts: list[float]) -> float:
    return median(later - earlier for earlier, later in pairwise(step_starts[_WARM_UP_STEPS:]))


def _switch_seconds(runs: list[RunView]) -> list[float]:
    """Returns each switch's time, except to a run's first chunk, or from a last chunk, which writes a model."""
    turns = [(chunk, run) for run in runs for chunk in run.chunks or []]
    turns.sort(key=lambda turn: (turn[0].worker, turn[0].first_step_at))
    gaps = []
    for (before, leaving), (after, coming) in pairwise(turns):
        is_switch = before.worker == after.worker and leaving.id != coming.id
        if is_switch and after.from_step > 0 and before.to_step != leaving.total_steps:
            gaps.append(after.first_step_at - before.last_step_at)
    return gaps


def _shown(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"
