"""Shows a batch as text, with brackets around the tokens that count towards the loss."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from transformers import PreTrainedTokenizerBase


def indented(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.split("\n"))


def _marked(tokenizer: PreTrainedTokenizerBase, tokens: list[int], in_loss: list[bool]) -> str:
    parts = []
    for is_in_loss, group in itertools.groupby(zip(tokens, in_loss, strict=True), key=lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in group])
        parts.append(f"⟦{text}⟧" if is_in_loss else text)
    return "".join(parts)


def marked_sequences(
    tokenizer: PreTrainedTokenizerBase, batch: dict[str, torch.Tensor], names: Sequence[str]
) -> Iterator[str]:
    """`names` has a name for each sequence of the batch."""
    loss_mask = batch["completion_mask"].bool() if "completion_mask" in batch else batch["labels"] != -100
    loss_mask[:, 0] = False  # Nothing comes before the first token, so it is never predicted.
    attention_mask = batch.get("attention_mask", torch.ones_like(loss_mask)).bool()
    for name, tokens, in_loss, present in zip(names, batch["input_ids"], loss_mask, attention_mask, strict=False):
        share = f"{in_loss.sum()} of its {present.sum()} tokens"
        yield f"The {name} as the model sees it. {share} ⟦count towards the loss⟧:"
        yield indented(_marked(tokenizer, tokens[present].tolist(), in_loss[present].tolist()))
