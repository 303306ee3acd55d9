"""Results as the store holds them, which can be read with the fleet down."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from tunefleet_common.config import RunConfig
from tunefleet_common.errors import NotFoundError
from tunefleet_common.formats import check_store
from tunefleet_common.messages import RunKey
from tunefleet_common.results import FleetView, RunHistory, SweepBrief, SweepView, unknown_sweep
from tunefleet_common.store import Store, write_atomically


class Archive:
    def __init__(self, store: Store) -> None:
        self._store = store

    def write_sweep(self, sweep: SweepView) -> None:
        """Models are recorded by their location, so that the store can be moved."""
        stored = sweep.model_copy(update={"runs": [run.model_copy() if run.models else run for run in sweep.runs]})
        _move_models(stored, lambda folder: folder.removeprefix(f"{self._store.root}/"))
        write_atomically(self._store.summary(sweep.id), stored.to_json().encode())

    def write_history(self, run: RunKey, history: RunHistory) -> None:
        write_atomically(self._store.history(run), history.model_dump_json().encode())

    def _sweeps(self) -> dict[str, SweepView]:
        check_store(self._store.root)
        sweeps = (SweepView.model_validate_json(path.read_bytes()) for path in self._store.summaries())
        return {sweep.name: sweep for sweep in sweeps}

    def status(self) -> FleetView:
        sweeps = [SweepBrief(name=name, state=sweep.state) for name, sweep in self._sweeps().items()]
        return FleetView(workers=[], sweeps=sweeps)

    def sweep(self, name: str, history: bool = False) -> SweepView:
        sweeps = self._sweeps()
        if name not in sweeps:
            raise unknown_sweep(name, sweeps)
        sweep = sweeps[name]
        _move_models(sweep, lambda location: str(self._store.path(location)))
        for run in sweep.runs if history else ():
            run.add(self.history(sweep, run.id))
        return sweep

    def history(self, sweep: SweepView, run: int) -> RunHistory:
        path = self._store.history(RunKey(sweep.id, run))
        return RunHistory.model_validate_json(path.read_bytes()) if path.exists() else RunHistory()

    def configs(self, sweep: SweepView) -> dict[int, RunConfig]:
        runs = json.loads(self._store.definitions(sweep.id).read_bytes())["runs"]
        return {run.id: RunConfig.model_validate(runs[str(run.id)]["config"]) for run in sweep.runs}

    def log(self, sweep: SweepView, run: int, tail: int | None = None) -> str:
        return read_log(self._store, RunKey(sweep.id, sweep.run(run).id), tail)

    def model_files(self, name: str, run: int, step: int | None) -> dict[str, int]:
        return {file: path.stat().st_size for file, path in model_files(self.sweep(name), run, step).items()}

    def read_model_file(self, name: str, run: int, step: int | None, file: str) -> Iterator[bytes]:
        with model_files(self.sweep(name), run, step)[file].open("rb") as source:
            while block := source.read(1 << 20):
                yield block


def _move_models(sweep: SweepView, move: Callable[[str], str]) -> None:
    for run in [run for run in sweep.runs if run.models]:
        run.model = run.model and move(run.model)
        run.models = {step: move(folder) for step, folder in run.models.items()}


def read_log(store: Store, run: RunKey, tail: int | None) -> str:
    """With a `tail`, only the lines within so many bytes of the end."""
    if not (path := store.log(run)).exists():
        return ""
    with path.open("rb") as file:
        start = file.seek(0 if tail is None else max(0, path.stat().st_size - tail))
        text = file.read().decode(errors="replace")
    if start:
        text = "[Earlier lines are left out. `tunefleet logs` prints them all.]\n" + text.split("\n", 1)[-1]
    # A progress bar redraws itself after each carriage return; only its last frame is worth reading.
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def model_files(sweep: SweepView, run_id: int, step: int | None) -> dict[str, Path]:
    """The files of a run's model, by their names within its folder. With no step, it is the one where it ended."""
    run = sweep.run(run_id)
    if (location := run.model if step is None else run.models.get(step)) is None:
        problem = f"is {run.state}, so it has no model" if step is None else f"has no model at step {step}"
        if run.saving:
            fix = "A worker has yet to write it; if the fleet is down, `tunefleet up` goes on."
        elif run.models:
            fix = f"It has models at the steps {', '.join(map(str, sorted(run.models)))}; name one with --step."
        else:
            fix = "A run gets one when it completes, or when it is stopped after its first step."
        raise NotFoundError(f"Run {run.id} of '{sweep.name}' {problem}. {fix}")
    folder = Path(location)
    if not folder.is_dir():
        raise NotFoundError(f"The model of run {run.id} is gone from {folder}. Put that folder back.")
    return {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
