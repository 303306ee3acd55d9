"""Finds the tokens with which a chat template ends an assistant's turn, so that generation can stop there.

A base model's generation config lacks that token, and so the tuned model would talk on into the next turn.
"""

import copy
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from trl.data_utils import common_prefix_length

from tunefleet_gpuworker.inputs.chat_template import ChatTemplate

_ANSWER, _REASONING, _NEXT_QUESTION = "probe answer", "probe reasoning", "probe question"
_CHAT = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": _ANSWER}]


def text_after_answer(tokenizer: PreTrainedTokenizerBase, goes_on: bool = False) -> str | None:
    """What the template writes after an answer: to the chat's end, or with `goes_on` up to the next question.

    None if the tokenizer has no template that writes such a chat.
    """
    chat = [*_CHAT, {"role": "user", "content": _NEXT_QUESTION}] if goes_on else _CHAT
    text = ChatTemplate(tokenizer).try_render(chat, {}) or ""
    return text.rpartition(_ANSWER)[2].partition(_NEXT_QUESTION)[0] if _ANSWER in text else None


def ends_of_turn(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Usually one token. Empty if there is no template, or if it ends a turn with ordinary text."""
    if not tokenizer.chat_template:
        return []
    at_the_end = _added_tokens(tokenizer, text_after_answer(tokenizer))
    in_the_middle = _added_tokens(tokenizer, text_after_answer(tokenizer, goes_on=True))
    # What follows the shared tokens is the next turn's header, or as with Phi-3 the end of the whole text.
    if shared := at_the_end[: common_prefix_length(at_the_end, in_the_middle)]:
        return shared[:1] if _always_starts_another_turn(tokenizer) else shared[-1:]
    # OLMo's template ends the last turn with a token of its own, and GLM's ends a turn only by starting the next.
    return at_the_end[:1] + [token for token in in_the_middle[:1] if not _ends_reasoning(tokenizer, token)]


def _always_starts_another_turn(tokenizer: PreTrainedTokenizerBase) -> bool:
    prompting = ChatTemplate(tokenizer, prompt_options={})
    return prompting.try_render(_CHAT, {}) == ChatTemplate(tokenizer).try_render(_CHAT, {})


def _ends_reasoning(tokenizer: PreTrainedTokenizerBase, token: int) -> bool:
    """Whether the token also stands between a turn's reasoning and its answer, as in gpt-oss's template."""
    question, answer = _CHAT
    text = ChatTemplate(tokenizer).try_render([question, answer | {"reasoning_content": _REASONING}], {}) or ""
    return token in _added_tokens(tokenizer, text.partition(_REASONING)[2].partition(_ANSWER)[0])


def _added_tokens(tokenizer: PreTrainedTokenizerBase, text: str | None) -> list[int]:
    added = tokenizer.added_tokens_decoder
    tokens = tokenizer(text or "", add_special_tokens=False)["input_ids"]
    return [token for token in tokens if token in added and added[token].content.strip()]


def listed_stops(config: GenerationConfig) -> list[int]:
    tokens = config.eos_token_id
    return [tokens] if isinstance(tokens, int) else list(tokens or [])


def stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The model's own stop tokens, with the tokenizer's end token and the template's end of turn."""
    stops = listed_stops(model.generation_config)
    if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in stops:
        stops.insert(0, tokenizer.eos_token_id)
    return stops + [end for end in ends_of_turn(tokenizer) if end not in stops]


def write_generation_config(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Writes the model's generation config with all stop tokens. The model, which may train on, is not changed."""
    if not model.can_generate():
        return
    config = copy.deepcopy(model.generation_config)
    if (stops := stop_tokens(model, tokenizer)) != listed_stops(config):
        config.eos_token_id = stops
    # `save_pretrained` would refuse settings that the base came with, such as a temperature without sampling.
    config.to_json_file(folder / "generation_config.json", use_diff=True, keys_to_pop=["compile_config"])
