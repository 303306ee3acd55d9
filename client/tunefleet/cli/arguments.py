"""Declares the CLI's commands, arguments and options.

Each command imports its implementation only when it runs, which keeps `--help` quick. The commands' docstrings are
their help text.
"""

import io
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tunefleet_common.errors import InputError, TunefleetError
from tunefleet_common.spec.trainers import DEFAULT_TRAINER, NO_TRAINER, TRAINERS

app = typer.Typer(
    help="Fine-tune many LLM configurations at once on the GPUs you have.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _run_id(text: str) -> int:
    if not text.isdecimal():
        raise typer.BadParameter(f"'{text}' is not a run's id. Give the sweep's name first, and then a number.")
    return int(text)


RunArgument = partial(typer.Argument, parser=_run_id)
Specs = Annotated[list[Path], typer.Argument(metavar="SPEC", help="YAML or JSON files.")]
SweepName = Annotated[str, typer.Argument(metavar="SWEEP", help="The sweep's name.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a value of the spec, such as args.seed=1."),
]
Workers = Annotated[
    int | None, typer.Option(metavar="N", help="Take N of the GPUs, or start N CPU workers where there is no GPU.")
]
Gpus = Annotated[
    str | None,
    typer.Option(metavar="4,5", help="The GPUs to take, or all. By default, those on which nothing computes."),
]
Slots = Annotated[
    int | None, typer.Option(metavar="N", help="Start N workers on each device, so that small runs share it.")
]
Replace = Annotated[bool, typer.Option("--replace", help="Start afresh, and keep a sweep of this name as NAME.1.")]
Priority = Annotated[
    str | None, typer.Option(metavar="low|normal|high", help="In place of the spec's. A higher one goes first.")
]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]
RunIds = Annotated[list[int] | None, RunArgument(metavar="RUN", help="The runs' ids. By default, the whole sweep.")]
Json = Annotated[bool, typer.Option("--json", help="Print a line of JSON for each sweep.")]
History = Annotated[bool, typer.Option("--history", help="With --json, add each run's history, chunks and samples.")]


def _with_priority(overrides: list[str] | None, priority: str | None) -> list[str]:
    if priority is None:
        return overrides or []
    from tunefleet.operations.steering import require_priority

    require_priority(priority)
    return [*(overrides or []), f"priority={priority}"]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("tunefleet"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def run(
    specs: Specs,
    overrides: Overrides = None,
    workers: Workers = None,
    gpus: Gpus = None,
    slots: Slots = None,
    json: Json = False,
    history: History = False,
    replace: Replace = False,
    priority: Priority = None,
) -> None:
    """Train a sweep and print its ranking.

    With no fleet up, it starts a local one and ends it afterwards. After a Ctrl-C, the same command resumes.
    """
    from tunefleet.cli import commands
    from tunefleet.fleet.worker_options import WorkerOptions

    options = WorkerOptions(workers, gpus, slots)
    raise typer.Exit(commands.run(specs, _with_priority(overrides, priority), options, json, history, replace))


@app.command()
def submit(specs: Specs, overrides: Overrides = None, replace: Replace = False, priority: Priority = None) -> None:
    """Submit a sweep and return."""
    from tunefleet.cli import commands

    commands.submit(specs, _with_priority(overrides, priority), replace)


@app.command()
def check(specs: Specs, overrides: Overrides = None) -> None:
    """Try a spec's data and functions, and show a row as the model will see it."""
    from tunefleet.cli import preview

    preview.check(specs, overrides or [])


@app.command()
def estimate(
    spec: Annotated[Path, typer.Argument(help="A YAML or JSON file.")],
    overrides: Overrides = None,
    workers: Workers = None,
    gpus: Gpus = None,
    slots: Slots = None,
    json: Json = False,
) -> None:
    """Time a few steps of each kind of run, and print step time, peak memory and the sweep's time."""
    from tunefleet.cli import commands
    from tunefleet.fleet.worker_options import WorkerOptions

    raise typer.Exit(commands.estimate(spec, overrides or [], WorkerOptions(workers, gpus, slots), json))


@app.command()
def data(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="The data files.")],
    trainer: Annotated[
        str, typer.Option(metavar="|".join([*TRAINERS, NO_TRAINER]), help="The trainer that will read them.")
    ] = DEFAULT_TRAINER,
    columns: Annotated[
        list[str] | None, typer.Option("--column", metavar="NAME=SOURCE", help="TRL's name for a column, and yours.")
    ] = None,
) -> None:
    """Print a file's rows as the trainer will get them, as JSON Lines."""
    from tunefleet.cli import preview

    preview.data(files, trainer, columns or [])


@app.command()
def status(
    sweep: Annotated[str | None, typer.Argument(metavar="SWEEP", help="The sweep's name.")] = None,
    json: Json = False,
    history: History = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the view up to date.")] = False,
) -> None:
    """Show the workers and sweeps, or a sweep's ranking."""
    from tunefleet.cli import commands

    commands.status(sweep, json, history, watch)


@app.command()
def ls(
    since: Annotated[str | None, typer.Option(metavar="7d|DATE", help="Only sweeps submitted since then.")] = None,
    owner: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's sweeps.")] = None,
    tags: Annotated[list[str] | None, typer.Option("--tag", metavar="TAG", help="Only sweeps with this tag.")] = None,
    json: Json = False,
) -> None:
    """List the sweeps, with owner, date, best score, device hours and size."""
    from tunefleet.cli import housekeeping

    housekeeping.ls(since, owner, tags or [], json)


@app.command()
def wait(sweep: SweepName, json: Json = False, history: History = False) -> None:
    """Follow a sweep to its end and print its ranking."""
    from tunefleet.cli import commands

    raise typer.Exit(commands.wait(sweep, json, history))


@app.command()
def logs(
    sweep: SweepName,
    run: Annotated[int | None, RunArgument(metavar="RUN", help="The run's id. By default, all.")] = None,
) -> None:
    """Print all that a run's trainer printed."""
    from tunefleet.cli import commands

    commands.logs(sweep, run)


@app.command()
def stop(sweep: SweepName, runs: RunIds = None) -> None:
    """Stop runs, or a sweep, at the next step."""
    from tunefleet.cli import commands

    commands.order("stop", sweep, runs)


@app.command()
def resume(sweep: SweepName, runs: RunIds = None) -> None:
    """Go on with stopped or failed runs, or with pruned ones that are named."""
    from tunefleet.cli import commands

    commands.order("resume", sweep, runs)


@app.command()
def delete(sweep: SweepName, runs: RunIds = None, yes: Yes = False) -> None:
    """Delete runs, or a sweep, with their models."""
    from tunefleet.cli import commands

    commands.order("delete", sweep, runs, confirmed=yes)


@app.command()
def gc(
    sweeps: Annotated[list[str] | None, typer.Argument(metavar="SWEEP", help="By default, all of your own.")] = None,
    keep_top: Annotated[
        int | None,
        typer.Option(
            metavar="K", min=1, help="Keep the K best configurations. By default 3, and any tied with the best."
        ),
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="7d|DATE", help="Only sweeps that have not trained since then.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be freed.")] = False,
    yes: Yes = False,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Free the checkpoints and models of runs that lost, and unused caches. Scores and curves stay."""
    from tunefleet.cli import housekeeping

    housekeeping.gc(sweeps or [], keep_top, older_than, dry_run, yes, json)


@app.command()
def priority(sweep: SweepName, priority: Annotated[str, typer.Argument(metavar="low|normal|high")]) -> None:
    """Change a sweep's priority. A higher one takes over at the next step."""
    from tunefleet.cli import commands

    commands.priority(sweep, priority)


@app.command()
def clone(
    sweep: SweepName,
    run: Annotated[int, RunArgument(metavar="RUN", help="The parent's id.")],
    overrides: Overrides = None,
    start: Annotated[
        str, typer.Option(metavar="fresh|weights|state", help="What to take over from the parent.")
    ] = "fresh",
) -> None:
    """Add a run with another's configuration and some new values."""
    from tunefleet.cli import commands

    commands.clone(sweep, run, overrides or [], start)


@app.command()
def evaluate(
    sweep: SweepName,
    data: Annotated[list[Path], typer.Option(metavar="FILE", help="Rows with the columns of the sweep's own data.")],
    runs: Annotated[
        list[int] | None, RunArgument(metavar="RUN", help="The runs' ids. By default, the completed ones.")
    ] = None,
    json: Json = False,
    predictions: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each row's result to a new .csv, .jsonl or .parquet file."),
    ] = None,
) -> None:
    """Score a sweep's finished runs on other data, across the fleet."""
    from tunefleet.cli import commands

    raise typer.Exit(commands.evaluate(sweep, runs, data, json, predictions))


@app.command()
def compare(
    first: Annotated[str, typer.Argument(metavar="SWEEP:RUN", help="A sweep's name and a run's id.")],
    second: Annotated[str, typer.Argument(metavar="SWEEP:RUN", help="The run to compare it with.")],
    json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Say by how much two runs differ, how sure that is, and on which rows."""
    from tunefleet.cli import comparing

    comparing.compare(first, second, json)


@app.command()
def confirm(
    sweep: SweepName,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="How many of the best configurations to confirm.")] = 3,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="How many seeds each is to have in all.")] = 3,
    workers: Workers = None,
    gpus: Gpus = None,
    slots: Slots = None,
    json: Json = False,
    history: History = False,
) -> None:
    """Train a finished sweep's best configurations with more seeds, and rank by the means."""
    from tunefleet.cli import commands
    from tunefleet.fleet.worker_options import WorkerOptions

    raise typer.Exit(commands.confirm(sweep, top, seeds, WorkerOptions(workers, gpus, slots), json, history))


@app.command()
def export(
    sweep: SweepName,
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    run: Annotated[int | None, RunArgument(metavar="RUN", help="The run's id. By default, the best.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Fold the adapter into an unquantized base.")] = False,
    step: Annotated[
        str | None, typer.Option(metavar="N|best", help="A step at which the run kept a model; see cadence.model.")
    ] = None,
    format: Annotated[
        str, typer.Option(metavar="transformers|ollama", help="With ollama: merged, with a Modelfile.")
    ] = "transformers",
    bundle: Annotated[bool, typer.Option("--bundle", help="Add a spec and the code, to train it again.")] = False,
    with_data: Annotated[bool, typer.Option("--with-data", help="With --bundle, add the data too.")] = False,
) -> None:
    """Download a model, with its tokenizer, configuration and model card."""
    from tunefleet.cli import exporting

    exporting.export(sweep, run, to, merge=merge, step=step, format=format, bundle=bundle, with_data=with_data)


@app.command()
def report(sweep: SweepName, to: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")]) -> None:
    """Write a sweep's results as one self-contained page."""
    from tunefleet.cli import commands

    commands.report(sweep, to)


@app.command()
def up(workers: Workers = None, gpus: Gpus = None, slots: Slots = None) -> None:
    """Start a local fleet in the background."""
    from tunefleet.cli import commands
    from tunefleet.fleet.worker_options import WorkerOptions

    commands.up(WorkerOptions(workers, gpus, slots))


@app.command()
def down() -> None:
    """Checkpoint and stop the local fleet. The next `up` resumes training."""
    from tunefleet.cli import commands

    commands.down()


@app.command()
def controller(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8642,
) -> None:
    """Run the controller in the foreground, on TUNEFLEET_REDIS_URL."""
    from tunefleet.cli import commands

    commands.controller(host, port)


@app.command()
def worker(workers: Workers = None, gpus: Gpus = None, slots: Slots = None) -> None:
    """Run this host's workers in the foreground, on TUNEFLEET_REDIS_URL."""
    from tunefleet.cli import commands
    from tunefleet.fleet.worker_options import WorkerOptions

    commands.worker(WorkerOptions(workers, gpus, slots))


@app.command()
def doctor() -> None:
    """Check this machine and the settings, and say how to fix what is wrong. It changes nothing."""
    from tunefleet.doctor.command import examine

    raise typer.Exit(examine())


@app.command()
def selftest(
    workers: Workers = None,
    gpus: Gpus = None,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Test tunefleet on this machine's devices, and print a report to paste into a bug report.

    It takes some minutes, needs no network, and leaves your own fleet and settings alone.
    """
    from tunefleet.selftest.command import run_selftest

    raise typer.Exit(run_selftest(workers, gpus, json))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # Windows gives a file or a pipe a code page, which cannot hold every name, curve or answer.
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    try:
        app(prog_name="tunefleet")
    except TunefleetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
