"""The `Sweep` and `Run` classes of the Python API. They cache no results: each call asks the fleet."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from tunefleet.datafiles.paths import resolve
from tunefleet.display import notebook
from tunefleet.display.terminal import notify
from tunefleet.display.ties import frame_columns
from tunefleet.fleet.connection import Connection
from tunefleet.operations import evaluate, steering
from tunefleet.operations.export import ExportOptions, export_model
from tunefleet.operations.importance import importance_frame, read_importance
from tunefleet.operations.late_models import await_models
from tunefleet.operations.predictions import predictions_frame, read_predictions
from tunefleet.operations.report import write_report
from tunefleet.operations.waiting import follow
from tunefleet_common.errors import InputError, NotFoundError
from tunefleet_common.protocol.messages import Sample, curves_of
from tunefleet_common.protocol.views import RunView, SweepView, reference_to
from tunefleet_common.spec.config import Start
from tunefleet_common.spec.policies import Priority

if TYPE_CHECKING:
    import pandas

    from tunefleet.operations.compare import Comparison


class Sweep:
    """A handle on a sweep. If the sweep is replaced, the handle follows it to its new name, such as `NAME.1`."""

    def __init__(self, connection: Connection, name: str, id: str | None = None) -> None:
        self._connection, self._id = connection, id
        self.name = name

    def __repr__(self) -> str:
        return f"<Sweep {self.name!r}>"

    def _repr_html_(self) -> str:
        return notebook.as_html(self._view())

    def _view(self, history: bool = False) -> SweepView:
        view = self._connection.reader().sweep(reference_to(self._id) if self._id else self.name, history)
        self.name, self._id = view.name, view.id
        return view

    @property
    def _reference(self) -> str:
        return reference_to(self._id or self._view().id)

    @property
    def state(self) -> str:
        return self._view().state

    @property
    def priority(self) -> str:
        return self._view().priority

    def set_priority(self, priority: Priority) -> None:
        """A sweep that gets a higher priority than the others takes their devices at their next step."""
        steering.set_priority(self._connection, self._reference, priority)

    @property
    def tags(self) -> list[str]:
        return self._view().tags

    @property
    def runs(self) -> dict[int, "Run"]:
        """The runs by id, from 1."""
        return _Runs(self, self._view())

    def wait(self, timeout: float | None = None) -> Self:
        """Shows progress until every run has ended. Interrupting the wait leaves the sweep running.

        Raises TimeoutError after `timeout` seconds.
        """
        (view,) = follow(self._connection, [self._reference], timeout)
        self.name = view.name
        return self

    def results(self) -> "pandas.DataFrame":
        """Returns a row per run, best first: id, state, step, the values in which runs differ, and latest metrics.

        A sweep with `baselines` also has the column `is_baseline`. With `trainer: none`, a step is an answered prompt.
        """
        import pandas

        sweep = self._view()
        has_baselines = any(run.is_baseline for run in sweep.runs)
        rows = [
            {"run": run.id, "state": run.state, "step": run.step, "total_steps": run.total_steps}
            | ({"is_baseline": run.is_baseline} if has_baselines else {})
            | run.params
            | run.scores
            | (run.model_dump(include={"is_set_aside", "partial_score", "partial_rows"}) if sweep.has_rounds else {})
            | frame_columns(run)
            | ({"pareto": run.pareto} if len(sweep.objective) > 1 else {})
            | {name: value for name, value in run.metrics.items() if name not in run.scores}
            | curves_of({}, run.throughput)
            | {"parent": run.parent, "reason": run.reason, "error": run.error}
            for run in sweep.ranking()
        ]
        return pandas.DataFrame(rows)

    def history(self) -> "pandas.DataFrame":
        """Returns a row for each run and each step at which the run logged something."""
        import pandas

        rows = [{"run": run.id, **row} for run in self._view(history=True).runs for row in run.history or []]
        return pandas.DataFrame(rows, columns=None if rows else ["run", "step"])

    def evaluate(
        self, data: Any, runs: Sequence["int | Run"] | None = None, *, predictions: str | os.PathLike[str] | None = None
    ) -> "pandas.DataFrame":
        """Scores the completed runs, or `runs`, on `data`, which takes any form of `data.train`.

        Returns a row per run, best first. The finding and its caveats are printed, and kept in the frame's
        `attrs["finding"]` and `attrs["notes"]`. With `predictions`, each eval row's result is written to that file.
        """
        import pandas

        numbers = None if runs is None else [self._id_of(run) for run in runs]
        path = None if predictions is None else resolve(Path(), predictions)
        evaluation = evaluate.evaluate(self._connection, self._reference, numbers, data, path)
        has_baselines = any(run.is_baseline for run in evaluation.runs)
        frame = pandas.DataFrame([evaluate.frame_row(run, has_baselines) for run in evaluation.runs])
        frame.attrs |= {"finding": evaluation.finding, "notes": evaluation.interval_notes}
        for line in filter(None, [evaluation.finding, *evaluation.interval_notes]):
            notify(line)
        return frame

    def _id_of(self, run: "int | Run") -> int:
        if isinstance(run, Run) and run.sweep._reference != self._reference:
            raise InputError(f"{run!r} is not a run of '{self.name}'. Evaluate it through its own sweep.")
        return run.id if isinstance(run, Run) else run

    def importance(self) -> "pandas.DataFrame":
        """Returns a row per parameter, with the share of the variation among the runs that it explains alone.

        The caveats are printed, and kept in the frame's `attrs["notes"]`. Raises InputError if the sweep cannot tell.
        """
        return importance_frame(read_importance(self._connection.reader(), self._reference))

    def confirm(self, top: int = 3, seeds: int = 3) -> Self:
        """Adds seeds to the `top` best configurations until each has `seeds`, and waits for the new runs."""
        steering.confirm(self._connection, self._reference, top, seeds)
        return self.wait()

    def best(self) -> "Run":
        """Returns the top-ranked run. Warns if an unfinished run leads, or if training made the best model worse."""
        sweep = self._view()
        if sweep.best is None:
            but = ", apart from the baselines" if any(run.is_scored for run in sweep.runs) else ""
            raise NotFoundError(f"No run of '{self.name}' has a value of {sweep.metric}{but}. Name a run by its id.")
        for notice in sweep.notices:
            notify(f"warning: {notice}")
        return Run(self, sweep.best)

    def stop(self) -> None:
        """Stops every run at its next step."""
        steering.order(self._connection, "stop", self._reference, None)

    def resume(self) -> None:
        """Resumes the stopped and failed runs. To resume a pruned run, call `Run.resume`."""
        steering.order(self._connection, "resume", self._reference, None)

    def delete(self) -> None:
        """Removes the sweep, with its models, checkpoints and logs."""
        steering.order(self._connection, "delete", self._reference, None)

    def report(self, to: str | os.PathLike[str]) -> Path:
        """Writes the results as one self-contained HTML page."""
        return write_report(self._connection.reader(), self._reference, resolve(Path(), to))

    def logs(self) -> str:
        """Returns the logs of all runs, each under a heading."""
        return "\n".join(f"==> run {run.id} <==\n{run.logs()}" for run in self.runs.values())


class _Runs(dict[int, "Run"]):
    def __init__(self, sweep: Sweep, view: SweepView) -> None:
        super().__init__({run.id: Run(sweep, run.id) for run in view.runs})
        self._view = view

    def __missing__(self, run_id: int) -> "Run":
        raise self._view.unknown_run(run_id)


class Run:
    def __init__(self, sweep: Sweep, id: int) -> None:
        self.sweep, self.id = sweep, id

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.sweep.name!r}>"

    def _repr_html_(self) -> str:
        sweep = self.sweep._view()
        return notebook.as_html(sweep, [sweep.run(self.id)])

    def _view(self) -> RunView:
        return self.sweep._view().run(self.id)

    @property
    def state(self) -> str:
        return self._view().state

    @property
    def params(self) -> dict[str, Any]:
        """The values in which this run differs from the others, under dotted keys."""
        return self._view().params

    @property
    def step(self) -> int:
        return self._view().step

    @property
    def metrics(self) -> dict[str, float | None]:
        """The latest value of each logged metric."""
        return dict(self._view().metrics)

    @property
    def error(self) -> str | None:
        return self._view().error

    @property
    def reason(self) -> str | None:
        """Why the run was stopped or pruned, or how it diverged."""
        return self._view().reason

    @property
    def parent(self) -> int | None:
        """The id of the run that this run was cloned from."""
        return self._view().parent

    def stop(self) -> None:
        """Returns once the run has ended its step and left its worker."""
        steering.order(self.sweep._connection, "stop", self.sweep._reference, [self.id])

    def resume(self) -> None:
        """Resumes a stopped, pruned or failed run. A pruned run is not pruned again."""
        steering.order(self.sweep._connection, "resume", self.sweep._reference, [self.id])

    def delete(self) -> None:
        """Removes the run, with its models, checkpoints and log. Its clones are not affected."""
        steering.order(self.sweep._connection, "delete", self.sweep._reference, [self.id])

    def clone(self, changes: Mapping[str, Any] | None = None, *, start: Start = "fresh") -> "Run":
        """Adds a run with this run's configuration and `changes`, such as `{"args.learning_rate": 3e-4}`.

        The clone starts `fresh`, from this run's `weights` with a new optimizer and schedule, or from its full `state`.
        """
        return Run(
            self.sweep, steering.clone(self.sweep._connection, self.sweep._reference, self.id, changes or {}, start).id
        )

    def logs(self) -> str:
        """All that the run's trainer printed."""
        return self.sweep._connection.reader().log(self.sweep._view(), self.id)

    def samples(self) -> "pandas.DataFrame":
        """Texts that were generated for the spec's `metrics`: a few at each evaluation."""
        import pandas

        sweep = self.sweep._view()
        samples = self.sweep._connection.reader().history(sweep, sweep.run(self.id).id).samples
        return pandas.DataFrame([sample.model_dump() for sample in samples], columns=list(Sample.model_fields))

    def predictions(self) -> "pandas.DataFrame":
        """Each eval row's result in the evaluation that the run's score comes from: its text, loss or reward."""
        await_models(self.sweep._connection, self.sweep._reference, [self.id])
        sweep = self.sweep._view()
        return predictions_frame(read_predictions(self.sweep._connection.reader(), sweep, self.id))

    def compare(self, other: "Run") -> "Comparison":
        """Returns this run's score minus `other`'s, with its 95% interval. `other` may be of another sweep."""
        from tunefleet.operations.compare import compare  # NumPy would slow every command's start.

        if not isinstance(other, Run):
            raise InputError(f"{other!r} is not a run. Give one such as sweep.runs[2].")
        first, second = ((run.sweep._connection, run.sweep._reference, run.id) for run in (self, other))
        comparison = compare(first, second)
        for warning in comparison.warnings:
            notify(f"warning: {warning}")
        return comparison

    def export(
        self,
        to: str | os.PathLike[str],
        *,
        merge: bool = False,
        step: int | Literal["best"] | None = None,
        format: Literal["transformers", "ollama"] = "transformers",
        bundle: bool = False,
        with_data: bool = False,
    ) -> Path:
        """Downloads the model, with its tokenizer and a model card, into a new or empty folder.

        `merge` folds an adapter into an unquantized copy of its base, on this machine's CPU. `step` chooses among the
        models that the cadence wrote. The format "ollama" merges, and adds a Modelfile. `bundle` adds a spec and the
        code that train the same weights again, and `with_data` adds the rows to those.
        """
        options = ExportOptions(merge, step, format, bundle, with_data)
        return export_model(self.sweep._connection, self.sweep._reference, self.id, resolve(Path(), to), options)
