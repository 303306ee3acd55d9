"""For a run from a bundle: the step of the bundle's weights, and warnings if the run's differ or may."""

from collections.abc import Iterator
from pathlib import Path

from tunefleet_common.spec.config import RunConfig
from tunefleet_common.system.weight_files import weights_checksum
from tunefleet_gpuworker.process import progress_signal
from tunefleet_gpuworker.run.training import Training
from tunefleet_gpuworker.state.pins import environment


def is_at_the_step(config: RunConfig, training: Training) -> bool:
    return config.reproduces is not None and config.reproduces.step == training.global_step


def on_other_environment(config: RunConfig) -> Iterator[str]:
    then, now = config.reproduces.environment if config.reproduces else {}, environment()
    if unlike := [name for name in then if then[name] != now.get(name, then[name])]:
        listed = ", ".join(f"{name} {now[name]} in place of {then[name]}" for name in unlike)
        yield f"This worker has {listed}, so the weights may differ from the bundle's."


def on_other_weights(config: RunConfig, training: Training, folder: Path) -> Iterator[str]:
    """`folder` holds the model of the step at which `training` stands."""
    if (original := config.reproduces) is None:
        return
    step = training.global_step
    if training.is_over and step < original.step:
        yield f"The run has ended at step {step}, before step {original.step}, which the bundle's weights are of."
    elif step == original.step and weights_checksum(folder, progress_signal.beat) != original.weights:
        yield (
            f"The weights at step {step} are not the bundle's. They depend on the spec, the code and what it reads, "
            "the libraries' versions and the kind of device."
        )
