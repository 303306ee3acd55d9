"""Replays `prune: auto` over recorded curves, beside halving, Hyperband and random search. It trains nothing."""

import argparse
import ast
import contextlib
import csv
import math
import random
import statistics
from collections.abc import Callable
from pathlib import Path

import optuna

from support import replays
from tunefleet_common.spec.budgets import Budget
from tunefleet_common.spec.policies import Auto, Halving

_LORA_KEYS = ("r", "lora_alpha", "target_modules")
_ORDERS, _SAMPLES, _SAMPLE_SIZE = 200, 20, 48


class Curves:
    """A file's columns are the values of each run, its loss by `STEP`, and its loss on fewer rows by `STEP/ROWS`."""

    def __init__(self, rows: list[dict[str, str]]) -> None:
        self.rows = rows
        self.steps = max(int(name) for name in rows[0] if name.isdecimal())
        self.best = min(self.loss(index, self.steps) for index in range(len(rows)))

    def loss(self, index: int, step: int, rows: int | None = None) -> float:
        row = self.rows[index]
        return float(row.get(f"{step}/{rows}") or row[str(step)])

    def excess(self, completed: list[int]) -> float:
        """How far the best of these runs ends above the best of all."""
        return min((self.loss(index, self.steps) for index in completed), default=math.inf) / self.best - 1

    def replay(self, workers: int = 1, **settings: object) -> replays.Replay:
        configs = []
        for row in self.rows:
            values = {name: _value(text) for name, text in row.items() if name != "run" and not name[0].isdecimal()}
            lora = {name: values.pop(name) for name in _LORA_KEYS if name in values}
            configs.append(replays.config(values | {"max_steps": self.steps}, lora or None))
        return replays.Replay(configs, self.steps, self.loss, workers, **settings).go()


def _value(text: str) -> object:
    with contextlib.suppress(ValueError):
        return ast.literal_eval(text)
    return text


def random_search(curves: Curves, order: list[int], steps: int) -> float:
    return curves.excess(order[: steps // curves.steps])


def hyperband(curves: Curves, order: list[int], steps: int) -> float:
    """Runs are tried in turn until the steps are used up. A run that is under way then may still complete."""
    looks = [curves.steps >> halvings for halvings in range(5, -1, -1)]
    pruner = optuna.pruners.HyperbandPruner(min_resource=looks[0], max_resource=curves.steps, reduction_factor=2)
    study, completed = optuna.create_study(pruner=pruner, study_name=str(order)), []
    for index in order:
        trial = study.ask()
        for step in looks:
            trial.report(curves.loss(index, step), step)
            if step < curves.steps and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, curves.loss(index, step))
            completed.append(index)
        if (steps := steps - step) <= 0:
            break
    return curves.excess(completed)


def over_orders(search: Callable[[Curves, list[int], int], float], curves: Curves, steps: int) -> float:
    count = len(curves.rows)
    return statistics.median(
        search(curves, random.Random(seed).sample(range(count), count), steps) for seed in range(_ORDERS)
    )


def figures(curves: Curves) -> dict[str, str]:
    auto, halving = curves.replay(prune=Auto()), curves.replay(prune=Halving())
    steps, all_steps = auto.steps_trained, len(curves.rows) * curves.steps
    early_halving = curves.replay(prune=Halving(at=[1 / 16, 1 / 8, 1 / 4]))
    samples = [Curves(random.Random(seed).sample(curves.rows, _SAMPLE_SIZE)) for seed in range(_SAMPLES)]
    in_samples = [each.excess(each.replay(prune=Auto()).completed()) for each in samples]
    on_8 = [curves.replay(8, prune=prune).now / curves.steps for prune in (Auto(), Halving())]

    def outcome(replay: replays.Replay) -> str:
        return f"{curves.excess(replay.completed()):.1%} with {all_steps / replay.steps_trained:.1f} times fewer steps"

    return {
        "auto": outcome(auto),
        f"auto on {_SAMPLES} samples of {_SAMPLE_SIZE} runs": f"{statistics.fmean(in_samples):.1%} on average",
        "halving": outcome(halving),
        "halving from 1/16": outcome(early_halving),
        "Hyperband at auto's steps": f"{over_orders(hyperband, curves, steps):.1%}",
        "random search at auto's steps": f"{over_orders(random_search, curves, steps):.1%}",
        "a budget of 3 runs": outcome(curves.replay(budget=Budget(steps=3 * curves.steps))),
        "on 8 workers, in lengths of a run": f"auto takes {on_8[0]:.2f}, and halving {on_8[1]:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=sorted(Path(__file__).with_name("curves").glob("*.csv")))
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for path in parser.parse_args().files:
        with path.open(encoding="utf-8") as file:
            curves = Curves(list(csv.DictReader(file)))
        print(f"{path.stem}: the best of {len(curves.rows)} runs ends at {curves.best:.4f}. Above that:")
        for title, figure in figures(curves).items():
            print(f"  {title}: {figure}", flush=True)


if __name__ == "__main__":
    main()
