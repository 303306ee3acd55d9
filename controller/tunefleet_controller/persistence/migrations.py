"""Reads the records that earlier releases stored."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from tunefleet_controller.scheduler.run_record import Run

_FORMAT_1_FIELDS = {
    "saves": {
        "snapshot": "snapshot",
        "checkpoint": "checkpoint",
        "checkpoint_due_at": "checkpoint_due_at",
        "checkpoint_wanted": "checkpoint_wanted",
        "moving": "is_moving",
        "checkpoint_problem": "checkpoint_problem",
        "unsaved_since": "unsaved_since",
        "written": "model_locations",
        "rotating": "rotating_steps",
        "unwritable_step": "unwritable_step",
    },
    "failures": {
        "error": "error",
        "bad_input": "is_bad_input",
        "retries": "retries",
        "strikes": "since_commit",
        "setbacks": "since_furthest_step",
        "alone": "needs_whole_gpu",
        "outgrown": "outgrown_memory",
    },
    "progress": {
        "total_steps": "total_steps",
        "furthest_step": "furthest_step",
        "reported_step": "reported_step",
        "seconds_per_step": "seconds_per_step",
        "metrics": "metrics",
        "throughput": "throughput",
        "means": "means",
        "curve": "curve",
    },
    "pruning": {
        "spared": "is_exempt",
        "cohort": "cohort",
        "rungs": "rung_scores",
        "cleared": "cleared_rung",
        "held": "is_held",
        "best_score": "best_score",
        "scores_since_best": "scores_since_best",
        "scored_step": "scored_step",
    },
}
"""For each group of a run's record, the fields' old and new names. Format 1 has no groups."""


def _group_fields(record: Any) -> Any:
    if not isinstance(record, dict) or "saves" in record:  # pydantic reports a record that is no mapping.
        return record
    return record | {
        group: {new: record[old] for old, new in names.items() if old in record}
        for group, names in _FORMAT_1_FIELDS.items()
    }


StoredRun = Annotated[Run, BeforeValidator(_group_fields)]
"""A run's record in any format."""
