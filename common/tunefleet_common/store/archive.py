"""Reads and writes results in the store, so that they are available while the fleet is down."""

from collections.abc import Callable, Iterator

from tunefleet_common.errors import NotFoundError
from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.protocol.views import FREED, FleetView, RunHistory, SweepBrief, SweepView, unknown_sweep
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.statistics.wording import NO_ROWS_KEPT
from tunefleet_common.store import Store, layout
from tunefleet_common.store.definitions import StoredDefinitions
from tunefleet_common.store.run_inputs import RunInputs, inputs_of

_NEVER_TRIED = "It has taken no step. Resume it by its id to train it"
_HOW_TO_ASK = "`tunefleet export`, or the dashboard's Score button, has a worker write and score its model"


class Archive:
    def __init__(self, store: Store) -> None:
        self.store = store

    def write_sweep(self, sweep: SweepView) -> None:
        """Models are recorded by their location, so that the store can be moved."""
        stored = sweep.model_copy(update={"runs": [run.model_copy() if run.models else run for run in sweep.runs]})
        _move_models(stored, self.store.location_of)
        self.store.write(layout.summary(sweep.id), stored.to_json().encode())

    def write_history(self, run: RunKey, history: RunHistory) -> None:
        self.store.write(layout.history(run), history.model_dump_json().encode())

    def sweeps(self) -> dict[str, SweepView]:
        """By name."""
        self.store.check_format()
        summaries = map(self.store.find, map(layout.summary, self.store.names(layout.SWEEPS)))
        sweeps = map(SweepView.model_validate_json, filter(None, summaries))
        return {sweep.name: sweep for sweep in sweeps}

    def status(self) -> FleetView:
        sweeps = [SweepBrief.of(sweep) for sweep in self.sweeps().values()]
        return FleetView(workers=[], sweeps=sweeps)

    def sweep(self, name: str, history: bool = False) -> SweepView:
        sweeps = self.sweeps()
        sweep = sweeps.get(name) or next((each for each in sweeps.values() if each.reference == name), None)
        if sweep is None:
            raise unknown_sweep(name, sweeps)
        _move_models(sweep, self.store.url_of)
        for run in sweep.runs if history else ():
            run.add(self.history(sweep, run.id))
        if "interval_notes" not in sweep.model_fields_set and len(sweep.runs) > 1:  # An earlier release wrote it.
            sweep.interval_notes = [NO_ROWS_KEPT]
        return sweep

    def history(self, sweep: SweepView, run: int) -> RunHistory:
        return read_history(self.store, RunKey(sweep.id, run))

    def configs(self, sweep: SweepView) -> dict[int, RunConfig]:
        runs = StoredDefinitions.model_validate_json(self.store.read(layout.definitions(sweep.id))).runs
        return {run.id: runs[run.id].config for run in sweep.runs}

    def log(self, sweep: SweepView, run: int, tail: int | None = None) -> str:
        return read_log(self.store, RunKey(sweep.id, sweep.run(run).id), tail)

    def predictions(self, sweep: SweepView, run: int) -> Predictions:
        return latest_predictions(self.store, lambda: self.sweep(sweep.reference), run)

    def inputs(self, sweep: SweepView, run: int) -> RunInputs:
        stored = StoredDefinitions.model_validate_json(self.store.read(layout.definitions(sweep.id)))
        return inputs_of(self.store, stored.sweep.resolved(stored.runs[run].config))

    def read_input(self, sweep: SweepView, run: int, location: str) -> Iterator[bytes]:
        return self.store.blocks(location)

    def model_files(self, name: str, run: int, step: int | None) -> dict[str, int]:
        return model_files(self.store, self.sweep(name), run, step)[1]

    def read_model_file(self, name: str, run: int, step: int | None, file: str) -> Iterator[bytes]:
        folder, _ = model_files(self.store, self.sweep(name), run, step)
        return self.store.blocks(f"{folder}/{file}")


def _move_models(sweep: SweepView, move: Callable[[str], str]) -> None:
    for run in [run for run in sweep.runs if run.models]:
        run.model = run.model and move(run.model)
        run.models = {step: move(folder) for step, folder in run.models.items()}


def read_history(store: Store, run: RunKey) -> RunHistory:
    return RunHistory.model_validate_json(store.find(layout.history(run)) or "{}")


def read_predictions(store: Store, location: str) -> Predictions | None:
    """None if a later evaluation has replaced the file."""
    content = store.find(location)
    return Predictions.model_validate_json(content) if content else None


def latest_predictions(store: Store, current_view: Callable[[], SweepView], run_id: int) -> Predictions:
    """Looks the run up twice if need be, since a later evaluation may replace the file in between."""
    for _ in range(2):
        sweep = current_view()
        run = sweep.run(run_id)
        if run.predictions and (predictions := read_predictions(store, run.predictions)):
            return predictions
    if run.gets_model_on_request:
        reason = f"it was set aside. {_HOW_TO_ASK}"
    elif run.is_set_aside and not run.step:
        reason = f"it was set aside. {_NEVER_TRIED}"
    elif run.predictions:
        reason = f"{store.url_of(run.predictions)} is gone. Put that file back"
    elif run.evaluated_step:
        reason = "its last evaluation kept none. Use `tunefleet evaluate --predictions FILE`"
    else:
        reason = "it has not been evaluated since its start. It needs data.eval, and a finished chunk"
    raise NotFoundError(f"Run {run.id} of '{sweep.name}' has no predictions: {reason}.")


def read_log(store: Store, run: RunKey, tail: int | None) -> str:
    """The run's log. With `tail`, only the lines within the last `tail` bytes."""
    sizes, pieces = store.files(layout.logs(run)), []
    skip = start = 0 if tail is None else max(0, sum(sizes.values()) - tail)
    for name, size in sizes.items():
        if skip < size:
            pieces.append(store.read(f"{layout.logs(run)}/{name}", skip))
        skip = max(0, skip - size)
    text = b"".join(pieces).decode(errors="replace")
    if start:
        text = "[Earlier lines are left out. `tunefleet logs` prints them all.]\n" + text.split("\n", 1)[-1]
    # A progress bar redraws itself after each carriage return; only its last frame is worth reading.
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def model_files(store: Store, sweep: SweepView, run_id: int, step: int | None) -> tuple[str, dict[str, int]]:
    """The location of a run's model, and its files' sizes. `step` defaults to the step where the run ended."""
    run = sweep.run(run_id)
    if not sweep.is_trained(run):
        raise NotFoundError(f"Run {run.id} of '{sweep.name}' only evaluates a model that it was given, and has none.")
    if (url := run.model if step is None else run.models.get(step)) is None:
        problem = f"is {run.state}, so it has no model" if step is None else f"has no model at step {step}"
        if run.is_freed:
            problem, fix = "has no model any more", FREED
        elif run.saving:
            fix = "A worker has yet to write it; if the fleet is down, `tunefleet up` resumes training."
        elif run.gets_model_on_request:
            fix = f"It was set aside. {_HOW_TO_ASK}."
        elif run.is_set_aside and not run.step:
            fix = f"{_NEVER_TRIED}."
        elif run.models:
            fix = f"It has models at the steps {', '.join(map(str, sorted(run.models)))}; name one with --step."
        else:
            fix = "A run gets one when it completes, or when it is stopped after its first step."
        raise NotFoundError(f"Run {run.id} of '{sweep.name}' {problem}. {fix}")
    if not (files := store.files(folder := store.location_of(url))):
        raise NotFoundError(f"The model of run {run.id} is gone from {url}. Put that folder back.")
    return folder, files
