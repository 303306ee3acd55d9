"""Makes a tiny one-layer model, its tokenizer, and rows to train it on."""

import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "here", "there", "now"]


def rows(count: int, seed: int = 0) -> list[dict[str, str]]:
    """Prompts of unequal length, each answered by its words in reverse."""
    chance = random.Random(seed)
    phrases = [chance.choices(WORDS, k=chance.randint(2, 7)) for _ in range(count)]
    return [{"prompt": f"Reverse {' '.join(words)}:", "completion": f" {' '.join(words[::-1])}"} for words in phrases]


def pairs(count: int, seed: int = 0) -> list[dict[str, str]]:
    """The same prompts, with the words in reverse preferred to the words in order."""
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": row["prompt"][7:-1]}
        for row in rows(count, seed)
    ]


def labelled(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """The same prompts, of which every third has the rejected answer and says so."""
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen" if number % 3 else "rejected"], "label": number % 3 > 0}
        for number, pair in enumerate(pairs(count, seed))
    ]


def make_tokenizer() -> PreTrainedTokenizerBase:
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


def make_model(
    folder: Path, seed: int = 0, model_class: type[PreTrainedModel] = LlamaForCausalLM, width: int = 64, **settings: Any
) -> str:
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
