"""Readies an exported model for `ollama create`: merges an adapter, and adds a Modelfile."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

from tunefleet_gpuworker.models import merge
from tunefleet_gpuworker.models.end_of_turn import ends_of_turn, listed_stops
from tunefleet_gpuworker.models.ollama_template import ChatLayout, differences
from tunefleet_gpuworker.models.ollama_tokenizer import fit_tokenizer

_PLAIN_TEMPLATE = "{{ .Prompt }}"


def main(source: str, destination: str, notes_file: str) -> None:
    """The folders are the same for a model that is no adapter. The notes say how Ollama differs from Transformers."""
    if source != destination:
        merge.main(source, destination)
    Path(notes_file).write_text(json.dumps(prepare(Path(destination))))


def prepare(folder: Path) -> list[str]:
    run = json.loads((folder / "tunefleet.json").read_bytes())
    options = [run.get("args", {}), run["model"].get("kwargs", {}), run["model"].get("tokenizer_kwargs", {})]
    trust = any(each.get("trust_remote_code") for each in options)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    generation = GenerationConfig.from_dict(json.loads((folder / "generation_config.json").read_bytes()))
    template, adds_bos, notes = _template(tokenizer)
    if run.get("is_plain_text") and template != _PLAIN_TEMPLATE:
        notes.append(
            "The run was trained on plain text, but Ollama applies the base's chat template. To give the model its "
            f"prompts as in training, change the Modelfile's TEMPLATE to {_PLAIN_TEMPLATE}."
        )
    lines = ["FROM .", f'TEMPLATE """{template}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in _stops(tokenizer, generation)]
    lines += [f"PARAMETER {name} {value}" for name, value in _sampling(generation).items()]
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8")
    _add_keys(folder / "tokenizer_config.json", {"add_bos_token": adds_bos})
    _add_keys(folder / "config.json", _earlier_rope_keys(json.loads((folder / "config.json").read_bytes())))
    return notes + fit_tokenizer(folder)


def _template(tokenizer: PreTrainedTokenizerBase) -> tuple[str, bool, list[str]]:
    """Returns Ollama's template, whether Ollama is to put the BOS token in front of it, and the notes."""
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    if not tokenizer.chat_template:
        return _PLAIN_TEMPLATE, adds_bos, ["The model has no chat template, so Ollama continues a prompt as it is."]
    if (layout := ChatLayout.of(tokenizer)) is None:
        problem = "The chat template cannot be converted, since it does not write a question as it is given."
        return _PLAIN_TEMPLATE, adds_bos, [f"{problem} Write the Modelfile's TEMPLATE yourself."]
    notes = list(differences(tokenizer, layout))
    # A chat gets its BOS token only from the template, so Ollama must not add a second.
    if adds_bos and all(text.startswith(tokenizer.bos_token) for text in (layout.start, layout.before_system)):
        return layout.without_prefix(tokenizer.bos_token).go_template(), True, notes
    return layout.go_template(), False, notes


def _stops(tokenizer: PreTrainedTokenizerBase, generation: GenerationConfig) -> Iterator[str]:
    """Ollama ends at the generation config's tokens anyway, so those that a Modelfile cannot quote are left out."""
    for token in dict.fromkeys([*listed_stops(generation), *ends_of_turn(tokenizer)]):
        if (text := tokenizer.decode([token])) and text.isprintable() and '"' not in text:
            yield text


def _sampling(generation: GenerationConfig) -> dict[str, float]:
    """Transformers' settings in place of Ollama's defaults, which sample, and penalize repeats."""
    settings = {"temperature": 0.0, "repeat_penalty": generation.repetition_penalty or 1.0}
    if generation.do_sample:
        top_k = 50 if generation.top_k is None else generation.top_k
        settings |= {"temperature": generation.temperature or 1.0, "top_k": top_k, "top_p": generation.top_p or 1.0}
    return settings


def _earlier_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Transformers 5 has renamed these. Without them Ollama takes its defaults in silence, and the model rambles."""
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" not in rope:  # Some models have settings for each kind of layer, which Ollama reads as they are.
        return {}
    keys = {"rope_theta": rope.pop("rope_theta")}
    if (kind := rope.get("rope_type", "default")) != "default":
        keys["rope_scaling"] = rope | {"type": kind}
    return keys


def _add_keys(path: Path, keys: dict[str, Any]) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | keys, indent=2) + "\n")
