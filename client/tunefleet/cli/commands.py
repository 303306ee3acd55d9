"""Implements the commands that `arguments.py` declares. Results go to stdout, and everything else to stderr."""

import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from rich.live import Live

from tunefleet.cli import result_tables
from tunefleet.display import tables, terminal
from tunefleet.display.terminal import notify
from tunefleet.fleet import local_control
from tunefleet.fleet.api import Api
from tunefleet.fleet.connection import Connection
from tunefleet.fleet.worker_options import WorkerOptions
from tunefleet.operations import steering
from tunefleet.operations.estimate import estimate as estimate_spec
from tunefleet.operations.evaluate import evaluate as evaluate_runs
from tunefleet.operations.waiting import follow
from tunefleet.submit.spec_file import load_spec, parse_override
from tunefleet.submit.submission import submit_all
from tunefleet.sweep import Sweep
from tunefleet_common.errors import FleetError, InputError
from tunefleet_common.protocol import login_tickets
from tunefleet_common.protocol.views import RunState, RunView, SweepState, SweepView
from tunefleet_common.system.processes import python_module
from tunefleet_common.system.settings import load_settings

_ORDERS = {
    "stop": ("Stopped", {"waiting", "running"}),
    "resume": ("Resumed", {"stopped", "pruned", "failed"}),
    "delete": ("Deleted", {*get_args(RunState), *get_args(SweepState)}),
}
"""For each verb: its past tense, and the states of a run or a sweep on which the verb has an effect."""


def _connect(options: WorkerOptions | None = None) -> Connection:
    return Connection(load_settings(), options)


def run(
    specs: Sequence[Path], overrides: Sequence[str], options: WorkerOptions, json: bool, history: bool, replace: bool
) -> int:
    _check_format(json, history)
    connection, names, references = _connect(options), list[str](), list[str]()
    try:
        for sweep in submit_all(connection, [load_spec(spec, overrides) for spec in specs], replace):
            names.append(sweep.name)
            references.append(sweep.reference)
        notify(f"Dashboard: {connection.dashboard(names[0])}")
        return _print_outcome(connection, follow(connection, references), json, history)
    except KeyboardInterrupt:
        if connection.started_fleet:
            notify("Checkpointing and stopping. The same command goes on from here.")
        elif names:
            waits = "; ".join(f"tunefleet wait {shlex.quote(name)}" for name in names)
            notify(f"Detached, and the training goes on. Follow it with: {waits}")
        return 130
    finally:
        connection.end_own_fleet(despite=names)


def submit(specs: Sequence[Path], overrides: Sequence[str], replace: bool) -> None:
    connection = _connect()
    try:
        for sweep in submit_all(connection, [load_spec(spec, overrides) for spec in specs], replace, waits=False):
            print(sweep.name)
    finally:
        connection.end_own_fleet()


def confirm(name: str, top: int, seeds: int, options: WorkerOptions, json: bool, history: bool) -> int:
    _check_format(json, history)
    connection = _connect(options)
    try:
        sweep = steering.confirm(connection, name, top, seeds)
        return _print_outcome(connection, follow(connection, [sweep.reference]), json, history)
    except KeyboardInterrupt:
        notify(f"The new seeds stay in the sweep. Go on with: tunefleet confirm {shlex.quote(name)}")
        return 130
    finally:
        connection.end_own_fleet(despite=[name])


def wait(name: str, json: bool, history: bool) -> int:
    _check_format(json, history)
    connection = _connect()
    return _print_outcome(connection, follow(connection, [name]), json, history)


def _check_format(json: bool, history: bool) -> None:
    if history and not json:
        raise InputError("--history adds to the JSON output. Give --json too.")


def _print_sweep(connection: Connection, sweep: SweepView, json: bool, history: bool) -> None:
    if json:
        print((connection.reader().sweep(sweep.reference, history=True) if history else sweep).to_json())
        return
    tables.print_ranking(sweep)
    if sweep.best and (model := sweep.run(sweep.best).model) and (connection.settings.url or "://" in model):
        notify(f"That folder is the fleet's. Download it with: tunefleet export {shlex.quote(sweep.name)} --to DIR")


def _print_outcome(connection: Connection, sweeps: list[SweepView], json: bool, history: bool) -> int:
    """Prints finished sweeps, and returns the exit status."""
    failed = False
    for sweep in sweeps:
        _print_sweep(connection, sweep, json, history)
        first = next((run for run in sweep.runs if run.state == "failed" and not run.bad_input), None)
        if first and connection.reader().log(sweep, first.id, tail=1):
            notify(f"See the traceback with: tunefleet logs {shlex.quote(sweep.name)} {first.id}")
        failed |= any(run.state == "failed" for run in sweep.runs)
    for sweep in sweeps:
        if sweep.runs and all(run.bad_input for run in sweep.runs):  # Bad input that only a worker could detect.
            raise InputError(f"{sweep.name}: {sweep.runs[0].error}")
    return int(failed)


def status(name: str | None, json: bool, history: bool, watch: bool) -> None:
    _check_format(json, history)
    connection = _connect()
    if not isinstance(connection.reader(), Api):
        notify("The local fleet is down. This is what its store holds.")
    if name is not None:
        (sweep,) = follow(connection, [name]) if watch else [connection.reader().sweep(name)]
        connection.warn(sweep, any_wait=True)
        _print_sweep(connection, sweep, json, history)
    elif watch:
        _watch_fleet(connection, json)
    elif json:
        print(connection.reader().status().model_dump_json())
    else:
        tables.console().print(tables.fleet_tables(connection.reader().status()))


def _watch_fleet(connection: Connection, json: bool) -> None:
    console, shown = tables.console(), None
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            if shown != (shown := connection.reader().status()):
                if json:
                    print(shown.model_dump_json(), flush=True)
                elif console.is_terminal:
                    live.update(tables.fleet_tables(shown), refresh=True)
                else:
                    console.print(tables.fleet_tables(shown))
            time.sleep(1)


def evaluate(name: str, runs: list[int] | None, data: Sequence[Path], json: bool, predictions: Path | None) -> int:
    connection = _connect()
    try:
        result = evaluate_runs(connection, name, runs, list(data), predictions)
    finally:
        connection.end_own_fleet()
    result_tables.print_evaluation(result, json)
    return int(any(run.error for run in result.runs))


def estimate(spec: Path, overrides: Sequence[str], options: WorkerOptions, json: bool) -> int:
    connection = _connect(options)
    try:
        result = estimate_spec(connection, load_spec(spec, overrides))
    finally:
        connection.end_own_fleet()
    result_tables.print_estimate(result, json)
    return int(any(shape.error for shape in result.shapes))


def logs(name: str, run: int | None) -> None:
    sweep = Sweep(_connect(), name)
    print(sweep.logs() if run is None else sweep.runs[run].logs(), end="")


def report(name: str, to: Path) -> None:
    print(Sweep(_connect(), name).report(to))


def order(verb: Literal["stop", "resume", "delete"], name: str, runs: list[int] | None, confirmed: bool = True) -> None:
    connection = _connect()
    sweep = connection.reader().sweep(name)
    named = [sweep.run(number) for number in dict.fromkeys(runs or ())]
    if not confirmed:
        whose = "" if sweep.owner == connection.settings.user else f"The sweep {name} belongs to {sweep.owner}. "
        terminal.confirm(f"{whose}Delete {_subject(name, named)}, with all models, checkpoints and logs?")
    try:
        steering.order(connection, verb, sweep.reference, runs or None)
    finally:
        connection.end_own_fleet()
    done, states = _ORDERS[verb]
    moved = [run for run in named if run.state in states or run.is_set_aside]
    for run in [run for run in named if run not in moved]:
        notify(f"Run {run.id} of {name} is {run.state}, so there is nothing to {verb}.")
    present = {sweep.state, *(run.state for run in sweep.runs if not run.is_freed)}
    present -= {"pruned"}  # A pruned run resumes only by its id.
    if not named and present.isdisjoint(states):
        notify(f"The sweep {name} is {sweep.state}, so there is nothing to {verb}.")
    elif moved or not named:
        notify(f"{done} {_subject(name, moved)}.")


def _subject(name: str, runs: list[RunView]) -> str:
    ids = ", ".join(str(run.id) for run in runs)
    return f"run{'s' * (len(runs) > 1)} {ids} of {name}" if runs else f"the sweep {name}"


def priority(name: str, priority: str) -> None:
    connection = _connect()
    try:
        steering.set_priority(connection, name, priority)
    finally:
        connection.end_own_fleet()
    notify(f"The sweep {name} has {priority} priority.")


def clone(name: str, run: int, overrides: Sequence[str], start: str) -> None:
    connection = _connect()
    try:
        made = steering.clone(connection, name, run, dict(map(parse_override, overrides)), start)
    finally:
        connection.end_own_fleet()
    notify(f"Run {made.id} of {name} is a clone of run {run}.")
    print(made.id)


def up(options: WorkerOptions) -> None:
    settings = load_settings()
    record, started = local_control.start(settings, options, pages=True)
    if not started:
        notify("The local fleet is up already, and keeps its workers. To change them, run `tunefleet down` first.")
    api = Api(record.url, settings.api_token(), local=True)
    token = "TUNEFLEET_TOKEN" if settings.token else settings.home / "token"
    print(f"Dashboard  {login_tickets.login_link(record.url, settings.api_token())}")
    print(f"API        {record.url} (token: {token})")
    if record.mlflow_url:
        print(f"MLflow     {record.mlflow_url}")
    if record.flower_url:
        print(f"Flower     {record.flower_url} (user: tunefleet; password: the token)")
    ready = local_control.ready_workers(api, settings)
    for worker in ready:
        print(f"Worker     {worker.name} on {worker.device}{f', {worker.activity}' if worker.set_aside else ''}")
    print(f"Logs       {settings.home / 'logs'}")
    if not any(worker.pid for worker in ready):
        raise FleetError("No worker can train. The fleet is up and keeps trying them; `tunefleet down` stops it.")


def down() -> None:
    notify("The local fleet is down." if local_control.stop(load_settings()) else "No local fleet was up.")


def controller(host: str, port: int) -> None:
    _exec_module("tunefleet_controller", host, str(port))


def worker(options: WorkerOptions) -> None:
    _exec_module("tunefleet_gpuworker", *options.flags())


def _exec_module(module: str, *arguments: str) -> None:
    command = python_module(module, *arguments)
    os.execve(command[0], command, load_settings().environment())
