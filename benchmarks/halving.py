"""The time to a finished best model of 16 configurations: with default halving, and in turn under plain TRL."""

import csv
import itertools
import json
import random
import time
from pathlib import Path

from benchmarks import setting
from support.fleets import write_spec

RATES, RANKS, LAYERS = (1e-4, 5e-4, 2e-3, 8e-3), (4, 32), ("all-linear", None)
"""With no layers named, PEFT takes the attention's."""


def split(path: Path, train: int, held_out: int) -> dict[str, list[dict]]:
    """Each eval row has a prompt of its own, which no train row has."""
    with path.open(encoding="utf-8") as file:
        rows = [{"prompt": f"{row['mr']}\n", "completion": row["ref"]} for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    unseen = dict(itertools.islice({row["prompt"]: row for row in rows}.items(), held_out))
    return {"train": [row for row in rows if row["prompt"] not in unseen][:train], "eval": list(unseen.values())}


def draw(path: Path, ours: list[list[tuple]], plain: list[list[tuple]], ends: list[float]) -> None:
    import pandas
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(2, sharex=True, sharey=True, figsize=(9, 4.6), layout="constrained")
    titles = ["tunefleet: interleaved, with halving", "Plain TRL: one after another"]
    for axis, curves, title, end in zip(axes, (ours, plain), titles, ends, strict=True):
        for number, curve in enumerate(curves):
            losses = pandas.Series([loss for _, loss in curve]).ewm(span=8).mean()
            axis.plot([at / 60 for at, _ in curve], losses, color=pyplot.cm.tab20(number), lw=1.3)
        axis.axvline(end / 60, color="black", ls=":")
        axis.set_title(f"{title}. The best model is known and written after {end / 60:.1f} min.", loc="left", size=10)
        axis.set(ylabel="training loss, smoothed")
        axis.spines[["top", "right"]].set_visible(False)
    axes[1].set(xlabel="minutes", xlim=(0, None))
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = setting.parser(__doc__, setting.DISTILGPT2, repeats=1)
    parser.add_argument("data", type=Path, help="devset.csv of the E2E NLG challenge")
    parser.add_argument("--steps", type=int, default=56)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--eval-rows", type=int, default=8)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    spec = setting.spec(options, "e2e", None, max_steps=options.steps, per_device_train_batch_size=options.batch)
    spec["data"] = split(options.data, options.steps * options.batch, options.eval_rows)
    configs = [
        {"args": spec["args"] | {"learning_rate": rate}, "lora": {"r": rank, "target_modules": layers}}
        for rate, rank, layers in itertools.product(RATES, RANKS, LAYERS)
    ]
    with setting.home(options) as fleet:
        path, began = write_spec(fleet.home, spec | {"configs": configs, "prune": "halving"}), time.time()
        sweep = json.loads(fleet.cli("run", path, "--workers", 1, "--json", seconds=None).stdout)
        ours, reader = time.time() - began, fleet.reader()
        recorded = [reader.history(reader.sweep("e2e"), run["id"]) for run in sweep["runs"]]
        histories, chunks = [each.rows for each in recorded], [chunk for each in recorded for chunk in each.chunks]
        curves = [
            [(row.at - began, row.values["loss"]) for row in rows if row.values.get("loss")] for rows in histories
        ]
    best = sweep["runs"][sweep["best"] - 1]
    print(f"With halving: {ours:.0f} s. Run {best['id']} wins, with an eval loss of {best['score']:.4f}.", flush=True)
    parts = {
        "until the first step": min(chunk.first_step_at for chunk in chunks) - began,
        f"for {sum(run['step'] for run in sweep['runs'])} steps": sum(chunk.step_seconds for chunk in chunks),
        "for evaluations": sum(chunk.eval_seconds for chunk in chunks),
    }
    parts["for all else"] = ours - sum(parts.values())
    print(f"  {', '.join(f'{seconds:.0f} s {what}' for what, seconds in parts.items())}", flush=True)
    began = time.time()
    results = setting.plain_script(options, *(spec | config for config in configs))
    plain, losses = time.time() - began, [result["evaluations"][-1][1] for result in results]
    print(f"In turn: {plain:.0f} s. Run {losses.index(min(losses)) + 1} wins, with an eval loss of {min(losses):.4f}.")
    print(f"  {plain / ours:.2f} times less, with a loss that is {best['score'] / min(losses) - 1:.2%} higher")
    if options.plot:
        plain_curves = [[(at - began, loss) for at, loss in result["losses"]] for result in results]
        draw(options.plot, curves, plain_curves, [ours, plain])


if __name__ == "__main__":
    main()
