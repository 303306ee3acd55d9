"""The state of the process's random number generators."""

import random
from typing import Any, TypedDict

import numpy
import torch


class RandomState(TypedDict, total=False):
    python: tuple[Any, ...]
    numpy: Any
    torch: torch.Tensor
    cuda: torch.Tensor


def get_rng() -> RandomState:
    state = RandomState(python=random.getstate(), numpy=numpy.random.get_state(), torch=torch.get_rng_state())
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def is_same_rng(first: RandomState, second: RandomState) -> bool:
    return (
        first["python"] == second["python"]
        and all(map(numpy.array_equal, first["numpy"], second["numpy"]))
        and torch.equal(first["torch"], second["torch"])
        and torch.equal(first.get("cuda", torch.empty(0)), second.get("cuda", torch.empty(0)))
    )


def set_rng(state: RandomState) -> None:
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
