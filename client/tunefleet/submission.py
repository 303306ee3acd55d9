"""Submits specs: all are checked before a fleet is started for any of them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tunefleet.connection import Connection
from tunefleet.specfile import SpecSource
from tunefleet.staging import stage
from tunefleet.terminal import notify
from tunefleet_common.errors import SpecError
from tunefleet_common.results import SweepView


@contextmanager
def explaining(source: SpecSource) -> Iterator[None]:
    """Adds the file and line to each fault."""
    try:
        yield
    except SpecError as error:
        raise source.explain(error) from None


def submit_all(connection: Connection, sources: Sequence[SpecSource], replace: bool) -> Iterator[SweepView]:
    catalog = connection.catalog()
    with ExitStack() as stack:
        staged = []
        for source in sources:
            with explaining(source):
                staged.append(stack.enter_context(stage(source, catalog)))
            for note in staged[-1].notes:
                notify(f"warning: {note}")
        api = connection.controller()
        for source, each in zip(sources, staged, strict=True):
            api.upload(each.uploads.values())
            with explaining(source):
                sweep = api.submit(each.spec, connection.settings.user, replace)
            connection.warn(sweep)
            count = len(sweep.runs) + sweep.trials_left
            notify(f"Submitted {sweep.name}, with {count} run{'s' * (count != 1)}.")
            yield sweep
