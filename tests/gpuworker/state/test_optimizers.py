"""Each choice of `args.optim` gives plain TRL's results, or is refused before anything trains."""

import importlib.util
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.training_args import OptimizerNames

from support import cases
from support.inprocess import Bench, read_state, write_state
from support.plain import assert_same, read_weights
from tunefleet import InputError
from tunefleet_common.spec import optimizers
from tunefleet_common.spec.ignored_settings import ineffective_settings
from tunefleet_gpuworker.models.export import write_model
from tunefleet_gpuworker.state.pins import Pins

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="compares on the CPU, and would train on the GPU")

CASES = {name: cases.optimizer_case(name) for name in optimizers.EXACT} | cases.OPTIMIZERS


def train_with_interruptions(bench, folder):
    """After each step come an evaluation and an export, as on the closest cadence, and then a rebuild."""
    training, rows = bench.build(), []
    training.evaluate()
    while True:
        training.step()
        training.require_finite()
        if training.is_over:
            break
        training.evaluate()
        write_model(training.trainer, bench.config, training.pins, folder / "model")
        rows += training.take_rows()
        write_state(training.capture(), folder / "state")
        training.close()
        training = bench.build(read_state(folder / "state"))
    training.finish()
    training.evaluate()
    write_model(training.trainer, bench.config, training.pins, folder / "model")
    return folder / "model", [{"step": row.step, **row.values} for row in rows + training.take_rows()]


def test_each_choice_of_transformers_is_either_exact_or_refused():
    """After an upgrade, try the new optimizer here, and enter it in one of the two tables."""
    assert sorted([*optimizers.EXACT, *optimizers.REFUSED]) == sorted(name.value for name in OptimizerNames)
    assert TrainingArguments.optim == optimizers.DEFAULT


@pytest.fixture
def without_a_gpu(monkeypatch):
    """AdaLOMO calls `.cuda()` on its moments, and StableAdamW takes Triton if it is there. Both can do without."""
    monkeypatch.setattr("optimi.utils.HAS_TRITON", False)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr("tunefleet_gpuworker.run.setup_checks.require_optimizer", lambda _: None)


@on_the_cpu
@pytest.mark.parametrize("name", CASES)
def test_an_accepted_optimizer_equals_plain_trl(request, tmp_path, model, catalog, expected, name):
    if name in ("adalomo", "stable_adamw"):
        request.getfixturevalue("without_a_gpu")
    spec = {"trainer": "sft", "model": model, **CASES[name]}
    folder, history = train_with_interruptions(Bench(tmp_path, spec, catalog), tmp_path)
    assert_same(folder, history, expected(spec))
    assert history[0]["eval_loss"] != history[-1]["eval_loss"], "nothing was trained"


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"stable_adamw"}))  # Its kernel sums in no fixed order.
def test_an_accepted_optimizer_equals_plain_trl_on_cuda(tmp_path, model, catalog, expected, name):
    spec = {"trainer": "sft", "model": model, **CASES[name]}
    spec["args"] = spec["args"] | {"full_determinism": True}
    assert_same(*train_with_interruptions(Bench(tmp_path, spec, catalog), tmp_path), expected(spec, "cuda"))


def test_optimizers_of_other_packages_take_turns_on_a_worker_and_count_as_no_patch(shared_fleet, spec, expected):
    """`trainer_kwargs` starts the watch for patches. Each stored model also gets its run's score again."""
    names = ["galore_adamw", "apollo_adamw", "lomo", "schedule_free_sgd"]
    fleet, spec = shared_fleet(1), spec | cases.case(None) | {"trainer_kwargs": lambda *_: {}, "chunks": 3}
    changes = [{"args": CASES[name]["args"]} for name in names]
    sweep = fleet.submit(spec | {"configs": changes}).wait(timeout=120)
    described = fleet.sweep(sweep.name)
    assert [warning for warning in described["warnings"] if "process" in warning] == []
    for run, change in zip(described["runs"], changes, strict=True):
        assert_same(run["model"], run["history"], expected(spec | change))
    scores = [run["metrics"]["eval_loss"] for run in described["runs"]]
    assert sorted(sweep.evaluate(cases.EVAL)["eval_loss"]) == sorted(scores)


@on_the_cpu
def test_a_layerwise_optimizer_ignores_the_schedule_and_the_sweep_is_told(tmp_path, spec, catalog):
    bench = Bench(tmp_path, spec | CASES["galore_adamw_layerwise"], catalog)
    training = bench.build()
    training.step()
    layers = training.trainer.optimizer.optimizer.optimizer_dict.values()
    assert {layer.param_groups[0]["lr"] for layer in layers} == {bench.config.args["learning_rate"]}
    assert any("keeps its learning rate" in warning for warning in ineffective_settings([bench.config]))


@pytest.mark.parametrize("name", optimizers.REFUSED)
def test_a_refused_optimizer_comes_with_its_reason_and_another_to_use(tmp_path, spec, catalog, name):
    spec["args"] = spec["args"] | {"optim": name}
    with pytest.raises(InputError, match=f"args.optim: the fleet cannot train with {name}, because ") as refusal:
        Bench(tmp_path, spec, catalog)
    assert str(refusal.value).removesuffix(".").split()[-1] in optimizers.EXACT


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"optim": "galore_adamw"}, "args.optim_target_modules: this optimizer needs the modules"),
        ({"optim": "sgd", "optim_args": "momentum 0.9"}, "args.optim_args: write this as NAME=VALUE pairs"),
    ],
)
def test_what_an_optimizer_would_trip_over_is_refused(tmp_path, spec, catalog, args, message):
    with pytest.raises(InputError, match=message):
        Bench(tmp_path, spec | {"args": args}, catalog)


def test_a_missing_package_is_named_and_is_no_fault_of_the_worker(tmp_path, spec, catalog, monkeypatch):
    assert importlib.util.find_spec("optimi")
    monkeypatch.setitem(sys.modules, "optimi", None)  # Python's way to say that a module cannot be imported.
    with pytest.raises(InputError, match=r"stable_adamw needs a package that this worker lacks.*install torch-optimi"):
        Bench(tmp_path, spec | {"args": {"optim": "stable_adamw"}}, catalog).build()


@on_the_cpu
def test_an_optimizer_that_needs_a_gpu_says_so(tmp_path, spec, catalog):
    bench = Bench(tmp_path, spec | {"args": {"optim": "adalomo"}}, catalog)
    with pytest.raises(InputError, match="adalomo runs only on a GPU"):
        bench.build()
    trainer, _ = bench.builder.trainer(bench.config, Pins.of(bench.config))  # To score a model needs no optimizer.
    assert trainer.evaluate_with_new_loader()["eval_loss"] > 0


@on_the_cpu
def test_a_schedule_free_run_exports_the_weights_that_it_scored(tmp_path, model, catalog):
    spec = {"trainer": "sft", "model": model, **cases.optimizer_case("schedule_free_adamw", max_steps=5)}
    bench = Bench(tmp_path, spec, catalog)
    training = bench.build()
    for _ in range(3):
        training.step()
    write_model(training.trainer, bench.config, training.pins, tmp_path / "before")
    training.evaluate()
    score = training.take_rows()[-1].values["eval_loss"]
    write_model(training.trainer, bench.config, training.pins, tmp_path / "after")
    training.close()
    torch.testing.assert_close(read_weights(tmp_path / "before"), read_weights(tmp_path / "after"), rtol=0, atol=0)

    exported = Bench(tmp_path / "exported", spec | {"model": str(tmp_path / "before")}, catalog).build()
    exported.evaluate()
    assert exported.take_rows()[-1].values["eval_loss"] == score
    exported.close()


@on_the_cpu
def test_a_snapshot_leaves_out_the_frozen_base_that_an_optimizer_is_given(tmp_path, model, catalog):
    training = Bench(
        tmp_path, {"trainer": "sft", "model": model, **cases.optimizer_case("lomo", cases.LORA)}, catalog
    ).build()
    training.step()
    names = list(training.capture().weights)
    training.close()
    assert names and [name for name in names if "lora_" not in name] == []


class Asked(dict):
    """Notes the keys that are looked for."""

    def __init__(self):
        self.asked = set()

    def __bool__(self):
        return True

    def __contains__(self, key):
        self.asked.add(key)
        return False

    def get(self, key, default=None):
        self.asked.add(key)
        return default

    pop = get


@on_the_cpu
@pytest.mark.parametrize("name", optimizers.EXACT)
def test_the_table_says_what_transformers_gives_each_optimizer(tmp_path, model, without_a_gpu, monkeypatch, name):
    """The warnings about `optim_args`, and about arguments that an optimizer never sees, rest on it."""
    values = {"adam_beta1": 0.123, "adam_beta2": 0.456, "adam_epsilon": 0.00789, "weight_decay": 0.0321}
    options = Asked()
    monkeypatch.setattr("transformers.trainer._parse_optim_args", lambda _: options)
    args = TrainingArguments(tmp_path, use_cpu=True, optim=name, optim_target_modules=["q_proj"], **values)
    groups = Trainer(AutoModelForCausalLM.from_pretrained(model), args).create_optimizer().param_groups
    given = str([{key: value for key, value in group.items() if key != "params"} for group in groups])
    entry = optimizers.EXACT[name]
    assert {key for key, value in values.items() if str(value) not in given} == set(entry.ignored_args) & set(values)
    assert options.asked - {"weight_decay"} == set(entry.options)
