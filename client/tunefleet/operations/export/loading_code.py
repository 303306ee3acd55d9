"""The code with which a model card says how to load its model."""

from typing import Any

from tunefleet.operations.export.exported import Exported
from tunefleet_common.spec.content_pins import is_content_pin
from tunefleet_common.spec.reproduces import REMOVED


def loading_code(model: Exported) -> str:
    auto = "AutoModelForSequenceClassification" if model.is_scorer else "AutoModelForCausalLM"
    imports, options = [auto, "AutoTokenizer"], _options(model)
    trust = ", trust_remote_code=True" if options.get("trust_remote_code") else ""
    lines = ['folder = "."  # Where this file is.', f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})"]
    if model.is_merged or not model.is_adapter:
        lines.append(f"model = {auto}.from_pretrained(folder{trust})")
        return "\n".join([f"from transformers import {', '.join(imports)}", "", *lines])

    spec = model.record["model"]
    arguments = ['f"{folder}/base"' if model.has_base else repr(spec["name"])]
    quantization = options.pop("quantization_config", None) or _quantization(spec)
    arguments += [f"{key}={value!r}" for key, value in options.items()]
    if quantization and not model.has_base:  # A base that comes along has been saved in quantized form.
        lines.append(f"quantization = AutoQuantizationConfig.from_dict({quantization!r})")
        arguments.append("quantization_config=quantization")
    lines.append(f"base = {auto}.from_pretrained({', '.join(arguments)})")
    if _may_have_grown(model.record):
        lines.append(f"base.resize_token_embeddings({model.record['embeddings']:d})")
    if model.is_scorer:
        lines.append("base.config.get_text_config().pad_token_id = tokenizer.pad_token_id")
    lines.append("model = PeftModel.from_pretrained(base, folder)")
    if model.has_generation_config:
        imports.append("GenerationConfig")
        lines.append("base.generation_config = GenerationConfig.from_pretrained(folder)  # It has the stop tokens.")
    head = ["from peft import PeftModel", f"from transformers import {', '.join(imports)}"]
    if quantization and not model.has_base:
        head.append("from transformers.quantizers import AutoQuantizationConfig")
    return "\n".join([*head, "", *lines])


def _options(model: Exported) -> dict[str, Any]:
    """The arguments with which the run has loaded its base."""
    spec = model.record["model"]
    options = {"dtype": spec["dtype"]}
    if not (model.has_base or is_content_pin(spec.get("revision"))):
        options["revision"] = spec.get("revision")
    if model.record.get("args", {}).get("trust_remote_code"):
        options["trust_remote_code"] = True
    if model.is_scorer:
        options["num_labels"] = 1
    kwargs = {} if "factory" in spec else spec.get("kwargs", {})
    return options | {key: value for key, value in kwargs.items() if key.isidentifier() and value != REMOVED}


def _quantization(spec: dict[str, Any]) -> dict[str, Any] | None:
    if (kind := spec.get("quantization")) is None:
        return None
    if kind == "int8":
        return {"load_in_8bit": True}
    options = {"quant_type": kind, "use_double_quant": True, "compute_dtype": spec["dtype"]}
    return {"load_in_4bit": True} | {f"bnb_4bit_{key}": value for key, value in options.items()}


def _may_have_grown(record: dict[str, Any]) -> bool:
    """Whether the run may have added tokens to its base."""
    by_model = record["model"].keys() & {"tokenizer", "tokenizer_kwargs", "adapter"}
    by_code = record.keys() & {"trainer_kwargs", "trainer_class"}
    return bool(by_model or by_code or "chat_template_path" in record.get("args", {}))
