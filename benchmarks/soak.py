"""Shows that a worker's memory and open files stay flat over many chunks and many finished runs."""

import argparse
import contextlib
import tempfile
from pathlib import Path

import psutil

from support import cases, tiny
from support.fleets import Fleet
from tunefleet import choice

RUNS_AT_ONCE, CHUNKS = 10, 10
CONFIGS = {"sft": cases.case, "dpo": cases.dpo_case, "grpo": cases.grpo_case}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=13, help=f"of {RUNS_AT_ONCE} runs of {CHUNKS} chunks each")
    parser.add_argument("--live-budget", default="1GB", help="0 builds a trainer for every chunk")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.make_model(Path(folder, "model"), width=256)
        fleet = Fleet(Path(folder, "home"), None, TUNEFLEET_LIVE_BUDGET=options.live_budget)
        with contextlib.closing(fleet.start()):
            child = psutil.Process(fleet.wait_for_workers()[0]["pid"])
            processes = [child, child.parent(), child.parent().parent()]
            print("| Runs | Chunks | Trainer | MiB: training process, parent, supervisor | Open files | Threads |")
            print("|--:|--:|---|--:|--:|--:|")
            for number in range(1, options.sweeps + 1):
                trainer = list(CONFIGS)[(number - 1) % len(CONFIGS)]
                seeds = choice(*range(number * RUNS_AT_ONCE, (number + 1) * RUNS_AT_ONCE))
                spec = {"trainer": trainer, "model": model, **CONFIGS[trainer](max_steps=CHUNKS, seed=seeds)}
                runs = fleet.train(spec | {"name": f"soak {number}", "chunks": CHUNKS})["runs"]
                assert [len(run["chunks"]) for run in runs] == [CHUNKS] * RUNS_AT_ONCE
                assert fleet.wait_for_workers()[0]["pid"] == child.pid, "the training process was replaced"
                figures = [
                    ", ".join(str(measure(process)) for process in processes)
                    for measure in (
                        lambda p: p.memory_info().rss >> 20,
                        psutil.Process.num_fds,
                        psutil.Process.num_threads,
                    )
                ]
                done = number * RUNS_AT_ONCE
                print(f"| {done} | {done * CHUNKS:,} | {trainer} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
