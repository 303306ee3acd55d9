"""The time to a finished best model of 64 configurations: with `prune: auto`, and in turn under plain TRL."""

import json
import statistics
import time
from pathlib import Path

from benchmarks import setting, tasks
from support.fleets import write_spec

_TASK = "e2e-lora"


def draw(path: Path, curves: dict[int, list[tuple]], winner: int) -> None:
    import pandas
    from matplotlib import pyplot

    figure, axis = pyplot.subplots(figsize=(9, 3.4), layout="constrained")
    for run, curve in curves.items():
        losses = pandas.Series([loss for _, loss in curve]).ewm(span=16).mean()
        style = {"color": "black", "zorder": 3} if run == winner else {"color": pyplot.cm.tab20(run % 20)}
        axis.plot([at / 60 for at, _ in curve], losses, lw=1.2, **style)
    axis.set_title(f"{len(curves)} configurations on one worker, with prune: auto. The winner is black.", loc="left")
    axis.set(xlabel="minutes", ylabel="training loss, smoothed", xlim=(0, None), ylim=(None, 5))
    axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def by_cost(configs: list[dict], first: int) -> list[list[int]]:
    """The configurations' indexes, grouped by the layers that they adapt. `first` leads its group, and the groups."""
    groups: dict[str, list[int]] = {}
    for index in dict.fromkeys([first, *range(len(configs))]):
        groups.setdefault(str(configs[index]["lora"]["target_modules"]), []).append(index)
    return list(groups.values())


def main() -> None:
    parser = setting.parser(__doc__, tasks.PYTHIA, repeats=2)
    parser.add_argument("data", type=Path, help="devset.csv of the E2E NLG challenge")
    parser.add_argument("--steps", type=int, default=512)
    parser.add_argument("--eval-rows", type=int, default=200)
    parser.add_argument("--plot", type=Path)
    options, task = parser.parse_args(), tasks.TASKS[_TASK]
    spec = setting.spec(options, "e2e", None, max_steps=options.steps, per_device_train_batch_size=task.batch)
    spec["data"] = tasks.split(task.read(options.data), options.eval_rows)
    configs = [config | {"args": spec["args"] | config["args"]} for config in task.configs(_TASK)]
    with setting.home(options) as fleet:
        path, began = write_spec(fleet.home, spec | {"configs": configs, "prune": "auto"}), time.time()
        sweep = json.loads(fleet.cli("run", path, "--workers", 1, "--json", seconds=None).stdout)
        ours, reader = time.time() - began, fleet.reader()
        recorded = {run["id"]: reader.history(reader.sweep("e2e"), run["id"]) for run in sweep["runs"]}
    best, chunks = sweep["runs"][sweep["best"] - 1], [chunk for each in recorded.values() for chunk in each.chunks]
    print(f"With prune: auto: {ours:.0f} s. Run {best['id']} wins, with an eval loss of {best['score']}.")
    parts = {
        "until the first step": min(chunk.first_step_at for chunk in chunks) - began,
        f"for {sum(run['step'] for run in sweep['runs'])} steps": sum(chunk.step_seconds for chunk in chunks),
        "for evaluations": sum(chunk.eval_seconds for chunk in chunks),
    }
    parts["for all else"] = ours - sum(parts.values())
    print(f"  {', '.join(f'{seconds:.0f} s {what}' for what, seconds in parts.items())}")
    step_seconds = sum(chunk.step_seconds for chunk in chunks) / sum(run["step"] for run in sweep["runs"])
    all_steps = len(configs) * options.steps * step_seconds
    print(f"  All runs' steps at that speed: {all_steps:.0f} s, or {all_steps / ours:.2f} times as long.", flush=True)

    groups = by_cost(configs, best["id"] - 1)
    sample = [index for group in groups for index in group[: options.repeats]]
    started = time.time()
    results = dict(zip(sample, setting.plain_script(options, *(spec | configs[each] for each in sample)), strict=True))
    plain = time.time() - started - sum(result["seconds"] for result in results.values())
    for group in groups:
        plain += len(group) * statistics.fmean(results[index]["seconds"] for index in group[: options.repeats])
    times = ", ".join(f"{result['seconds']:.0f} s" for result in results.values())
    print(f"In turn: {plain:.0f} s, scaled up from runs of {times}. That is {plain / ours:.2f} times as long.")
    print(f"  There, run {best['id']} has an eval loss of {results[sample[0]]['evaluations'][-1][1]}.")
    if options.plot:
        curves = {
            run: [(row.at - began, row.values["loss"]) for row in each.rows if row.values.get("loss")]
            for run, each in recorded.items()
        }
        draw(options.plot, curves, best["id"])


if __name__ == "__main__":
    main()
