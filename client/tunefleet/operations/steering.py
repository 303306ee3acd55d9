"""Steers runs and sweeps. That needs the controller, so it starts the local fleet if that is down."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from tunefleet.display.terminal import notify
from tunefleet.fleet.connection import Connection
from tunefleet.operations.room_for_groups import group_size
from tunefleet.operations.waiting import POLL_SECONDS
from tunefleet.submit.config_objects import args_fields, lora_fields
from tunefleet.submit.spec_file import SpecSource
from tunefleet.submit.staging import stage
from tunefleet_common.errors import InputError, excerpt, suggest
from tunefleet_common.protocol.views import RunView, SweepView
from tunefleet_common.spec.cloning import clone_values
from tunefleet_common.spec.config import MAX_DEVICES_PER_RUN, RunConfig, Start
from tunefleet_common.spec.policies import PRIORITIES
from tunefleet_common.spec.space import Tree
from tunefleet_common.spec.trainer_classes import long_key


def order(
    connection: Connection, verb: Literal["stop", "resume", "delete"], name: str, runs: Sequence[int] | None
) -> None:
    """Applies `verb` to `runs`, or with None to the sweep. A stop returns once the runs have left their workers."""
    sweep = connection.reader().sweep(name)  # A wrong name is refused before a fleet is started for it.
    numbers = None if runs is None else [sweep.run(number).id for number in runs]
    api = connection.controller(group_size(sweep))
    api.order(verb, sweep.reference, numbers)
    warn_of_other_owner(connection, sweep.name, sweep.owner)
    while verb == "stop" and any(
        run.worker and run.saving for run in api.sweep(sweep.reference).runs if numbers is None or run.id in numbers
    ):
        time.sleep(POLL_SECONDS / 5)


def set_priority(connection: Connection, name: str, priority: str) -> None:
    require_priority(priority)
    sweep = connection.reader().sweep(name)
    connection.controller(group_size(sweep)).set_priority(sweep.reference, priority)
    warn_of_other_owner(connection, sweep.name, sweep.owner)


def warn_of_other_owner(connection: Connection, name: str, owner: str) -> None:
    if owner != connection.settings.user:
        notify(f"warning: the sweep {name} belongs to {owner}.")


def require_priority(priority: str) -> None:
    if priority not in PRIORITIES:
        raise InputError(f"{excerpt(priority)} is no priority. Give low, normal or high.")


def clone(connection: Connection, name: str, run: int, changes: Mapping[str, Any], start: str) -> RunView:
    """Paths in `changes` are relative to the current folder."""
    if start not in get_args(Start):
        raise InputError(f"A clone cannot start from '{start}'. {suggest(start, get_args(Start), 'starts')}")
    sweep, changes = connection.reader().sweep(name), {long_key(str(key)): value for key, value in changes.items()}
    parent, devices = sweep.run(run), changes.get("devices_per_run")
    is_valid = type(devices) is int and devices <= MAX_DEVICES_PER_RUN  # Staging the changes explains other values.
    connection.controller(max(group_size(sweep), devices if devices and is_valid else 1))
    staged = stage_changes(connection, sweep.reference, parent.id, changes)
    blocks = {str(key).partition(".")[0] for key in changes}
    made = connection.controller().clone(sweep.reference, run, {block: staged[block] for block in blocks}, start)
    for warning in connection.reader().sweep(sweep.reference).warnings:
        if warning not in sweep.warnings:
            notify(f"warning: {warning}")
    return made


def confirm(connection: Connection, name: str, top: int, seeds: int) -> SweepView:
    """Adds seeds to the sweep's `top` best configurations until each has `seeds`. Does not wait for the new runs."""
    for option, value in (("top", top), ("seeds", seeds)):
        if type(value) is not int or value < 1:
            raise InputError(f"{option} must be a whole number of 1 or more, and is {value!r}.")
    before = connection.reader().sweep(name)
    devices = max((run.devices for run in before.runs if run.state == "completed"), default=1)
    sweep = connection.controller(devices).confirm(before.reference, top, seeds)
    warn_of_other_owner(connection, sweep.name, sweep.owner)
    completed = {run.configuration or run.id for run in before.runs if run.state == "completed" and not run.is_baseline}
    if len(completed) < top and any(run.is_set_aside for run in before.runs):
        notify(
            f"warning: only {len(completed)} of the top {top} completed. To confirm others, resume them by id first."
        )
    known = {run.id for run in before.runs}
    if new := [run for run in sweep.runs if run.id not in known]:
        leaders = [str(number) for number in dict.fromkeys(run.parent for run in new)]
        whose = f"run{'s' * (len(leaders) > 1)} {', '.join(leaders)}"
        notify(f"Added {len(new)} run{'s' * (len(new) > 1)} to {sweep.name}, with other seeds for {whose}.")
    else:
        notify(f"The leaders of {sweep.name} need no more runs.")
    return sweep


def stage_changes(connection: Connection, name: str, run: int, changes: Mapping[str, Any]) -> Tree:
    """Checks changes to a run, and uploads the data and functions that they name. Returns the changed spec."""
    api = connection.controller()
    parent = api.config(name, run)
    spec = clone_values(parent, _without_objects(changes, parent)) | {"trainer": parent.trainer}
    spec.pop("baseline", None)  # No spec has this key. The controller takes it from the parent.
    if not parent.trainer_info.trains:  # Such a spec may have no default objective.
        spec["objective"] = api.sweep(name).objective
    with stage(SpecSource(spec, Path.cwd()), connection.catalog()) as staged:
        api.upload(staged.uploads.values())
    for note in staged.notes:
        notify(f"warning: {note}")
    return staged.spec


def _without_objects(changes: Mapping[str, Any], parent: RunConfig) -> Tree:
    """Converts config objects, so that further changes merge with them, and their defaults win over the parent."""
    converted = dict(changes)
    if "args" in changes:
        has_class = bool(changes.get("trainer_class", parent.trainer_class))
        converted["args"] = args_fields(changes["args"], parent.trainer, has_class)
    if "lora" in changes:
        converted["lora"] = lora_fields(changes["lora"], also=(parent.lora or {}).keys() - {"task_type"})
    return converted
