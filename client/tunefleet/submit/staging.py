"""Stages a spec for submission: checks the spec, and writes its data and functions to files for upload."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tunefleet.datafiles.spool import Spool, Spooled, require_uploadable
from tunefleet.submit import functions
from tunefleet.submit.data_sources import Source
from tunefleet.submit.plain_values import make_plain
from tunefleet.submit.spec_file import SpecSource
from tunefleet.submit.trainer_classes import with_base_trainer
from tunefleet_common.data.mixing import require_mixable, shape_for, worded_for_an_entry
from tunefleet_common.data.rows import Shape
from tunefleet_common.errors import Fault, InputError, KeyPath, SpecError
from tunefleet_common.limits import MAX_MIXTURE_ENTRIES
from tunefleet_common.spec import mixtures, space, team_settings
from tunefleet_common.spec.budgets import next_time_of_day
from tunefleet_common.spec.by_content import by_content
from tunefleet_common.spec.catalog import Catalog
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.data_spec import Upload
from tunefleet_common.spec.key_patterns import DATA_KEYS, FUNCTION_KEYS, SOURCE_KEYS
from tunefleet_common.spec.long_forms import normalize
from tunefleet_common.spec.plan import Plan, make_plan, parents_of
from tunefleet_common.spec.size_limits import require_bounded
from tunefleet_common.spec.strict import digest


@dataclass(frozen=True)
class Staged:
    spec: space.Tree
    uploads: dict[str, Spooled]
    """The uploads, by their SHA-256. They can be read until the `stage` block ends."""
    notes: list[str]
    parents: list[str]
    """The names of the sweeps that this sweep starts from."""
    group_size: int
    """The most devices that one of its runs takes."""
    left_to_template: set[str]
    """What the rows hold that only the chat template can show to be trained on."""


@contextmanager
def stage(source: SpecSource, catalog: Catalog) -> Iterator[Staged]:
    """Checks the spec and each file's first row before reading the other rows. One SpecError holds all their faults."""
    require_bounded(source.values, with_rows=True)
    with closing(Spool()) as spool:
        yield _Stager(source.folder, spool).stage(source.values, catalog)


class _Stager:
    def __init__(self, folder: Path, spool: Spool) -> None:
        self._folder, self._spool = folder, spool
        self._sources: dict[str, Source] = {}
        """Keyed by a placeholder number, which stands in for the hash until the source has been read."""
        self._uploads: dict[str, Spooled] = {}
        self._faults: list[Fault] = []

    def stage(self, values: space.Tree, catalog: Catalog) -> Staged:
        spec = normalize(values)
        for key in DATA_KEYS:
            spec = space.rewrite(spec, key, partial(self._data, _path_of(key)))
        spec = space.rewrite_all(spec, FUNCTION_KEYS, _with_one_call)
        spec, catalog = with_base_trainer(spec, self._folder, catalog)
        for key in FUNCTION_KEYS:
            spec = space.rewrite(spec, key, partial(self._function, _path_of(key)))
        require_bounded({key: spec[key] for key in ("data", "configs") if key in spec})  # Now without the rows.
        spec = make_plain(spec, self._folder)
        try:
            self._find_shapes(plan := make_plan({"name": "unnamed"} | spec, catalog))
        except SpecError as error:
            self._faults[:0] = error.faults
        for source in self._sources.values():
            with self._collecting(source.key):
                require_uploadable(source.size_on_disk)
                source.check_first_rows()
        self._raise_faults()
        self._check_mixtures(plan)
        self._raise_faults()

        hashes = {}
        for number, source in self._sources.items():
            with self._collecting(source.key):
                hashes[number] = self._write(line for line, _ in source.read())
        self._raise_faults()
        spec = space.rewrite_all(spec, SOURCE_KEYS, partial(_with_hash, hashes))
        notes = [note for source in self._sources.values() for note in source.notes]
        trained = {key: spec[key] for key in spec if key not in team_settings.KEYS}
        named = {"name": f"sweep-{digest(by_content(trained))[:8]}"} | spec
        if (budget := plan.settings.budget) and budget.until:
            ends_at = next_time_of_day(budget.until, after=time.time())
            named["budget"] = spec["budget"] | {"ends_at": ends_at.isoformat()}
        left_to_template = {each for source in self._sources.values() for each in source.left_to_template}
        group_size = max(run.devices_per_run for run in plan.runs)
        return Staged(named, self._uploads, notes, parents_of(plan.runs), group_size, left_to_template)

    @contextmanager
    def _collecting(self, key: KeyPath) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            is_of_entry = isinstance(key[-1], int)
            self._faults.append(Fault(key, worded_for_an_entry(str(error)) if is_of_entry else str(error)))

    def _raise_faults(self) -> None:
        if self._faults:
            raise SpecError(self._faults)

    def _write(self, blocks: Iterable[bytes]) -> str:
        content = self._spool.add(blocks)
        self._uploads[content.sha256] = content
        return content.sha256

    def _data(self, key: KeyPath, value: Any) -> Any:
        """`value` is a source, a mixture, or changes to some of a mixture's entries."""
        if space.is_by_position(value):
            return {position: self._entry((*key, int(position)), entry) for position, entry in value.items()}
        if not mixtures.is_mixture(value):
            return self._source(key, value)
        if len(value) > MAX_MIXTURE_ENTRIES:
            raise SpecError([Fault(key, f"{mixtures.TOO_MANY_ENTRIES}.")])
        return [self._entry((*key, position), entry) for position, entry in enumerate(value)]

    def _entry(self, key: KeyPath, entry: Any) -> Any:
        return space.rewrite({"entry": mixtures.as_entry(entry)}, "entry.file", partial(self._source, key))["entry"]

    def _source(self, key: KeyPath, value: Any) -> Any:
        number = f"{len(self._sources):064x}"
        with self._collecting(key):
            if (source := Source.of(key, value, self._folder)) is None:
                return value
            same = (n for n, each in self._sources.items() if each.files == source.files and each.rows is source.rows)
            number = next(same, number)
            return {"upload": number, "name": self._sources.setdefault(number, source).name}
        return {"upload": "f" * 64, "name": "faulty"}

    def _function(self, key: KeyPath, value: Any) -> Any:
        written = value if space.is_function(value) else {"call": value}
        is_packed = not written.keys().isdisjoint(("code", "source"))  # As are the functions of a clone's parent.
        if is_packed or not (isinstance(written["call"], str) or callable(written["call"])):
            return value
        with self._collecting(key):
            function, bundle = functions.pack(written["call"], self._folder)
            code = bundle and self._write([bundle.model_dump_json().encode()])
            return written | function.model_copy(update={"code": code}).model_dump(exclude_defaults=True)
        return {"call": "faulty"}

    def _readable(self, run: RunConfig, split: str) -> Iterator[tuple[Source, Shape]]:
        """The run's sources whose rows can be shaped here: those that are read here, and have no `format`."""
        for entry in run.data.entries_of(run.data.sources[split]):
            if entry.format is None and isinstance(entry.file, Upload) and entry.file.upload in self._sources:
                yield self._sources[entry.file.upload], shape_for(entry, Shape.of(run))

    def _find_shapes(self, plan: Plan) -> None:
        for run in _with_distinct_data(plan):
            for split in run.data.sources:
                for source, shape in self._readable(run, split):
                    if shape not in source.shapes:
                        source.shapes.append(shape)

    def _check_mixtures(self, plan: Plan) -> None:
        for run in _with_distinct_data(plan):
            for split in run.data.sources:
                first_rows = [(source.name, source.first_rows[shape]) for source, shape in self._readable(run, split)]
                with self._collecting(("data", split)):
                    require_mixable(Shape.of(run), first_rows)


def _with_distinct_data(plan: Plan) -> Iterable[RunConfig]:
    return {run.data_key: run for run in plan.runs}.values()


def _path_of(key: str) -> KeyPath:
    return tuple(key.partition(".*")[0].split("."))


def _with_one_call(function: Any) -> Any:
    """Turns a choice in `call` into a choice of functions, since each of them has its own code."""
    if not space.is_function(function):
        return function
    return space.for_each_option(function["call"], lambda call: function | {"call": call})


def _with_hash(hashes: dict[str, str], value: Any) -> Any:
    if isinstance(value, dict) and value.get("upload") in hashes:
        return value | {"upload": hashes[value["upload"]]}
    return value
