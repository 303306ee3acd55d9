"""Finds the step that `export --step` means."""

from tunefleet.display.tables import number
from tunefleet.display.terminal import notify
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.views import SweepView, badness


def chosen_step(sweep: SweepView, run_id: int, at: int | str | None) -> int | None:
    """`at` is a step, "best", or None for the run's own model. `sweep` must have its histories for "best"."""
    if at == "best":
        return best_step(sweep, run_id)
    if at is not None and not str(at).isdecimal():
        raise InputError(f"'{at}' is not a step. Give a step's number, or best.")
    return None if at is None else int(at)


def best_step(sweep: SweepView, run_id: int) -> int | None:
    """None for a run that does not train or has been freed. Asking for its model then says why it has none."""
    run, direction = sweep.run(run_id), sweep.objective[sweep.metric]
    if run.is_freed or not sweep.is_trained(run):
        return None
    if run.selected_step is not None and run.selected_step in run.models:
        return run.selected_step
    scores = {int(row["step"] or 0): row[sweep.metric] for row in run.history or () if sweep.metric in row}
    best_first = sorted(scores.keys() - {0}, key=lambda step: (badness(scores[step], direction), -step))
    if (kept := next((step for step in best_first if step in run.models), None)) is None:
        raise InputError(
            f"Run {run.id} has no model at a step that logged {sweep.metric}. Name a step, or leave it out."
        )
    if scores[best := best_first[0]] != scores[kept]:
        notify(
            f"warning: run {run.id} was best at step {best}, with {sweep.metric} {number(scores[best])}, but has no "
            f"model from there. This is the model of step {kept}, with {number(scores[kept])}. Set cadence.model to "
            f"keep more models, such as {{chunks: 1}}."
        )
    if 0 in scores and badness(scores[kept], direction) > badness(scores[0], direction):
        notify(
            f"warning: this model is worse than the one that run {run.id} started from. It has {sweep.metric} "
            f"{number(scores[kept])}, and the start had {number(scores[0])}."
        )
    return kept
