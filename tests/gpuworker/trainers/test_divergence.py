"""Which numbers end a run as diverged, at which step, and that no such weights are ever committed."""

import itertools
import math

import pytest
import torch
from accelerate import Accelerator
from transformers import TrainerCallback

from support import cases
from support.inprocess import Bench, train_rebuilding
from support.plain import assert_same, plain_trl
from tunefleet_common.system.devices import find_gpus
from tunefleet_gpuworker.trainers.divergence import MOST_OVERFLOWS, Diverged

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="compares on the CPU, and would train on the GPU")


def overflowing_at(steps):
    """A `trainer_kwargs` under which those steps' passes overflow, as fp16's may."""

    class Overflow(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step + 1 in steps:
                norm = next(module for name, module in model.named_modules() if name.endswith("model.norm"))
                model.overflow = norm.register_forward_hook(lambda *call: call[-1] * math.inf)

        def on_step_end(self, args, state, control, model, **_):
            if state.global_step in steps:
                model.overflow.remove()

    return lambda *_: {"callbacks": [Overflow()]}


@pytest.fixture
def scaler_on_the_cpu(monkeypatch, request):
    """Accelerate scales losses only on a GPU, but torch's scaler works on a CPU too."""
    init = Accelerator.__init__

    def with_scaler(self, *arguments, **keywords):
        init(self, *arguments, **keywords)
        self.scaler = torch.amp.GradScaler("cpu", **getattr(request, "param", {}))

    monkeypatch.setattr(Accelerator, "__init__", with_scaler)


def with_none_for_nan(outcome):
    for values in outcome.logs.values():
        values |= {name: None for name, value in values.items() if not math.isfinite(value)}
    return outcome


@on_the_cpu
def test_steps_that_the_scaler_skips_are_no_divergence(scaler_on_the_cpu, tmp_path, spec, catalog):
    spec["trainer_kwargs"] = overflowing_at({2, 3, 7})
    assert_same(*train_rebuilding(tmp_path, spec, catalog, at={2, 7}), with_none_for_nan(plain_trl(spec)))


def through_fp16(model, tokenizer):
    """The gradients pass through fp16, so the scale decides how they are rounded, and whether they overflow."""
    model.model.norm.register_forward_hook(lambda *call: call[-1].half().float())
    return {}


@on_the_cpu
@pytest.mark.parametrize("scaler_on_the_cpu", [{"init_scale": 2.0**25, "growth_interval": 2}], indirect=True)
@pytest.mark.parametrize("dropped", [None, "scale", "_growth_tracker"])
def test_a_loss_scale_that_falls_and_grows_goes_on_exactly(scaler_on_the_cpu, tmp_path, spec, catalog, dropped):
    scales = []

    def note_and_drop(state):
        scales.append(state.loop.optimizer.scaler["scale"])
        if dropped:
            state.loop.optimizer.scaler[dropped] = {"scale": 2.0**16, "_growth_tracker": 0}[dropped]
        return state

    spec |= cases.case(None) | {"model": {"name": spec["model"]}, "trainer_kwargs": through_fp16}
    result, plain = train_rebuilding(tmp_path, spec, catalog, tamper=note_and_drop), with_none_for_nan(plain_trl(spec))
    if dropped:
        with pytest.raises(AssertionError, match="the weights differ"):
            assert_same(*result, plain)
    else:
        assert {after / before for before, after in itertools.pairwise(scales)} == {0.5, 1, 2}
        assert_same(*result, plain)


@on_the_cpu
def test_a_run_that_only_overflows_has_diverged_however_often_it_is_rebuilt(scaler_on_the_cpu, tmp_path, spec, catalog):
    spec |= cases.case(max_steps=30) | {"trainer_kwargs": overflowing_at({1, *range(3, 30)})}
    with pytest.raises(Diverged, match=f"steps in a row at step {2 + MOST_OVERFLOWS}$"):
        train_rebuilding(tmp_path, spec, catalog, at={5, 9})


@on_the_cpu
def test_without_a_scaler_the_first_overflow_is_the_end(tmp_path, spec, catalog):
    with pytest.raises(Diverged, match=r"its loss was not finite at step 3$"):
        train_rebuilding(tmp_path, spec | {"trainer_kwargs": overflowing_at({3})}, catalog, at=())


@on_the_cpu
def test_grpo_never_samples_from_nan(tmp_path, spec, catalog, monkeypatch):
    def as_on_cuda(probabilities, *arguments, multinomial=torch.multinomial, **keywords):
        if probabilities.isnan().any():
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        return multinomial(probabilities, *arguments, **keywords)

    monkeypatch.setattr(torch, "multinomial", as_on_cuda)
    spec |= {"trainer": "grpo", **cases.grpo_case(), "trainer_kwargs": overflowing_at({2})}
    training = Bench(tmp_path, spec, catalog).build()
    training.step()
    training.step()
    with pytest.raises(Diverged, match=r"its probabilities were not finite at step 2$"):
        training.require_finite_losses()


def spoiling_at(step, then_raises=False):
    """A `trainer_kwargs` that leaves a NaN in the weights at the end of that step, after its finite loss."""

    class Spoil(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert not (then_raises and state.global_step == step)

        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == step:
                next(each for each in model.parameters() if each.requires_grad).data[0, 0] = math.nan

    return lambda *_: {"callbacks": [Spoil()]}


def test_weights_that_are_not_finite_are_never_written(fleet, spec):
    """The chunks end at the steps 4, 8 and 12. Step 3 has a checkpoint, and step 5 a model."""
    steps = [3, 4, 5, 12]
    configs = [{"trainer_kwargs": spoiling_at(step)} for step in steps] + [{"trainer_kwargs": spoiling_at(1, True)}]
    cadence = {"evaluate": None, "checkpoint": {"steps": 3}, "model": {"steps": 5}}
    sweep = fleet.train(spec | {"chunks": 3, "cadence": cadence, "configs": configs})
    for step, run in zip([*steps, 1], sweep["runs"], strict=True):
        assert (run["state"], run["reason"]) == ("diverged", f"its weights were not finite at step {step}")
        assert all(int(written) < step for written in run["models"])
        assert all(chunk["to_step"] < step for chunk in run["chunks"])
        assert not list(fleet.home.glob(f"store/sweeps/{sweep['id']}/runs/{run['id']}/checkpoints/*-step{step}.*"))


@pytest.mark.gpu
def test_on_cuda_grpo_diverges_in_its_process_and_fp16_goes_on(shared_fleet, spec):
    fleet, overflow = shared_fleet(min(2, len(find_gpus())), gpu=True), {"trainer_kwargs": overflowing_at({2})}
    (run,) = fleet.train(spec | {"trainer": "grpo", **cases.grpo_case()} | overflow)["runs"]
    assert (run["state"], run["retries"]) == ("diverged", 0)
    (run,) = fleet.train(spec | {"name": "fp16"} | cases.case(fp16=True, bf16=False) | overflow)["runs"]
    assert (run["state"], run["score"] is not None) == ("completed", True)
