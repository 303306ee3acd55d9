"""Injects random faults into SFT, DPO and GRPO sweeps, and fails unless every run ends as under plain TRL."""

import argparse
import contextlib
import functools
import json
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from support import chaos, tiny
from support.faults import FAULTS, LEASE_SECONDS, FaultyFleet
from support.plain import plain_trl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    drawn = random.Random(options.seed).choices(list(FAULTS), list(FAULTS.values()), k=options.faults)
    outcomes = {}

    def expected(spec: dict) -> object:
        if (key := json.dumps(spec, default=repr)) not in outcomes:
            outcomes[key] = plain_trl(spec)
        return outcomes[key]

    folder = Path(tempfile.mkdtemp(prefix="tunefleet-faults-"))
    print(f"If this fails, the fleet's logs stay in {folder}.", file=sys.stderr)
    with contextlib.closing(FaultyFleet(folder / "home", None)) as fleet, contextlib.redirect_stdout(sys.stderr):
        fleet.start().start_tracker()
        say = functools.partial(print, flush=True)
        outcome = chaos.run(fleet, tiny.make_model(folder / "model"), expected, drawn, options.seed, say)
    shutil.rmtree(folder)

    print(f"{len(drawn)} faults, with leases of {LEASE_SECONDS} s. All {outcome.runs} runs equal plain TRL.")
    print(f"They needed {outcome.steps:,} steps, and {outcome.steps_repeated:,} more were repeated.\n")
    print("| Fault | Times | Median s | Longest s |\n|---|--:|--:|--:|")
    for fault in filter(outcome.recoveries.get, FAULTS):
        times = outcome.recoveries[fault]
        name = fault.__name__.replace("_", " ").capitalize()
        print(f"| {name} | {len(times)} | {statistics.median(times):.1f} | {max(times):.1f} |")


if __name__ == "__main__":
    main()
