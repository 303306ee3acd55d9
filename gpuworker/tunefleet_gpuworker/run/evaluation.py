"""The fleet's own evaluations, which leave no trace in the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.process.random_state import get_rng, set_rng
from tunefleet_gpuworker.state.schedule_free import averaged_weights
from tunefleet_gpuworker.trainers.base import FleetTrainer


@contextmanager
def isolated(trainer: FleetTrainer) -> Iterator[None]:
    """Keeps the block from affecting the run's random number generators, logs and callbacks."""
    rng, callbacks, in_train = get_rng(), trainer.callback_handler.callbacks, trainer.is_in_train
    modes = {module: module.training for module in trainer.model.modules()}
    logs, completions = len(trainer.state.log_history), trainer.logged_completions()
    # On some processors bitsandbytes permanently repacks 4-bit weights the first time that inference uses them.
    repacking = [module for module in modes if getattr(module, "support_avx512bf16_for_cpu", False)]
    for module in repacking:
        module.support_avx512bf16_for_cpu = False
    # Outside `train()`, `bf16_full_eval` would cast the very weights that are exported next.
    trainer.callback_handler.callbacks, trainer.is_in_train = [], True
    try:
        with averaged_weights(trainer), trainer.keeping_class_state():
            yield
    finally:
        trainer.reshard()
        trainer.callback_handler.callbacks, trainer.is_in_train = callbacks, in_train
        del trainer.state.log_history[logs:]
        for module, mode in modes.items():
            module.training = mode
        for module in repacking:
            module.support_avx512bf16_for_cpu = True
        trainer.restore_completions(completions)
        set_rng(rng)


def evaluate_in_isolation(trainer: FleetTrainer) -> dict[str, float]:
    with isolated(trainer):
        metrics = trainer.evaluate_with_new_loader()
    if ranks.is_leader():
        print(metrics)
    return metrics
