"""Writes an export's model card, in the form that the Hugging Face Hub reads."""

from collections.abc import Iterator
from typing import Any

from tunefleet.operations.export.exported import Exported
from tunefleet.operations.export.loading_code import loading_code
from tunefleet.operations.export.markdown import as_yaml, bullets, code_block, paragraphs, table, text
from tunefleet_common.spec.content_pins import is_content_pin
from tunefleet_common.spec.seeds import DEFAULT_SEED
from tunefleet_common.store import layout

_NOT_SETTINGS = ("embeddings", "pins", "environment", "reproduces", "is_plain_text")


def model_card(model: Exported, scores: str, ollama_notes: list[str] | None, bundle_notes: list[str] | None) -> str:
    """`scores` is Markdown. The notes are None for an export without a Modelfile, or without a bundle."""
    sections = {
        "Base": table(["Part", "Name", "Revision"], _base_rows(model.record["model"])),
        "Scores": scores,
        "How to load it": _loading(model),
        "Ollama": None if ollama_notes is None else _ollama(ollama_notes),
        "Data": _data(model),
        "Settings": _settings(model),
        "Versions": _versions(model),
        "Training it again": _training_again(model, bundle_notes),
    }
    return paragraphs(
        f"---\n{as_yaml(_front_matter(model))}---",
        f"# {text(model.sweep.name)}, run {model.run.id}",
        " ".join(_summary(model)),
        *(f"## {title}\n\n{body}" for title, body in sections.items() if body),
    ) + "\n"  # fmt: skip


def _is_on_the_hub(name: str | None) -> bool:
    """A spec's folders have absolute paths."""
    return name is not None and not name.startswith(("/", layout.STORED))


def _entries(model: Exported) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each source of rows with its split, in the form of a mixture's entry."""
    for split in ("train", "eval"):
        source = model.record["data"].get(split)
        for entry in source if isinstance(source, list) else [{"file": source}] if isinstance(source, dict) else []:
            yield split, entry


def _front_matter(model: Exported) -> dict[str, Any]:
    is_adapter, base = model.is_adapter and not model.is_merged, model.record["model"].get("name")
    matter: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if model.is_scorer else "text-generation",
        "tags": ["tunefleet", "trl", model.record["trainer"]],
    }
    if _is_on_the_hub(base):
        relation = "adapter" if is_adapter and not model.has_base else "finetune"
        matter |= {"base_model": base, "base_model_relation": relation}
    files = [entry["file"] for split, entry in _entries(model) if split == "train"]
    if datasets := sorted({file["hub"] for file in files if "hub" in file}):
        matter["datasets"] = datasets
    return matter


def _summary(model: Exported) -> Iterator[str]:
    run = model.run
    kind = "An adapter" if model.is_adapter else "A full fine-tune"
    merged = ", and merged into its base" if model.is_merged else ""
    yield f"{kind}, trained by tunefleet with TRL's {text(model.record['trainer'])} trainer{merged}."
    yield f"These are its weights at step {model.step} of {run.total_steps}."
    if run.state != "completed":
        yield f"The run is {'set aside' if run.is_set_aside else run.state}, at step {run.step}."
    if run.start != "fresh":
        yield f"It began from the {run.start} of run {run.parent}, whose training the settings below leave out."
    if run.starts_from:
        yield f"It began from run {run.starts_from.run} of the sweep {text(run.starts_from.sweep)}."
    if model.is_the_originals is not None:
        outcome = "the same" if model.is_the_originals else "other"
        yield f"It was trained from a bundle, and has {outcome} weights."


def _base_rows(spec: dict[str, Any]) -> Iterator[list[str]]:
    if factory := spec.get("factory"):
        yield ["Model", f"made by {factory['call']}", factory.get("source") or factory.get("code") or "not pinned"]
    for part, name, revision in (
        ("Model", spec.get("name"), spec.get("revision")),
        ("Starting adapter", spec.get("adapter"), spec.get("adapter_revision")),
        ("Tokenizer", spec.get("tokenizer"), spec.get("tokenizer_kwargs", {}).get("revision")),
    ):
        if name and name.startswith(layout.STORED):
            yield [part, f"from the sweep {spec.get('sweep')}", f"step {name.rpartition('-step')[2].partition('/')[0]}"]
        elif name:
            yield [part, name, f"checksum {revision}" if is_content_pin(revision) else revision or "not pinned"]


def _loading(model: Exported) -> str:
    about = None
    if model.has_base and not model.is_merged:
        about = (
            "The base is in `base/`, and this code works wherever the folder is. `AutoPeftModel` works only where the "
            "folder was exported to. Without PEFT installed, Transformers would load the base alone."
        )
    elif model.is_adapter and not model.is_merged and not _is_on_the_hub(model.record["model"].get("name")):
        about = "The base is a folder that is not part of this export. Change its path if you have it elsewhere."
    if model.record.get("is_plain_text"):
        about = paragraphs(
            about, "It was trained and scored on plain text, so give it prompts without a chat template."
        )
    if "factory" in model.record["model"]:
        about = paragraphs(about, "Only the weights of the factory's model are here, and no hooks that it has added.")
    return paragraphs(code_block("python", loading_code(model)), about)


def _ollama(notes: list[str]) -> str:
    return paragraphs(code_block("sh", "ollama create NAME  # In this folder.\nollama run NAME"), bullets(notes))


def _data(model: Exported) -> str:
    rows = []
    for split, entry in _entries(model):
        file = entry["file"]
        if "hub" in file:
            name = " ".join(filter(None, [file["hub"], file.get("config"), f"({file.get('split', 'train')})"]))
            rows.append([split, name, f"Hub revision {file.get('revision') or 'not pinned'}"])
        else:
            rows.append([split, file["name"], f"SHA-256 {file['upload']}"])
    if isinstance(share := model.record["data"].get("eval"), float):
        rows.append(["eval", f"a share of {share:g} of the train rows, held out", "-"])
    about = (
        "A SHA-256 is not of the file, but of its rows as tunefleet writes them, so it does not depend on the file's "
        "format. It is that of the file that `export --bundle --with-data` writes."
    )
    return paragraphs(table(["Split", "Source", "Identified by"], rows), about)


def _settings(model: Exported) -> str:
    settings = {key: value for key, value in model.record.items() if key not in _NOT_SETTINGS}
    settings["args"] = {"seed": DEFAULT_SEED} | settings.get("args", {})
    if model.pins.bf16 is False and settings["args"].get("bf16") is None:  # TRL's default is true.
        settings["args"]["bf16"] = False
    return paragraphs(code_block("yaml", as_yaml(settings)), "All other settings have TRL's and PEFT's defaults.")


def _versions(model: Exported) -> str:
    pins = model.pins
    rows = [*model.environment.items(), *pins.kernels.items()]
    rows += [("threads", str(pins.threads))] if pins.threads else []
    about = "These are of the worker that trained the model."
    if "environment" not in model.record:
        about = "The release of tunefleet that trained this model did not record the other libraries' versions."
    if len(model.run.platforms) > 1:
        used = "; ".join(f"torch {each.torch} on {each.device}" for each in model.run.platforms)
        about = f"The run has moved between unlike workers: {text(used)}. The table is of the one that wrote the model."
    return paragraphs(table(["What", "Version or value"], rows), about)


def _training_again(model: Exported, notes: list[str] | None) -> str:
    checksum = f"The checksum of the trained weights, before any merge, is {model.checksum}."
    if model.run.start != "fresh":
        return f"No spec trains these weights again, since the run began from another run's. {checksum}"
    if notes is None:
        return f"`tunefleet export --bundle` adds a spec that trains these weights again. {checksum}"
    commands = f"tunefleet run bundle/spec.yaml --set name=again\ntunefleet export again --step {model.step} --to again"
    about = f"{checksum} The run warns if its weights differ, as they may with other versions or another device."
    return paragraphs(code_block("sh", commands), about, bullets(notes))
