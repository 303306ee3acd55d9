"""The share of a worker's time that goes to neither steps nor evaluation, once all 8 runs of 8 chunks have started."""

import sys

from benchmarks import setting
from tunefleet import choice

RUNS = CHUNKS = 8


def share_lost(runs: list[dict]) -> float:
    """A worker's time counts from the first chunk that it begins in that stretch to the end of its last."""
    chunks = setting.turns(runs)
    all_started = max(chunk["first_step_at"] for chunk in chunks if chunk["from_step"] == 0)
    whole = used = 0
    for worker in {chunk["worker"] for chunk in chunks}:
        own = [chunk for chunk in chunks if chunk["worker"] == worker and chunk["first_step_at"] >= all_started]
        whole += own[-1]["ended_at"] - own[0]["first_step_at"]
        used += sum(chunk["step_seconds"] + chunk["eval_seconds"] for chunk in own)
    return 1 - used / whole


def main() -> None:
    parser = setting.parser(__doc__, setting.DISTILGPT2)
    parser.add_argument("--steps", type=int, default=10, help="in a chunk")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    for workers in options.workers:
        shares, seconds = [], []
        with setting.home(options, workers) as fleet:
            for repeat in range(options.repeats):
                spec = setting.spec(options, str(repeat), max_steps=options.steps * CHUNKS, seed=choice(*range(RUNS)))
                spec["data"]["eval"] = setting.orders()[:4]
                runs = setting.train(fleet, spec | {"chunks": CHUNKS})
                shares.append(100 * share_lost(runs))
                seconds.append(sum(each["step_seconds"] + each["eval_seconds"] for each in setting.turns(runs)) / 64)
                print(f"{shares[-1]:.2f}% with chunks of {seconds[-1]:.2f} s", file=sys.stderr, flush=True)
        setting.show(f"On {workers} worker{'s' * (workers > 1)}, a chunk takes", seconds, "s")
        setting.show("  and the time outside steps and evaluation is", shares, "%")


if __name__ == "__main__":
    main()
