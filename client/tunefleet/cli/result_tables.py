"""Prints the results of `tunefleet evaluate` and `tunefleet estimate`, as tables or as JSON."""

import re
from collections.abc import Callable

from pydantic_core import to_json
from rich.table import Column
from rich.text import Text

from tunefleet.display.tables import console, duration, fixed, number, plain_table
from tunefleet.display.terminal import notify
from tunefleet.display.ties import plus_or_minus
from tunefleet.operations.estimate import Estimate
from tunefleet.operations.evaluate import Evaluation, Scored
from tunefleet_common.protocol.timings import Timings
from tunefleet_common.protocol.views import label
from tunefleet_common.system.capacity import shown

_DIAGNOSTIC = re.compile(
    r"eval_(entropy|num_tokens|runtime|.*_(per_second|time)|(logits|logps|completions|clip_ratio)/.*|.*[_/]std"
    r"|rewards/(chosen|rejected)|loss_per_token)"
)
"""Matches the metrics that say little of a model's quality, or repeat another. Only the JSON output includes them."""
_MOST_METRICS = 6

_TRAINING_COLUMNS: dict[str, Callable[[Timings], str]] = {
    "steps": lambda each: f"{each.total_steps:,}",
    "a step": lambda each: f"{each.step:.3g} s",
    "an evaluation": lambda each: f"{each.evaluation:.3g} s" if each.evaluation else "-",
    "peak memory": lambda each: shown(each.peak_memory),
    "a run": lambda each: duration(each.of_run()),
}
_ANSWERING_COLUMNS = {
    "prompts": _TRAINING_COLUMNS["steps"],
    "a prompt": _TRAINING_COLUMNS["a step"],
    "a run": _TRAINING_COLUMNS["a run"],
}


def print_evaluation(evaluation: Evaluation, json: bool) -> None:
    if json:
        print(to_json(evaluation).decode())
        return
    logged = [name for run in evaluation.runs for name in run.metrics if not _DIAGNOSTIC.fullmatch(name)]
    metrics = list(dict.fromkeys([*evaluation.objective, *logged]))[: max(_MOST_METRICS, len(evaluation.objective))]
    of_seeds = ["mean", "spread"] if any(run.configuration for run in evaluation.runs) else []
    headings = [metrics[0], *of_seeds, *metrics[1:]]
    table = plain_table(fixed("rank"), fixed("run"), Column("configuration", overflow="fold"), *map(fixed, headings))
    for rank, run in enumerate(evaluation.runs, 1):
        values = run.metrics | {"mean": run.mean, "spread": run.spread}
        table.add_row(str(rank), str(run.id), Text(label(run.params)), *(number(values.get(name)) for name in headings))
    console().print(table)
    for run in [run for run in evaluation.runs if run.error]:
        print(f"Run {run.id} could not be evaluated: {run.error}")
    for line in filter(None, [*_against_the_best(evaluation), evaluation.finding, *evaluation.interval_notes]):
        notify(line)


def _against_the_best(evaluation: Evaluation) -> list[str]:
    """A line for each configuration, which its best seed names."""
    best_seeds: dict[int, Scored] = {}
    for run in evaluation.runs:
        best_seeds.setdefault(run.configuration or run.id, run)
    best, *others = sorted(best_seeds.values(), key=lambda run: run.is_baseline)
    words = "The configuration of run {} minus that of run {}" if best.configuration else "Run {} minus run {}"
    return [
        f"{words.format(run.id, best.id)}: {plus_or_minus(run.difference, run.interval)} in "
        f"{evaluation.compared_metric}, {'a tie' if run.tied else 'no tie'}."
        for run in others
        if run.difference is not None
    ]


def print_estimate(estimate: Estimate, json: bool) -> None:
    seconds = estimate.training_seconds + estimate.fleet_seconds
    if json:
        shapes = [
            {"params": shape.params, "runs": shape.runs, "devices": shape.devices, "error": shape.error}
            | (
                {}
                if not (each := shape.timings)
                else {
                    "total_steps": each.total_steps,
                    "step_seconds": each.step,
                    "eval_seconds": each.evaluation,
                    "run_seconds": each.of_run(),
                    "tokens_per_second": each.tokens_per_second if estimate.trains else None,
                    "peak_memory": each.peak_memory if estimate.trains else None,
                }
            )
            for shape in estimate.shapes
        ]
        totals = {"workers": estimate.workers, "seconds": seconds, "fleet_seconds": estimate.fleet_seconds}
        print(to_json({"name": estimate.name, **totals, "shapes": shapes}).decode())
        return
    has_groups = any(shape.devices > 1 for shape in estimate.shapes)
    columns = _TRAINING_COLUMNS if estimate.trains else _ANSWERING_COLUMNS
    headings = ["runs", *["devices"] * has_groups, *columns]
    table = plain_table(Column("shape", overflow="fold"), *map(fixed, headings))
    for shape in estimate.shapes:
        cells = ["failed"] if shape.timings is None else [cell(shape.timings) for cell in columns.values()]
        counts = [f"{round(shape.runs, 1):g}", *[str(shape.devices)] * has_groups]
        table.add_row(Text(label(shape.params) or "all"), *counts, *cells)
    console().print(table)
    for shape in [shape for shape in estimate.shapes if shape.timings is None]:
        print(f"The shape {label(shape.params)} is not counted. {shape.error or 'It was stopped.'}")
    workers = f"{estimate.workers} worker{'s' * (estimate.workers > 1)}"
    print(f"{estimate.name} would take about {duration(seconds)} on {workers}.")
    if estimate.fleet_seconds:
        print(f"Of that, {duration(estimate.fleet_seconds)} is for starting and ending the fleet.")
    if estimate.slots > 1 and any(shape.devices == 1 for shape in estimate.shapes):
        slowest = f"up to {estimate.slots} times as long"
        print(f"Each run was timed alone on its device. Runs that share a device may take {slowest}.")
    if estimate.share < 1:
        print(f"Pruning leaves {estimate.share:.0%} of the steps.")
    if estimate.has_budget:
        print("That is without the budget. If the budget is less, fewer runs go on.")
    if estimate.races:
        print("That is if every run answers all the prompts. Racing drops the runs that have clearly lost.")
