"""The selftest's tiny model and rows, and the variants of both that only tests need."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import BitsAndBytesConfig, LlamaForCausalLM, LlamaForSequenceClassification

from tunefleet_gpuworker.selftest.tiny import TEMPLATE, WORDS, labelled, make_model, make_tokenizer, pairs, rows

__all__ = [
    "TEMPLATE",
    "WORDS",
    "as_chat",
    "labelled",
    "make_companions",
    "make_model",
    "make_tokenizer",
    "pairs",
    "rows",
]


def as_chat(row):
    roles = {"prompt": "user"}
    return {name: [{"role": roles.get(name, "assistant"), "content": text}] for name, text in row.items()}


def make_companions(root, model):
    """Other folders that specs can name, by what they hold."""
    folders = {name: str(root / name) for name in ("adapter", "quantized", "template")}
    adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    torch.manual_seed(0)
    get_peft_model(LlamaForCausalLM.from_pretrained(model), adapter).save_pretrained(folders["adapter"])
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    LlamaForCausalLM.from_pretrained(model, quantization_config=quantization).save_pretrained(folders["quantized"])
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folders["quantized"])
    tokenizer.add_tokens(["sleeps here"])
    tokenizer.save_pretrained(folders["template"])
    scorer = make_model(root / "scorer", 2, LlamaForSequenceClassification, num_labels=1)
    folders["with extra tokens"] = make_model(root / "extra")
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|user|>", "<|assistant|>"]})
    tokenizer.save_pretrained(folders["with extra tokens"])
    return folders | {"other": make_model(root / "other", seed=1, tie_word_embeddings=False), "scorer": scorer}
