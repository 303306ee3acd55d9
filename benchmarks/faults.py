"""Injects random faults among sweeps of every kind, and fails unless every run ends as under plain TRL."""

import argparse
import contextlib
import functools
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from support import chaos, tiny
from support.faults import FAULTS, LEASE_SECONDS, FaultyFleet
from support.plain import Outcome, plain_trl
from support.torchrun import plain_trl_on


def _under_plain_trl(specs: list[dict]) -> dict[str, Outcome]:
    """By the specs' `repr`."""
    groups = {repr(spec): spec for spec in specs if "devices_per_run" in spec}
    singles = {repr(spec): spec for spec in specs if "devices_per_run" not in spec}
    return plain_trl_on(2, groups) | {key: plain_trl(spec) for key, spec in singles.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    drawn = random.Random(options.seed).choices(list(FAULTS), list(FAULTS.values()), k=options.faults)

    folder = Path(tempfile.mkdtemp(prefix="tunefleet-faults-"))
    print(f"If this fails, the fleet's logs stay in {folder}.", file=sys.stderr)
    with contextlib.closing(FaultyFleet(folder / "home", None)) as fleet, contextlib.redirect_stdout(sys.stderr):
        model = tiny.make_model(folder / "model")
        kinds = chaos.all_kinds({"model": model} | tiny.make_companions(folder / "companions", model))
        plain = _under_plain_trl([run for spec in kinds.values() for run in chaos.runs_of(spec)])
        fleet.start().start_tracker()
        say = functools.partial(print, flush=True)
        outcome = chaos.run(fleet, kinds, lambda spec: plain[repr(spec)], drawn, options.seed, say)
    shutil.rmtree(folder)

    print(f"{len(drawn)} faults, with leases of {LEASE_SECONDS} s. All {outcome.runs} runs equal plain TRL.")
    print(f"They needed {outcome.steps:,} steps, and {outcome.steps_repeated:,} more were repeated.")
    print(f"{outcome.runs_given_up} runs reached their limit of failures in a row, and were resumed.")
    print(f"gc freed {outcome.runs_freed} runs. The runs of each kind: {dict(outcome.runs_by_kind)}\n")
    print("| Fault | Times | Median s | Longest s |\n|---|--:|--:|--:|")
    for fault in filter(outcome.recoveries.get, FAULTS):
        times = outcome.recoveries[fault]
        name = fault.__name__.replace("_", " ").capitalize()
        print(f"| {name} | {len(times)} | {statistics.median(times):.1f} | {max(times):.1f} |")


if __name__ == "__main__":
    main()
