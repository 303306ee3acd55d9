"""The selftest's plain TRL and its comparison of logs, in the form that tests need."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from tunefleet.selftest.comparison import by_step, log_difference, without_timings
from tunefleet_gpuworker.selftest.plain import load_model, make_trainer, reset_libraries, train

__all__ = [
    "Outcome",
    "assert_same",
    "by_step",
    "load_model",
    "make_trainer",
    "plain_trl",
    "read_weights",
    "reset_libraries",
    "train",
    "without_timings",
]


@dataclass
class Outcome:
    weights: dict
    logs: dict
    """Each step's values, by step."""
    final_evaluation: dict | None = None


def read_weights(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def plain_trl(spec, device="cpu"):
    """Trains a spec with no choices, whose data are lists of rows in TRL's own shapes."""
    with tempfile.TemporaryDirectory() as folder:
        history, evaluation = train(spec, device, Path(folder))
        return Outcome(read_weights(folder), by_step(history), evaluation and without_timings(evaluation))


def assert_same(model_folder, history, expected):
    """Bit for bit. A run may have evaluations beside TRL's own, and its last must be that of the final model."""
    weights = read_weights(model_folder)
    assert weights.keys() == expected.weights.keys()
    assert weights, "no weights were compared"
    for name, tensor in expected.weights.items():
        assert weights[name].dtype == tensor.dtype, f"the weights' dtypes differ in {name}"
        assert torch.equal(weights[name], tensor), f"the weights differ in {name}"
    difference = log_difference(history, expected.logs, expected.final_evaluation)
    assert difference is None, difference
