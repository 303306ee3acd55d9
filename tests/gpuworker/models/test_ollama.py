"""The Modelfile. `tests/fleet/test_real_ollama.py` has Ollama itself render these templates."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from support import tiny
from support.chat_templates import CHATS, tokenizer_with
from tunefleet_gpuworker.models import ollama
from tunefleet_gpuworker.models.ollama_template import ChatLayout, differences
from tunefleet_gpuworker.models.ollama_tokenizer import fit_tokenizer


@pytest.mark.parametrize("name", ["tiny", "qwen2_5", "llama3", "phi3", "gemma3"])
def test_the_layout_writes_what_the_chat_template_does(name):
    layout = ChatLayout.of(tokenizer := tokenizer_with(name))
    for chat in CHATS:
        assert layout.render(chat) == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tiny", []),
        ("qwen2_5", ["takes tools"]),
        ("llama3", ["trims the space"]),
        ("gemma", ["writes no system message", "trims the space"]),
        ("qwen3", ["takes the reasoning out", "takes tools"]),
        ("numbered", ["several turns"]),
    ],
)
def test_what_differs_is_said(name, expected):
    found = list(differences(tokenizer := tokenizer_with(name), ChatLayout.of(tokenizer)))
    assert len(found) == len(expected)
    assert all(words in note for words, note in zip(expected, found, strict=True))


def prepared(folder, tokenizer, **generation):
    """Returns the Modelfile, the notes, and whether Ollama adds the BOS token."""
    tiny.make_model(folder)
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=tokenizer.eos_token_id, **generation).save_pretrained(folder)
    (folder / "tunefleet.json").write_text('{"model": {}}')
    notes = ollama.prepare(folder)
    text = "What's 12 + 3?\n\n    (é) runs.there \t"
    assert AutoTokenizer.from_pretrained(folder)(text)["input_ids"] == tokenizer(text)["input_ids"]
    adds_bos = json.loads((folder / "tokenizer_config.json").read_text())["add_bos_token"]
    return (folder / "Modelfile").read_text(), notes, adds_bos


@pytest.mark.parametrize(("name", "by_tokenizer"), [("llama3", True), ("llama3", False), ("tiny", True)])
def test_a_prompt_has_as_many_bos_tokens_as_the_chat_template_writes(tmp_path, name, by_tokenizer):
    modelfile, _, by_ollama = prepared(tmp_path, tokenizer_with(name, adds_bos=by_tokenizer))
    assert by_ollama + ("<bos>" in modelfile) == (name == "llama3")


@pytest.mark.parametrize(("name", "note"), [(None, "has no chat template"), ("shouting", "cannot be converted")])
def test_without_a_usable_template_prompts_go_in_as_they_are(tmp_path, name, note):
    modelfile, (said, _), adds_bos = prepared(tmp_path, tokenizer_with(name, adds_bos=True))
    assert ('TEMPLATE """{{ .Prompt }}"""' in modelfile, note in said, adds_bos) == (True, True, True)


@pytest.mark.parametrize(
    ("rule", "token", "note"),
    [
        ({"type": "ByteLevel"}, "1", "blank and indented lines"),
        ({"type": "ByteLevel"}, "12", "splits punctuation"),
        ({"type": "Metaspace"}, "1", "Copy the base's tokenizer.model"),
    ],
)
def test_tokens_that_ollama_splits_otherwise_are_named(tmp_path, rule, token, note):
    (path := tmp_path / "tokenizer.json").write_text(
        json.dumps({"pre_tokenizer": rule, "model": {"vocab": {token: 0}}})
    )
    (said,) = fit_tokenizer(tmp_path)
    assert (note in said, "Split" in path.read_text()) == (True, "blank" in note)


def test_the_models_own_sampling_replaces_ollamas(tmp_path):
    modelfile, _, _ = prepared(tmp_path, tokenizer_with("tiny"), do_sample=True, temperature=0.6, top_p=0.9)
    settings = ['stop "<|end|>"', "temperature 0.6", "repeat_penalty 1.0", "top_k 50", "top_p 0.9"]
    assert modelfile.splitlines()[-5:] == [f"PARAMETER {each}" for each in settings]


def test_an_export_for_ollama_is_merged_and_has_the_rope_keys_that_ollama_reads(fleet, spec, tmp_path):
    fleet.submit(spec | {"chunks": 1}).wait()
    fleet.cli("export", spec["name"], "--format", "ollama", "--to", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not Path(tmp_path, "adapter_config.json").exists()
    assert (
        json.loads((tmp_path / "config.json").read_text())["rope_theta"] == model.config.rope_parameters["rope_theta"]
    )
    assert "PARAMETER temperature 0.0" in (tmp_path / "Modelfile").read_text()
    card = (tmp_path / "README.md").read_text()
    assert "was scored before it was merged" in card and "trained on plain text, but Ollama applies" in card
