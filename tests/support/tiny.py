"""A one-layer model with a tokenizer of its own, and rows to train it on."""

import random

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    PreTrainedTokenizerFast,
)

TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "here", "there", "now"]


def rows(count, seed=0):
    """Prompts of unequal length, each answered by its words in reverse."""
    chance = random.Random(seed)
    phrases = [chance.choices(WORDS, k=chance.randint(2, 7)) for _ in range(count)]
    return [{"prompt": f"Reverse {' '.join(words)}:", "completion": f" {' '.join(words[::-1])}"} for words in phrases]


def pairs(count, seed=0):
    """The same prompts, with the words in reverse preferred to the words in order."""
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": row["prompt"][7:-1]}
        for row in rows(count, seed)
    ]


def as_chat(row):
    roles = {"prompt": "user"}
    return {name: [{"role": roles.get(name, "assistant"), "content": text}] for name, text in row.items()}


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|pad|>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator([row["prompt"] + row["completion"] for row in rows(200)], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<|pad|>", eos_token="<|end|>", chat_template=TEMPLATE
    )


def make_model(folder, seed=0, model_class=LlamaForCausalLM, width=64, **settings):
    tokenizer = make_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=512,
        attention_bias=True,
        attention_dropout=0.1,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
        **{"tie_word_embeddings": True} | settings,
    )
    torch.manual_seed(seed)
    model_class(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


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
    return folders | {"other": make_model(root / "other", seed=1, tie_word_embeddings=False), "scorer": scorer}
