"""What plain TRL makes of an exported folder. It shares no code with the worker."""

import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from tunefleet_gpuworker.selftest.plain import TRAINERS, reset_libraries


def plain_evaluation(folder, spec, rows=None):
    """The metrics of the model in `folder` on the spec's eval rows. DPO's reference is the spec's model."""
    reset_libraries()
    config_class, trainer_class = TRAINERS[spec["trainer"]]
    loader = AutoPeftModelForCausalLM if Path(folder, "adapter_config.json").exists() else AutoModelForCausalLM
    model, data = loader.from_pretrained(folder, dtype=torch.float32), Dataset.from_list(rows or spec["data"]["eval"])
    more = {"ref_model": AutoModelForCausalLM.from_pretrained(spec["model"])} if spec["trainer"] == "dpo" else {}
    with tempfile.TemporaryDirectory() as output:
        args = config_class(output, disable_tqdm=True, use_cpu=True, bf16=False)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        trainer = trainer_class(
            model, args=args, train_dataset=data, eval_dataset=data, processing_class=tokenizer, **more
        )
        return trainer.evaluate()
