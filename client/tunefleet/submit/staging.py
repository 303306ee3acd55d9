"""Stages a spec for submission: checks the spec, and writes its data and functions to files for upload."""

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
from tunefleet_common.data.rows import Shape
from tunefleet_common.errors import Fault, InputError, KeyPath, SpecError
from tunefleet_common.spec import space
from tunefleet_common.spec.catalog import Catalog
from tunefleet_common.spec.config import Upload, digest
from tunefleet_common.spec.plan import DATA_KEYS, FUNCTION_KEYS, Plan, by_content, make_plan, normalize, parents_of
from tunefleet_common.spec.size_limits import require_bounded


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
        spec, catalog = with_base_trainer(normalize(values), self._folder, catalog)
        for keys, replace in ((DATA_KEYS, self._source), (FUNCTION_KEYS, self._function)):
            for key in keys:
                spec = space.rewrite(spec, key, partial(replace, tuple(key.partition(".*")[0].split("."))))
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

        hashes = {}
        for number, source in self._sources.items():
            with self._collecting(source.key):
                hashes[number] = self._write(line for line, _ in source.read())
        self._raise_faults()
        spec = space.rewrite_all(spec, DATA_KEYS, partial(_with_hash, hashes))
        notes = [note for source in self._sources.values() for note in source.notes]
        named = {"name": f"sweep-{digest(by_content(spec))[:8]}"} | spec
        return Staged(named, self._uploads, notes, parents_of(plan.runs), max(run.devices_per_run for run in plan.runs))

    @contextmanager
    def _collecting(self, key: KeyPath) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._faults.append(Fault(key, str(error)))

    def _raise_faults(self) -> None:
        if self._faults:
            raise SpecError(self._faults)

    def _write(self, blocks: Iterable[bytes]) -> str:
        content = self._spool.add(blocks)
        self._uploads[content.sha256] = content
        return content.sha256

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
        if not isinstance(value, str) and not callable(value):
            return value
        with self._collecting(key):
            function, bundle = functions.pack(value, self._folder)
            code = bundle and self._write([bundle.model_dump_json().encode()])
            return function.model_copy(update={"code": code}).model_dump(exclude_none=True)
        return {"call": "faulty"}

    def _find_shapes(self, plan: Plan) -> None:
        for run in plan.runs:
            for upload in (run.data.train, run.data.eval) if run.data.format is None else ():
                source = self._sources.get(upload.upload) if isinstance(upload, Upload) else None
                if source and Shape.of(run) not in source.shapes:
                    source.shapes.append(Shape.of(run))


def _with_hash(hashes: dict[str, str], value: Any) -> Any:
    if isinstance(value, dict) and value.get("upload") in hashes:
        return value | {"upload": hashes[value["upload"]]}
    return value
