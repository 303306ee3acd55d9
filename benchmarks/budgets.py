"""When sweeps with a budget of time end, and how far they get. Each has 64 configurations."""

import time
from pathlib import Path

from benchmarks import setting, tasks

_TASK = "e2e-lora"


def main() -> None:
    parser = setting.parser(__doc__, tasks.PYTHIA)
    parser.add_argument("data", type=Path, help="devset.csv of the E2E NLG challenge")
    parser.add_argument("--seconds", type=float, nargs="+", default=[75, 120, 200])
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--workers", type=int, default=1)
    options, task = parser.parse_args(), tasks.TASKS[_TASK]
    spec = setting.spec(options, "e2e", None, max_steps=options.steps, per_device_train_batch_size=task.batch)
    spec["data"] = tasks.split(task.read(options.data), 200)
    spec["configs"] = [config | {"args": spec["args"] | config["args"]} for config in task.configs(_TASK)]
    with setting.home(options, options.workers) as fleet:
        fleet.start().wait_for_workers()
        for seconds in options.seconds:
            sweep = fleet.submit(spec | {"name": f"{seconds} s", "budget": {"hours": seconds / 3600}}).wait()
            ended_at, view = time.time(), fleet.sweep(sweep.name, history=False)
            runs, took = view["runs"], seconds + ended_at - view["deadline"]
            completed = [run for run in runs if run["state"] == "completed"]
            print(
                f"A budget of {seconds:g} s: ended after {took:.0f} s ({took / seconds:.0%}), with "
                f"{sum(run['step'] > 0 for run in runs)} runs looked at and {len(completed)} completed. "
                f"The best has an eval loss of {runs[view['best'] - 1]['score']:.4f}.",
                *view["warnings"],
                flush=True,
            )


if __name__ == "__main__":
    main()
