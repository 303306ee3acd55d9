"""Finds where a run's weights or logs differ from those of plain TRL, to the bit."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunefleet_common.spec.trainers import LOSS_PER_TOKEN

_TIMINGS = ("runtime", "per_second", "step_time", "preparation_time")
_POSITION = ("epoch", "num_input_tokens_seen")
"""The keys that give a log's position in the run. An evaluation's log has them too."""

Log = dict[str, Any]


def weight_difference(folder: Path, plain_folder: Path) -> str | None:
    ours, theirs = _read_tensors(folder), _read_tensors(plain_folder)
    if not theirs or ours.keys() != theirs.keys():
        return f"the models have different tensors: {len(ours)} against {len(theirs)}"
    if differing := [name for name in sorted(theirs) if ours[name] != theirs[name]]:
        return f"the weights differ in {len(differing)} of {len(theirs)} tensors, such as {differing[0]}"
    return None


def _read_tensors(folder: Path) -> dict[str, Any]:
    """Each tensor's dtype, shape and bytes."""
    from safetensors import deserialize  # The light client lacks it, and must get as far as refusing the selftest.

    files = folder.glob("*.safetensors")
    contents = [deserialize(file.read_bytes()) for file in files]  # type: ignore[no-untyped-call]
    return {name: tensor for content in contents for name, tensor in content}


def without_timings(log: Mapping[str, Any]) -> Log:
    return {name: value for name, value in log.items() if name != "step" and not name.endswith(_TIMINGS)}


def by_step(history: Sequence[Mapping[str, Any]]) -> dict[int, Log]:
    logs: dict[int, Log] = {}
    for entry in history:
        logs.setdefault(entry["step"], {}).update(without_timings(entry))
    return logs


def log_difference(
    history: Sequence[Mapping[str, Any]], plain_logs: Mapping[int, Log], final_evaluation: Log | None
) -> str | None:
    """Describes the first difference from plain TRL's logs, or returns None.

    A run may have more evaluations than plain TRL, but the run's last evaluation must be of the final model.
    """
    logs = by_step(history)
    if len(logs) != len(history):
        return "a step is in the history twice"
    for step in sorted(logs.keys() | plain_logs.keys()):
        theirs = plain_logs.get(step, {})
        ours = _without_added_evaluation(logs.get(step, {}), theirs)
        if difference := _first_difference(ours, theirs):
            return f"the logs differ at step {step}: {difference}"
    if final_evaluation:
        last = {name: value for name, value in logs[max(logs)].items() if name in final_evaluation}
        if difference := _first_difference(last, final_evaluation):
            return f"the last evaluations differ: {difference}"
    return None


def _without_added_evaluation(ours: Log, theirs: Log) -> Log:
    ours = {name: value for name, value in ours.items() if name != LOSS_PER_TOKEN}  # TRL has no such metric.
    if "eval_loss" not in ours or "eval_loss" in theirs:
        return ours
    added = [name for name in ours if name.startswith("eval_") or (name in _POSITION and not theirs)]
    return {name: value for name, value in ours.items() if name not in added}


def _first_difference(ours: Log, theirs: Log) -> str | None:
    for name in sorted(ours.keys() | theirs.keys()):
        our_value, their_value = ours.get(name, "missing"), theirs.get(name, "missing")
        if our_value != their_value:
            return f"{name} is {our_value}, and under plain TRL {their_value}"
    return None
