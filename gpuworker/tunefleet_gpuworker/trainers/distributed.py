"""What a trainer on several devices needs beside Transformers' own DDP and FSDP2."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from transformers import PreTrainedModel

from tunefleet_gpuworker.state import shards
from tunefleet_gpuworker.state.trained_weights import TrainedWeights
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.gradient_buckets import GradientBuckets, Layout


class Distributed(compat.LoopHooks):
    """Changes nothing for a run on one device."""

    model: PreTrainedModel
    trained_weights: TrainedWeights
    gradient_buckets: GradientBuckets
    _sharded_modules: list[FSDPModule] | tuple[()] = ()

    def is_local_process_zero(self) -> bool:
        """As under torchrun. To the libraries each rank is alone on its machine, since it sees one GPU."""
        return self.is_world_process_zero()

    def leave_out_of_broadcast(self, addresses: Collection[int]) -> None:
        """Keeps DDP from overwriting the frozen weights at these addresses, which other runs share, with rank 0's."""
        names = [name for name, weight in self.model.named_parameters() if weight.data_ptr() in addresses]
        self.model._ddp_params_and_buffers_to_ignore = names

    @contextmanager
    def wrapping_model(self, buckets: Layout | None) -> Iterator[None]:
        """Surrounds the wrapping of the model in DDP or FSDP2. `buckets` comes from a snapshot."""
        self.gradient_buckets = GradientBuckets()
        if self.is_fsdp_enabled:
            with self.trained_weights.following_replacements():
                yield
            self._sharded_modules = shards.sharded_modules(self.model)
        else:
            with self.gradient_buckets.laid_out_as(buckets):
                yield

    def shard_for_evaluation(self) -> None:
        """Does for a trainer that only evaluates what `train` does to the model under FSDP2."""
        if self.is_fsdp_enabled:
            self.model = self.model_wrapped = self.accelerator.prepare(self.model)
            register_fsdp_forward_method(self.model, "generate")

    def reshard(self) -> None:
        """After a pass without a backward pass, FSDP2 leaves some modules whole, with stand-ins for their weights."""
        for module in self._sharded_modules:
            module.reshard()
