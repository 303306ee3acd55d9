"""A worker's peak memory with 16 live LoRA runs, beside a plain script's with 15 more trainable states."""

import psutil

from benchmarks import setting
from tunefleet import choice

RUNS = 16


def main() -> None:
    options = setting.parser(__doc__, setting.SMOLLM).parse_args()
    baselines, peaks = [], []
    for _ in range(options.repeats):
        (plain,) = setting.plain_script(options, setting.spec(options, "plain", max_steps=3))
        baselines.append(plain["peak_bytes"] + (RUNS - 1) * 3 * plain["trained_bytes"])
        with setting.home(options, TUNEFLEET_LIVE_BUDGET="1TB") as fleet:
            parent = psutil.Process(fleet.start().wait_for_workers()[0]["pid"]).parent()
            spec = setting.spec(options, "many", max_steps=3, seed=choice(*range(RUNS)))
            peak = max(run["throughput"]["peak_memory"] for run in setting.train(fleet, spec | {"chunks": 3}))
            peaks.append(peak + (parent.memory_full_info().uss if options.device == "cpu" else 0))
    baseline = setting.show("A plain script, and 15 more states", [size / 2**20 for size in baselines], "MiB")
    print(f"  {setting.show('The worker', [size / 2**20 for size in peaks], 'MiB') / baseline:.2f} times as much")


if __name__ == "__main__":
    main()
