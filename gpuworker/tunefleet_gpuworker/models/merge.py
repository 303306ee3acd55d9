"""Merges the exported adapter in the folder `source` into its base, and writes the result to `destination`."""

import json
import shutil
from pathlib import Path

from peft import PeftConfig, PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl.trainer.utils import create_model_from_path

from tunefleet_common.spec.trainers import DEFAULT_TRAINER, TRAINERS
from tunefleet_gpuworker.models.end_of_turn import write_generation_config
from tunefleet_gpuworker.models.export import open_up_weights


def main(source: str, destination: str) -> None:
    adapter, folder = Path(source), Path(destination)
    run = json.loads((adapter / "tunefleet.json").read_bytes())
    spec, config = run["model"], PeftConfig.from_pretrained(adapter)
    options = {} if "factory" in spec else spec.get("kwargs", {})
    options = {"trust_remote_code": run.get("args", {}).get("trust_remote_code", False)} | options
    options.pop("quantization_config", None)
    options.pop("attn_implementation", None)  # This option may need a GPU, and does not change the weights.
    name, revision = (
        (str(adapter / "base"), None) if (adapter / "base").is_dir() else (spec.get("name"), spec.get("revision"))
    )
    is_scorer = TRAINERS[run.get("trainer", DEFAULT_TRAINER)].is_scorer
    name, options = name or config.base_model_name_or_path, options | {"revision": revision, "dtype": spec["dtype"]}
    if is_scorer:
        base = AutoModelForSequenceClassification.from_pretrained(name, **options | {"num_labels": 1})
    else:
        base = create_model_from_path(name, **options)
    if getattr(base, "is_quantized", False):
        base = base.dequantize().to(base.dtype)
    tokenizer = AutoTokenizer.from_pretrained(adapter, trust_remote_code=options["trust_remote_code"])
    if run["embeddings"] != base.get_input_embeddings().num_embeddings:
        base.resize_token_embeddings(run["embeddings"])
    model = PeftModel.from_pretrained(base, adapter).merge_and_unload(safe_merge=True)
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    if outputs is not None and not inputs.weight.equal(outputs.weight):
        model.config.tie_word_embeddings = False  # `modules_to_save` has trained them apart.
    if is_scorer:  # The score is read at the last token that is not padding.
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_generation_config(model, tokenizer, folder)
    open_up_weights(folder)
    shutil.copy(adapter / "tunefleet.json", folder)
