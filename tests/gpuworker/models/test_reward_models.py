"""Reward models and teachers: whose weights are whose, what an export scores, and how sweeps hand them on."""

import json

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertConfig,
    BertForMaskedLM,
    set_seed,
)

from support import cases, tiny
from support.inprocess import Bench, run_config
from tunefleet import choice
from tunefleet_common.errors import InputError
from tunefleet_gpuworker.models import new_heads

PAIRS = tiny.pairs(4, seed=1)


@pytest.fixture
def reward_spec(spec):
    return spec | cases.reward_case(max_steps=3) | {"trainer": "reward"}


def test_runs_share_the_base_and_each_has_the_head_of_its_seed(tmp_path, reward_spec, catalog, model):
    bench, bases = Bench(tmp_path, reward_spec, catalog), {}
    for seed in (1, 2):
        config = run_config(bench.store, reward_spec | {"args": reward_spec["args"] | {"seed": seed}}, catalog)
        bases[seed] = bench.builder.build(config, None).trainer.model.get_base_model()
    assert bases[1].model.embed_tokens.weight.data_ptr() == bases[2].model.embed_tokens.weight.data_ptr()
    for seed, base in bases.items():
        set_seed(seed)
        loaded = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).score.weight
        assert base.score.original_module.weight.equal(loaded)
        assert base.score.modules_to_save.default.weight.equal(loaded)


def test_a_head_of_several_layers_is_drawn_as_loading_draws_it_and_a_layer_left_out_is_named(
    tmp_path, reward_spec, catalog
):
    tokenizer, folder = tiny.make_tokenizer(), str(tmp_path / "bert")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertForMaskedLM(BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    scorer = new_heads.load_scorer(folder, {})
    rng = new_heads.draw(scorer, 7)
    set_seed(7)
    loaded = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    assert torch.get_rng_state().equal(rng["torch"])
    torch.testing.assert_close(scorer.state_dict(), loaded.state_dict(), rtol=0, atol=0)
    spec = reward_spec | {"model": folder, "lora": {"target_modules": ["query"]}}
    (warning,) = [each for each in Bench(tmp_path, spec, catalog).build().take_warnings() if "random" in each]
    assert "no weights for bert.pooler.dense" in warning


def test_a_language_model_as_a_reward_is_warned_of(tmp_path, spec, catalog, folders):
    for name, count in (("model", 1), ("scorer", 0)):
        grpo = spec | cases.grpo_case(rewards=[{"model": folders[name]}]) | {"trainer": "grpo"}
        warnings = Bench(tmp_path, grpo, catalog).build().take_warnings()
        assert sum("no trained scoring head" in warning for warning in warnings) == count


def test_a_language_models_adapter_is_merged_into_a_reward_model_but_cannot_train_on(
    tmp_path, reward_spec, catalog, folders
):
    spec = reward_spec | {"model": {"name": folders["model"], "adapter": folders["adapter"]}}
    merged, bare = (Bench(tmp_path, each, catalog).build().trainer.model for each in (spec, reward_spec))
    attention = [each.get_base_model().model.layers[0].self_attn for each in (merged, bare)]
    assert attention[0].k_proj.weight.equal(attention[1].k_proj.weight)
    assert not attention[0].q_proj.weight.equal(attention[1].q_proj.weight)
    with pytest.raises(InputError, match="has no scoring head"):
        Bench(tmp_path, spec | {"lora": None}, catalog).build()


@pytest.fixture
def student_spec(spec, folders):
    return spec | cases.distillation_case(folders) | {"trainer": "distillation"}


def test_students_share_their_teacher_and_it_counts_towards_their_memory(tmp_path, student_spec, catalog):
    bench = Bench(tmp_path, student_spec, catalog)
    first, second = bench.build(), bench.build()
    heads = [each.trainer.teacher_models[None].lm_head.weight.data_ptr() for each in (first, second)]
    assert heads[0] == heads[1] and heads[0] in first.storages()


def test_a_quantized_teachers_adapter_is_not_rounded_away(tmp_path, student_spec, catalog, folders):
    teacher = {"name": folders["model"], "adapter": folders["adapter"], "quantization": "nf4"}
    training = Bench(tmp_path, student_spec | {"teacher": teacher}, catalog).build()
    training.step()
    training.require_finite()
    assert training.trainer.teacher_models[None].model.layers[0].self_attn.q_proj.lora_B.default.weight.any()


def test_a_teacher_with_another_vocabulary_of_the_same_size_is_refused(tmp_path, student_spec, catalog):
    teacher = tiny.make_model(tmp_path / "teacher")
    file = json.loads((path := tmp_path / "teacher" / "tokenizer.json").read_bytes())
    ordinary = {token: number for token, number in file["model"]["vocab"].items() if number > 4}
    file["model"]["vocab"] |= dict(zip(ordinary, reversed(ordinary.values()), strict=True))
    path.write_text(json.dumps(file))
    with pytest.raises(InputError, match="needs a teacher with the same vocabulary"):
        Bench(tmp_path, student_spec | {"teacher": teacher}, catalog).build()


@pytest.mark.parametrize("lora", [cases.LORA, None], ids=["an adapter", "in full"])
def test_a_reward_sweeps_export_gives_its_scores_and_its_best_model_rewards_a_later_sweep(
    fleet, reward_spec, spec, tmp_path, lora
):
    name = f"scorer {'adapter' if lora else 'in full'}"
    args = reward_spec["args"] | {"seed": choice(1, 2)}
    parent = fleet.submit(reward_spec | {"name": name, "lora": lora, "args": args, "chunks": 2})

    def by_the_export(prompts, completions, **_):
        folder = str(tmp_path / "best")
        loader = AutoPeftModelForSequenceClassification if lora else AutoModelForSequenceClassification
        scorer, tokenizer = loader.from_pretrained(folder, num_labels=1), AutoTokenizer.from_pretrained(folder)
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        return [scorer(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]

    best = parent.wait().best()
    best.export(tmp_path / "best")
    sides = [
        by_the_export([pair["prompt"] for pair in PAIRS], [f"{pair[side]}<|end|>" for pair in PAIRS])
        for side in ("chosen", "rejected")
    ]
    margin = (torch.tensor(sides[0]) - torch.tensor(sides[1])).mean().item()
    assert fleet.sweep(name)["runs"][best.id - 1]["metrics"]["eval_margin"] == pytest.approx(margin, abs=1e-5)
    assert parent.evaluate(PAIRS, [best.id]).eval_margin[0] == pytest.approx(margin, abs=1e-5)

    child = spec | cases.grpo_case(rewards=[{"model": {"sweep": name}}, by_the_export], max_steps=2)
    sweep = fleet.train(child | {"trainer": "rloo", "chunks": 1})
    assert sweep["runs"][0]["error"] is None
    metrics = sweep["runs"][0]["metrics"]
    assert not [warning for warning in sweep["warnings"] if "scoring head" in warning]
    assert metrics[f"eval_rewards/{name}/mean"] == pytest.approx(metrics["eval_rewards/by_the_export/mean"], abs=1e-5)

    with pytest.raises(InputError, match="trains reward models, which generate no text"):
        fleet.submit(spec | {"name": "from a scorer", "model": {"sweep": name}})
    with pytest.raises(InputError, match="trains with rloo, so its models give no scores"):
        fleet.submit(
            child | {"name": "by a writer", "trainer": "rloo", "rewards": [{"model": {"sweep": spec["name"]}}]}
        )
