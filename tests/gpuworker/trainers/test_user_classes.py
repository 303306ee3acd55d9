"""A user's subclass of a TRL trainer keeps its plain state, and hears of all other state that a snapshot would lose."""

import random
from dataclasses import dataclass

import pytest
import torch
from peft import LoraConfig
from transformers import Trainer
from trl import DPOConfig, DPOTrainer, GRPOTrainer, SFTTrainer

from support import cases, classes
from support.inprocess import Bench, read_state, run_config, train_rebuilding, write_state
from support.plain import assert_same, plain_trl
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet_common.errors import InputError, SpecError
from tunefleet_common.spec.trainer_classes import in_long_form, long_key
from tunefleet_gpuworker.trainers.user_class import base_trainer_of, config_class_of

SEEN, CHANCE = [], random.Random(3)


def curriculum(spec, **kwargs):
    trainer = {"class": {"call": classes.CurriculumTrainer, "kwargs": kwargs}, "base": "sft"}
    return spec | {"trainer": trainer}


def after_steps(bench, steps):
    training = bench.build()
    for _ in range(steps):
        training.step()
    return training


class Annealing(DPOTrainer):
    def training_step(self, *arguments):
        self.beta *= 0.5
        return super().training_step(*arguments)


class Reweighting(GRPOTrainer):
    def __init__(self, model, reward_funcs, args, train_dataset, eval_dataset, **others):
        super().__init__(model, reward_funcs, args, train_dataset, eval_dataset, **others)

    def training_step(self, *arguments):
        self.reward_weights[0] *= -1.5
        return super().training_step(*arguments)


@pytest.mark.parametrize(
    "own",
    [
        cases.dpo_case(max_steps=3) | {"trainer": "dpo", "trainer_class": Annealing},
        cases.grpo_case(max_steps=3, scale_rewards="none") | {"trainer": "grpo", "trainer_class": Reweighting},
    ],
    ids=["rebound", "changed in place"],
)
def test_a_change_to_one_of_trls_attributes_is_carried(tmp_path, spec, catalog, own):
    assert_same(*train_rebuilding(tmp_path, spec | own, catalog), plain_trl(spec | own))


class CountingCollator:
    def __init__(self, collate):
        self.collate, self.count = collate, 0

    def __call__(self, rows):
        self.count += 1
        return self.collate(rows)


class CountingLayer(torch.nn.Module):
    calls = 0

    def forward(self, _):
        self.calls += 1


class Forgetful(SFTTrainer):
    batches = 0

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.chance, self.numbers = random.Random(1), (number for number in range(99))
        self.probe, self.unused_probe = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        self.unused_chance, self.layer, self.gone = random.Random(2), self.model.get_input_embeddings(), 1
        self.temperature, self.frozen_layer = torch.ones(1, requires_grad=True), self.layer
        self.norm, self.counter, self.teacher_models = torch.nn.BatchNorm1d(1, affine=False), CountingLayer(), []
        self.data_collator = CountingCollator(self.data_collator)

    def training_step(self, *arguments):
        self.chance.random()
        self.temperature.data += 1
        self.frozen_layer = self.model.get_output_embeddings()
        self.probe.weight.data += next(self.numbers) + 1
        self.late = classes.RunningMean(0.5)
        vars(self).pop("gone", None)
        Forgetful.batches += 1
        SEEN.append(CHANCE.random())
        self.counter(self.norm(torch.rand(2, 1)))
        self.state.seen = len(SEEN)
        return super().training_step(*arguments)


def test_each_change_that_a_snapshot_cannot_hold_is_named_and_nothing_else(tmp_path, spec, catalog, monkeypatch):
    monkeypatch.setattr(Forgetful, "batches", 0)
    bench = Bench(tmp_path, spec | {"trainer_class": Forgetful}, catalog)
    training = after_steps(bench, 2)
    write_state(training.capture(), tmp_path / "state")
    lost = {"chance", "numbers", "probe", "late", "gone", "Forgetful.batches", f"{__name__}.SEEN"}
    lost |= {"temperature", "frozen_layer", "data_collator.count", "norm", "counter", "state.seen"}
    lost.add(f"{__name__}.CHANCE")
    assert training.storages()
    for each in (training, bench.build(read_state(tmp_path / "state"))):
        assert {warning.split("'")[1] for warning in each.take_warnings() if "cannot hold" in warning} == lost


def test_a_class_with_plain_state_gets_no_warning(tmp_path, spec, catalog):
    training = after_steps(Bench(tmp_path, curriculum(spec), catalog), 2)
    training.evaluate()
    assert training.capture().loop.class_state.lost == []


def test_a_clone_takes_what_training_has_changed_and_keeps_its_own_arguments(tmp_path, spec, catalog):
    bench = Bench(tmp_path, curriculum(spec, scale=2.0), catalog)
    parent = after_steps(bench, 2)
    write_state(parent.capture(), tmp_path / "state")
    config = run_config(bench.store, curriculum(spec, scale=3.0) | {"args": spec["args"] | {"momentum": 0.5}}, catalog)
    clone = bench.builder.build(config, read_state(tmp_path / "state")).trainer
    assert (clone.scale, clone.mean.momentum, clone.widths.total()) == (3.0, 0.5, 2)
    assert clone.mean.value == parent.trainer.mean.value != 1


class Mixing(SFTTrainer):
    def __init__(self, alpha, **arguments):
        super().__init__(**arguments)
        self.both = {"alpha": alpha, "steps": 0}

    def training_step(self, *arguments):
        self.both["steps"] += 1
        return super().training_step(*arguments)


@pytest.mark.parametrize(("alpha", "warnings"), [(1, 0), (9, 1)])
def test_a_clone_is_told_if_its_parents_state_replaces_one_of_its_settings(tmp_path, spec, catalog, alpha, warnings):
    bench = Bench(tmp_path, spec | {"trainer_class": {"call": Mixing, "kwargs": {"alpha": 1}}}, catalog)
    write_state(after_steps(bench, 1).capture(), tmp_path / "state")
    spec |= {"trainer_class": {"call": Mixing, "kwargs": {"alpha": alpha}}, "args": spec["args"] | {"max_steps": 9}}
    clone = bench.builder.build(run_config(bench.store, spec, catalog), read_state(tmp_path / "state"))
    assert sum("another 'both' than its parent" in each for each in clone.take_warnings()) == warnings


class WithDefaults(SFTTrainer):
    def __init__(self, *arguments, **keywords):
        keywords.setdefault("peft_config", LoraConfig(r=2, task_type="CAUSAL_LM"))
        super().__init__(*arguments, callbacks=[classes.Cooling([])], **keywords)


def test_a_classs_own_defaults_count_where_the_spec_gives_nothing(tmp_path, spec, catalog):
    spec |= cases.case(lora=None, max_steps=3) | {"trainer_class": WithDefaults}
    model, history = train_rebuilding(tmp_path, spec, catalog)
    assert (model / "adapter_config.json").exists()
    assert_same(model, history, plain_trl(spec))


def test_a_class_has_short_forms_in_a_spec_and_in_a_clones_changes():
    assert in_long_form({"trainer": "mine.py:Mine"}) == {"trainer_class": "mine.py:Mine"}
    keys = ["trainer.class.kwargs.alpha", "trainer.config", "trainer", "trainer.base", "args.seed"]
    assert list(map(long_key, keys)) == ["trainer_class.kwargs.alpha", "config_class", *keys[2:]]


class Clashing(SFTTrainer):
    def training_step(self, model, inputs, count):
        self.inputs = inputs


class Narrow(SFTTrainer):
    def __init__(self, model, args, train_dataset, processing_class, peft_config):
        super().__init__(model, args, None, train_dataset, None, processing_class, peft_config=peft_config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trainer_class": Clashing}, "has an attribute 'inputs'"),
        ({"trainer_class": Narrow}, "does not take 'eval_dataset'"),
        ({"trainer_class": Annealing}, "is a dpo trainer, but the spec has it as sft"),
        ({"trainer_class": classes.RunningMean}, "is not a trainer's class"),
        ({"trainer_class": Narrow, "config_class": DPOConfig}, "is not a subclass of SFTConfig"),
        ({"trainer_class": Narrow, "teacher": "absent"}, "takes no teacher_model"),
        ({"trainer_class": classes.CurriculumTrainer, "args": {"momentun": 1}}, "Did you mean 'momentum'"),
    ],
)
def test_a_class_that_cannot_work_is_refused_with_the_cause(tmp_path, spec, catalog, change, message):
    with pytest.raises(InputError, match=message):
        Bench(tmp_path, spec | change, catalog).build()


def test_a_class_need_not_take_arguments_that_the_run_does_not_use(tmp_path, spec, catalog):
    spec |= {"trainer_class": Narrow, "data": {"train": cases.TRAIN}}
    assert after_steps(Bench(tmp_path, spec, catalog), 1).global_step == 1


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_a_trainer_of_another_kind_is_told_the_nearest_thing_that_works(tmp_path, spec, catalog):
    from trl.experimental.orpo import ORPOTrainer

    with pytest.raises(InputError, match=r"trainer: dpo with args.loss_type: \[sigmoid_norm, sft\]"):
        base_trainer_of(type("Mine", (ORPOTrainer,), {}), "Mine")
    with pytest.raises(InputError, match="a subclass of SFTTrainer"):
        base_trainer_of(Trainer, "Trainer")
    nearest = spec | cases.dpo_case(loss_type=["sigmoid_norm", "sft"]) | {"trainer": "dpo"}
    assert after_steps(Bench(tmp_path, nearest, catalog), 1).global_step == 1


def test_the_config_class_is_found_by_annotation_or_by_name():
    @dataclass
    class Settings(DPOConfig):
        depth: int = 1

    class Annotated(DPOTrainer):
        def __init__(self, model, args: Settings | None = None): ...

    assert config_class_of(type("Derived", (Annotated,), {}), DPOConfig) is Settings
    assert config_class_of(Annealing, DPOConfig) is DPOConfig
    assert config_class_of(classes.CurriculumTrainer, classes.SFTConfig) is classes.CurriculumConfig
    assert config_class_of(classes.GKDTrainer, classes.SFTConfig) is classes.GKDConfig


def test_the_client_finds_a_classs_base_and_checks_args_by_its_own_config(spec, catalog):
    spec |= {"trainer": classes.CurriculumTrainer, "args": {"momentum": "high", "max_length": 9}}
    with pytest.raises(SpecError) as refusal, stage(load_spec(spec), catalog):
        pass
    assert [(fault.path, fault.message[:17]) for fault in refusal.value.faults] == [
        (("args", "momentum"), "expected a number")
    ]
