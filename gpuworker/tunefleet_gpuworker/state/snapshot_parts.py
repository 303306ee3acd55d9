"""Divides the state of a run on several devices into one part for each rank, and puts a rank's state together again.

Under FSDP a part holds the rank's slices. Under DDP the ranks have the same weights and moments, so only rank 0's part
holds those, and the other parts hold what is their own: generators, open logs, callbacks and generated batches.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.state.shards import JoinedWeights
from tunefleet_gpuworker.state.training_state import TrainingState
from tunefleet_gpuworker.state.weight_watch import checksum

ReadPart = Callable[[int], TrainingState]
"""Takes a rank."""


def own_part(state: TrainingState, is_sharded: bool, ranks_may_differ: bool) -> TrainingState:
    """Call this on every rank. `ranks_may_differ` says whether anything but the optimizer's step writes to weights."""
    if is_sharded:
        return state
    parameters = {name for name, tensor in state.weights.items() if isinstance(tensor, torch.nn.Parameter)}
    sums = {name: checksum(state.weights[name]).item() for name in parameters if ranks_may_differ}
    equals_leader = not ranks_may_differ or sums == ranks.from_leader(sums)
    if ranks.is_leader() or not equals_leader:
        return state
    buffers = {name: tensor for name, tensor in state.weights.items() if name not in parameters}
    loop = replace(state.loop, optimizer=replace(state.loop.optimizer, moments={}))
    return replace(state, weights=buffers, loop=loop, is_replica=True)


def own_state(read: ReadPart) -> TrainingState:
    """The state from which this rank goes on."""
    state = read(ranks.own())
    if state.is_replica:
        leaders = read(0)
        state.weights = {**leaders.weights, **state.weights}
        state.loop.optimizer.moments = leaders.loop.optimizer.moments
    return state


def with_whole_weights(read: ReadPart, parts: int) -> TrainingState:
    """Rank 0's state, with weights from which a run on any number of devices can start."""
    state = read(0)
    if state.sharded_weights:
        others = [read(rank).weights for rank in range(1, parts)]
        state.weights = JoinedWeights([state.weights, *others], state.sharded_weights)
    return state
