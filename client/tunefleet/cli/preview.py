"""Implements `tunefleet data` and `tunefleet check`, which show what would be trained and train nothing."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tunefleet import datafiles
from tunefleet.display.terminal import notify
from tunefleet.submit.data_sources import Source, json_line
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.submission import explaining, stage_all
from tunefleet_common.data.rows import Shape
from tunefleet_common.errors import InputError, TunefleetError, suggest
from tunefleet_common.protocol.messages import CheckReport
from tunefleet_common.protocol.views import label
from tunefleet_common.spec.batches import splits_batches, train_batch
from tunefleet_common.spec.catalog import load_catalog
from tunefleet_common.spec.config import ModelSpec, RunConfig
from tunefleet_common.spec.params import params_of
from tunefleet_common.spec.plan import Plan, make_plan
from tunefleet_common.spec.trainers import NO_TRAINER, TRAINERS
from tunefleet_common.store import FolderStore, Store
from tunefleet_common.store.pinning import pin_all
from tunefleet_common.system.installation import require_whole_package
from tunefleet_common.system.processes import worker_program
from tunefleet_common.system.settings import load_settings


def data(files: Sequence[Path], trainer: str, columns: Sequence[str]) -> None:
    if trainer not in (trainers := [*TRAINERS, NO_TRAINER]):
        raise InputError(f"--trainer {trainer}: there is no such trainer. {suggest(trainer, trainers, 'trainers')}")
    pairs = [column.partition("=") for column in columns]
    for name, equals, source_name in pairs:
        if not (name and source_name):
            raise InputError(f"--column {name}{equals}{source_name}: expected NAME=SOURCE, such as prompt=question.")
    shape = Shape(trainer, tuple((name, source_name) for name, _, source_name in pairs))
    source = Source(("data",), [file for name in files for file in datafiles.matching(Path(), name)], shapes=[shape])
    try:
        for _, (row,) in source.read():
            sys.stdout.buffer.write(json_line(source.name, row))
        sys.stdout.flush()
    except BrokenPipeError:  # As with `| head`. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except InputError as error:
        raise InputError(re.sub(r"data\.columns: \{(.*)\}", _as_options, str(error))) from None
    for note in source.notes:
        notify(f"warning: {note}")


def _as_options(mapping: re.Match[str]) -> str:
    return " ".join(f"--column {pair.replace(': ', '=')}" for pair in mapping[1].split(", "))


def check(specs: Sequence[Path], overrides: Sequence[str]) -> None:
    require_whole_package("`tunefleet check`", "`tunefleet estimate` tries a spec on the fleet.")
    from tunefleet_common.protocol.hub_lookup import look_up  # The light client lacks its libraries.

    settings, sources = load_settings(), [load_spec(spec, overrides) for spec in specs]
    catalog, starts = load_catalog(settings.cache_dir), dict[str, ModelSpec]()
    os.environ.update(settings.environment())  # HF_TOKEN and HF_HOME may be in `.env`.
    with stage_all(sources, catalog) as ordered, tempfile.TemporaryDirectory() as scratch:
        store = FolderStore(Path(scratch))
        for number, (source, staged) in enumerate(ordered):
            for content in staged.uploads.values():
                content.copy_to(store)
            with explaining(source):
                plan = make_plan(staged.spec, catalog)
                configs = [*plan.runs, *plan.baseline_runs]
                runs = pin_all(configs, store, partial(look_up, cache_dir=settings.cache_dir), {})
            print(end="\n" if number else "")
            _list_runs(plan, runs)
            if unseen := [name for name in staged.parents if name not in starts]:
                print(f"To try its functions and see a row, give the spec of {' and '.join(unseen)} too.")
                continue
            for name in staged.parents:
                print(f"The model that run 1 of {name} starts from stands in for those that {name} will train.")
            runs = [run.with_parents(lambda model: starts[str(model.sweep)]) for run in runs]
            starts[plan.settings.name] = runs[0].model
            # Equal runs are tried once. They are repeated so that the report numbers them as the sweep will.
            times = plan.settings.runs_per_configuration
            _show(_try_out([run for run in runs for _ in range(1 if run.baseline else times)], store))


def _list_runs(plan: Plan, runs: list[RunConfig]) -> None:
    for warning in plan.warnings:
        notify(f"warning: {warning}")
    search, ranked = plan.settings.search, ", ".join(f"{name} ({way})" for name, way in plan.objective.items())
    seeds, times = plan.settings.seeds, plan.settings.runs_per_configuration
    count = (search.trials or len(plan.runs)) * times + len(plan.baselines)
    print(f"{plan.settings.name}: {count} run{'s' * (count > 1)}, ranked by {ranked}")
    if seeds:
        verb = "trained" if plan.runs[0].trains else "evaluated"
        print(f"Each configuration is {verb} with the seed{'s' * (times > 1)} {', '.join(map(str, seeds))}.")
    numbers = [_numbers(index, times) for index in range(len(plan.runs))]
    numbers += [str(len(plan.runs) * times + index + 1) for index in range(len(plan.baselines))]
    if search.trials:
        print(f"The {search.method} search draws them. These show each option, and each end of a range:")
    for number, params in zip(numbers, params_of(runs), strict=True):
        print(f"  {number:>3}  {label(params)}".rstrip(), flush=True)
    numbers_by_text: dict[str, list[str]] = {}
    for number, run in zip(numbers, runs, strict=True):
        if run.devices_per_run > 1 and run.trains:
            numbers_by_text.setdefault(_describe_group(run), []).append(number)
    for text, alike in numbers_by_text.items():
        print(f"Run{'s' * (len(alike) * times > 1)} {', '.join(alike)}: {text}", flush=True)


def _numbers(index: int, seeds: int) -> str:
    """The ids of the runs of the configuration at this index."""
    first, last = index * seeds + 1, (index + 1) * seeds
    return str(first) if first == last else f"{first}-{last}"


def _describe_group(run: RunConfig) -> str:
    batch, unit = train_batch(run), "completions" if run.trainer_info.generates else "rows"
    method = f"{'FSDP2' if run.is_sharded else 'DDP'} on {batch.devices} devices"
    if splits_batches(run):
        return f"{method}, which split each batch. A step takes {batch.size // batch.devices} {unit}."
    factors = f"{batch.devices} devices x {batch.per_device} per device"
    if batch.accumulation > 1:
        factors += f" x {batch.accumulation} accumulated batches"
    return f"{method}, which multiplies the batch by {batch.devices}. A step takes {factors} = {batch.size} {unit}."


def _show(report: CheckReport) -> None:
    for warning in dict.fromkeys(report.warnings):
        notify(f"warning: {warning}")
    print("\n".join(report.lines))
    if report.problem:
        raise InputError(report.problem)


def _try_out(runs: list[RunConfig], store: Store) -> CheckReport:
    """Runs the check in a subprocess, because only the worker package runs users' code.

    The subprocess uses the CPU, so that it takes no GPU from anyone.
    """
    notify("Loading the model and calling the functions...")
    (store.workspace / "runs.jsonl").write_text("".join(f"{run.model_dump_json()}\n" for run in runs))
    command = worker_program("tasks.check_program", str(store.workspace))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode:
        raise TunefleetError(f"The check crashed:\n{result.stdout.decode(errors='replace')[-3000:]}")
    return CheckReport.model_validate_json((store.workspace / "report.json").read_bytes())
