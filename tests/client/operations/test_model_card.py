"""An export's model card, and that its folder loads wherever it is."""

import hashlib
import json
import re
import shutil
from importlib.metadata import version
from unittest import mock

import numpy
import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from pydantic_core import to_json
from scipy import stats
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaForCausalLM

from support import ALL_CASES, cases, tiny
from support.exports import card_of, load_as_the_card_says, scores_on_the_card
from support.scoring import plain_evaluation
from tunefleet import InputError
from tunefleet.operations.export.markdown import table
from tunefleet.operations.export.secrets import without_secrets

TOKENS = torch.arange(5, 25)[None]
SECRET = "not-for-others"
EVAL = tiny.rows(40, seed=1)


@pytest.fixture(scope="module")
def scored(shared_fleet, model, tmp_path_factory):
    """A sweep with its spec. It has a model at each step, and an evaluation at every second."""
    spec = {"name": "<b>a | *card*", "trainer": "sft", "chunks": 2, "trackers": [], "cadence": {"model": {"steps": 1}}}
    spec |= cases.case(data={"eval": EVAL}, max_steps=4)
    (code := tmp_path_factory.mktemp("code") / "judge.py").write_text("def more(*_, api_key): return {}")
    spec |= {"model": model, "trainer_kwargs": {"call": f"{code}:more", "kwargs": {"api_key": SECRET}}}
    return shared_fleet(2).submit(spec).wait(), spec


def test_the_card_names_all_that_the_model_comes_from(scored, fleet, model, tmp_path):
    folder = scored[0].best().export(tmp_path, bundle=True)
    card = ModelCard.load(folder / "README.md")
    assert card.data.to_dict() == {
        "library_name": "peft",
        "pipeline_tag": "text-generation",
        "tags": ["tunefleet", "trl", "sft"],
    }
    page = MarkdownIt("js-default", {"html": True}).render(card.text)
    assert "<h1>&lt;b&gt;a | *card*, run 1</h1>" in page
    assert re.search(rf"<td>{re.escape(model)}</td>\s*<td>checksum files-", page)
    assert hashlib.sha256(b"".join(to_json(row) + b"\n" for row in cases.TRAIN)).hexdigest() in page
    assert "learning_rate: 0.005" in page
    assert "bf16: false" in page
    assert "trainer_kwargs.kwargs.api_key looked like a secret" in page
    assert f"| trl | {version('trl')} |" in card.text
    assert [path.name for path in folder.rglob("*.*") if SECRET.encode() in path.read_bytes()] == []
    assert "It was trained and scored on plain text" in page
    assert scores_on_the_card(folder)["eval_mean_token_accuracy"][1][0] != "-"
    with pytest.raises(InputError, match=r"trainer_kwargs\.kwargs\.api_key: this looked like a secret"):
        fleet.submit(scored[0].best().export(tmp_path / "whole", bundle=True, with_data=True) / "bundle/spec.yaml")


def test_an_interval_is_that_of_the_rows(scored, tmp_path):
    run = scored[0].best()
    score, interval = scores_on_the_card(run.export(tmp_path))["eval_loss_per_token"]
    rows = run.predictions()
    rows = rows.assign(loss=rows.eval_loss_per_token * rows.tokens).groupby("prompt")[["loss", "tokens"]].sum()
    mean = rows.loss.sum() / rows.tokens.sum()
    margin = stats.t.ppf(0.975, len(rows) - 1) * stats.sem(rows.loss - mean * rows.tokens) / rows.tokens.mean()
    assert float(score) == pytest.approx(mean, abs=1e-4)
    assert numpy.array(interval.split(" to "), float) == pytest.approx([mean - margin, mean + margin], abs=margin / 10)


def test_the_scores_are_of_the_exported_step_or_absent(scored, tmp_path):
    sweep, spec = scored
    second, third = (sweep.best().export(tmp_path / str(step), step=step) for step in (2, 3))
    assert scores_on_the_card(second)["eval_loss"] == (f"{plain_evaluation(second, spec)['eval_loss']:.4f}", "none")
    assert "kept only for step 4" in card_of(second)
    assert (scores_on_the_card(third), "was not evaluated at step 3" in card_of(third)) == ({}, True)


def test_the_scores_are_of_the_exported_weights_if_trl_goes_back_to_its_best_model(fleet, spec, tmp_path):
    args = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps", "eval_steps": 1}
    spec["args"] |= args | {"max_steps": 3, "save_steps": 1}
    run = fleet.submit(spec | {"chunks": 1}).wait().best()
    for step in (None, 3):
        folder = run.export(tmp_path / str(step), step=step)
        assert scores_on_the_card(folder)["eval_loss"][0] == f"{plain_evaluation(folder, spec)['eval_loss']:.4f}"


def test_the_card_says_if_a_baseline_is_ahead_and_gives_a_state_clone_no_step_0(fleet, spec, tmp_path):
    spec["args"] |= {"max_steps": 2}
    # The loss falls, so the untuned model has the highest.
    sweep = fleet.submit(spec | {"chunks": 1, "baselines": ["untuned"], "objective": {"eval_loss": "max"}}).wait()
    untuned = f"{sweep.runs[2].metrics['eval_loss']:.4f}"
    card = card_of(sweep.best().export(tmp_path / "best"))
    assert f"(untuned) needs no training, and has eval_loss {untuned}. This model does not beat it." in card
    assert re.search(rf"^\| eval_loss \|.*\| {untuned} \|$", card, re.MULTILINE)
    clone = sweep.best().clone({"args.max_steps": 3, "data.eval": EVAL}, start="state")
    sweep.wait()
    card = card_of(clone.export(tmp_path / "clone"))
    assert re.search(r"^\| eval_loss \|.*\| - \|$", card, re.MULTILINE)
    assert ("strongest baseline" in card, "it is taken over other rows" in card) == (False, True)


@pytest.mark.parametrize(
    ("options", "message"), [({"format": "gguf"}, "is not a format"), ({"with_data": True}, "Give --bundle too")]
)
def test_bad_options_are_refused(scored, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        scored[0].best().export(tmp_path, **options)


def test_submitting_the_record_says_what_to_submit(scored, fleet, tmp_path):
    with pytest.raises(InputError, match=r"submit the bundle/spec\.yaml that `tunefleet export --bundle"):
        fleet.submit(scored[0].best().export(tmp_path) / "tunefleet.json")


def test_users_text_stays_text():
    cell = "a|b `c` [d](http://e) <img src=f> **g** _h_ i_j $k$ \\ &amp; \n# l"
    page = MarkdownIt("js-default", {"html": True}).render(table(["Name"], [[cell]]))
    assert re.findall("<td>(.*)</td>", page) == [
        "a|b `c` [d](http://e) &lt;img src=f&gt; **g** _h_ i_j $k$ \\ &amp;amp; # l"
    ]


def test_secrets_go_and_settings_stay():
    settings = {"pad_token": "<pad>", "token": True, "max_new_tokens": 3, "key": "answer", "url": "https://a.b/c?d=e"}
    secrets = {"token": SECRET, "judge_api_key": SECRET, "headers": {"Authorization": SECRET}}
    secrets |= {"proxies": [f"http://me:{SECRET}@proxy"], "note": f"hf_{'a' * 34}"}
    settings |= {"answer_token": "<answer>", "eos_token": "END", "text_key": "the_answers_column"}
    secrets |= dict.fromkeys(("GITHUB_TOKEN", "judge_token", "clientSecret", "apiKey", "webhook"), SECRET)
    secrets |= {"api_keys": [SECRET], "openai_key": f"{SECRET}-123", "judge": f"sk-proj-{SECRET}"}
    secrets |= {"url": f"https://a.b/?access_token={SECRET}&sig={SECRET}", "dsn": f"postgres://u:p@{SECRET}@db/x"}
    assert without_secrets(settings) == settings
    assert not re.search(f"{SECRET}|hf_a", json.dumps(without_secrets(secrets)))


@pytest.mark.parametrize(
    "name",
    [
        "/mnt/hf_pretrained_models/llama",
        "acme/hf_llama_3_8b_instruct",
        "acme/sk-bert-base-uncased-v2",
        "hf_instruction_dataset.jsonl",
        "/models/hf_MetaLlama3Instruct",
        "metrics.py:hf_accuracy_on_answers",
    ],
)
def test_a_name_that_begins_as_a_key_does_is_no_secret(name):
    assert without_secrets(name) == name


@pytest.mark.parametrize("prefix", ["hf_", "ghp_", "github_pat_11_", "sk-", "sk-or-v1-", "xoxb-1-", "AKIA", "AIza"])
def test_a_well_known_key_goes_whole(prefix):
    assert without_secrets(f"Use {prefix}{'A1b2' * 8}_c-3 here.") == "Use <removed> here."


@pytest.mark.parametrize("key", ["sk-Ab3_dEf6hIj-kLm2nOp5Tq", "sk-lf-01234567-89ab-cdef-0123-456789abcdef"])
def test_a_key_with_dashes_goes_too(key):
    assert without_secrets(key) == "<removed>"


def test_an_adapter_finds_a_base_whose_path_looks_like_a_secret(fleet, spec, model, tmp_path, capsys):
    base = shutil.copytree(model, tmp_path / "token=whole-words")
    run = fleet.submit(spec | {"model": str(base), "chunks": 1, "args": cases.ARGS | {"max_steps": 1}}).wait().best()
    assert AutoPeftModelForCausalLM.from_pretrained(run.export(tmp_path / "out")).name_or_path == str(base)
    assert "note: model.name looked like a secret, and has been removed" in capsys.readouterr().err


def starts(folders):
    on_an_adapter = {"name": folders["model"], "adapter": folders["adapter"]}
    return {
        "on a merged adapter": {"model": on_an_adapter},
        "quantized": {"model": {"name": folders["model"], "quantization": "nf4"}},
        "with more tokens": {"model": {"name": folders["model"], "tokenizer": folders["template"]}},
        "full": {"lora": None},
        "an adapter that goes on": {"model": on_an_adapter, "lora": None},
        "quantized, on a merged adapter": {"model": on_an_adapter | {"quantization": "nf4"}},
    }


@pytest.mark.parametrize(
    "kind", list(starts(dict.fromkeys(("model", "adapter", "template"))))[: None if ALL_CASES else 3]
)
def test_a_moved_export_loads_as_the_model_that_was_scored(fleet, spec, folders, tmp_path, kind):
    spec |= starts(folders)[kind] | {"chunks": 1, "args": cases.ARGS | {"max_steps": 3}}
    spec["data"]["eval"] = [{"text": "Reverse red cat: cat red<|end|>"}]
    spec["data"]["train"] = [{"text": row["prompt"] + row["completion"]} for row in cases.TRAIN]
    run = fleet.submit(spec).wait().best()
    moved = run.export(tmp_path / "first").rename(tmp_path / "moved")
    tokens = torch.tensor([tiny.make_tokenizer()(spec["data"]["eval"][0]["text"])["input_ids"]])
    loaded = [load_as_the_card_says(moved)]
    if (moved / "base").is_dir():
        loaded.append(AutoModelForCausalLM.from_pretrained(moved))
        with mock.patch("transformers.integrations.peft.is_peft_available", lambda: False):
            report = LlamaForCausalLM.from_pretrained(moved, output_loading_info=True)[1]
        assert list(report["unexpected_keys"]) == ["without_peft_installed_this_loads_only_the_untuned_base"]
        with pytest.raises(InputError, match="holds an adapter"):
            fleet.submit(spec | {"name": "not as a base", "model": str(moved)})
    elif kind not in ("full", "quantized"):
        loaded.append(AutoPeftModelForCausalLM.from_pretrained(moved))
    tolerance = 1e-2 if "quantized" in kind else 1e-5  # The worker trains a quantized model's adapter in bfloat16.
    for model in loaded:
        assert model(tokens, labels=tokens).loss.item() == pytest.approx(run.metrics["eval_loss"], abs=tolerance)


def test_a_reward_model_loads_when_moved_and_is_not_for_ollama(fleet, spec, folders, tmp_path):
    spec |= {"trainer": "reward", "chunks": 1, "model": {"name": folders["model"], "adapter": folders["adapter"]}}
    run = (
        fleet.submit(spec | cases.case(data={"train": tiny.pairs(8), "eval": tiny.pairs(3)}, max_steps=2)).wait().best()
    )
    scores = AutoPeftModelForSequenceClassification.from_pretrained(first := run.export(tmp_path / "first"))(TOKENS)
    moved = first.rename(tmp_path / "moved")
    for model in (load_as_the_card_says(moved), AutoModelForSequenceClassification.from_pretrained(moved)):
        assert model(TOKENS).logits.equal(scores.logits)
    with pytest.raises(InputError, match="gives scores and no text"):
        run.export(tmp_path / "ollama", format="ollama")
