"""Submits specs to a fleet. All the specs are checked before a fleet is started."""

import graphlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tunefleet.display.terminal import notify
from tunefleet.fleet.connection import Connection
from tunefleet.submit.spec_file import SpecSource
from tunefleet.submit.staging import Staged, stage
from tunefleet_common.data.chat_traits import on_unchecked_template
from tunefleet_common.errors import Fault, InputError, SpecError, suggest
from tunefleet_common.protocol.views import SweepView
from tunefleet_common.spec.catalog import Catalog


@contextmanager
def explaining(source: SpecSource) -> Iterator[None]:
    """Adds the spec's file and line to each fault of a SpecError that the block raises."""
    try:
        yield
    except SpecError as error:
        raise source.explain(error) from None


@contextmanager
def stage_all(sources: Sequence[SpecSource], catalog: Catalog) -> Iterator[list[tuple[SpecSource, Staged]]]:
    """Stages all the specs, and orders them so that each sweep comes after the sweeps that it starts from."""
    with ExitStack() as stack:
        staged = []
        for source in sources:
            with explaining(source):
                staged.append(stack.enter_context(stage(source, catalog)))
            for note in staged[-1].notes:
                notify(f"warning: {note}")
        yield _parents_first(list(zip(sources, staged, strict=True)))


def submit_all(
    connection: Connection, sources: Sequence[SpecSource], replace: bool, waits: bool = True
) -> Iterator[SweepView]:
    """`waits` says whether the caller stays to see the warnings that come once a worker has built a run."""
    with stage_all(sources, connection.catalog()) as ordered:
        require_parents(connection, ordered)
        api = connection.controller(max(each.group_size for _, each in ordered))
        for source, each in ordered:
            api.upload(each.uploads.values())
            with explaining(source):
                sweep = api.submit(each.spec, connection.settings.user, replace)
            connection.warn(sweep)
            count = len(sweep.runs) + sweep.trials_left
            notify(f"Submitted {sweep.name}, with {count} run{'s' * (count != 1)}.")
            if freed := sum(run.is_freed for run in sweep.runs):
                notify(
                    f"warning: `tunefleet gc` has freed {freed} of them, which only a clone or --replace trains again."
                )
            if each.left_to_template and not waits:
                notify(f"warning: {on_unchecked_template(each.left_to_template, sweep.name)}")
            yield sweep


def require_parents(connection: Connection, specs: list[tuple[SpecSource, Staged]]) -> None:
    known = {staged.spec["name"] for _, staged in specs}
    if any(staged.parents for _, staged in specs):
        known |= {sweep.name for sweep in connection.reader().status().sweeps}
    for source, staged in specs:
        for name in [name for name in staged.parents if name not in known]:
            hint = suggest(name, known - {staged.spec["name"]}, "other sweeps")
            problem = f"there is no sweep named '{name}'. Submit that one too. {hint}"
            raise source.explain(SpecError([Fault(("model", "sweep"), problem)]))


def _parents_first(specs: list[tuple[SpecSource, Staged]]) -> list[tuple[SpecSource, Staged]]:
    graph = {staged.spec["name"]: staged.parents for _, staged in specs}
    for name in graph:
        if len(files := [str(source.path) for source, staged in specs if staged.spec["name"] == name]) > 1:
            raise InputError(f"{' and '.join(files)} are both named '{name}'. Give each a `name` of its own.")
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = " starts from ".join(reversed(error.args[1]))
        raise InputError(f"These sweeps form a cycle: {cycle}. Give one of them a model by its name.") from None
    return sorted(specs, key=lambda pair: order.index(pair[1].spec["name"]))
