"""Warns of what the rows hold and the model will not see, and of start and end tokens that it will see twice."""

from collections.abc import Iterator

from transformers import PreTrainedTokenizerBase

from tunefleet_common.data.chat_traits import Trait, chats_in, has_field, last_question
from tunefleet_common.data.conversations import Message, Messages
from tunefleet_common.data.rows import DataRow, Shape
from tunefleet_gpuworker.inputs.chat_template import ChatTemplate
from tunefleet_gpuworker.inputs.row_survey import Finding
from tunefleet_gpuworker.models.end_of_turn import ends_of_turn, text_after_answer

Examples = dict[Trait, tuple[Finding, DataRow]]
"""For each trait of the data, which rows have it, and the first of those as the trainer gets it."""

_OTHER_TEMPLATE = "Use a model whose template has tools, or set args.chat_template_path."


def dropped_by_template(shape: Shape, template: ChatTemplate, examples: Examples) -> Iterator[str]:
    """The template drops a thing if it renders a row in the same way without that thing."""
    never_used = set()
    for trait, (finding, row) in sorted(examples.items(), key=lambda item: item[0].kind != "field"):
        chats = chats_in(shape, row)
        if trait.kind == "tools" and _renders_alike(template, chats, row, chats, row | {"tools": None}):
            yield f"The chat template drops 'tools', so the model never sees the tools of {finding}. {_OTHER_TEMPLATE}"
        elif trait.kind in ("field", "earlier field") and (trait.role, trait.detail) not in never_used:
            if _renders_alike(template, chats, row, [_without_field(chat, trait) for chat in chats], row):
                never_used.add((trait.role, trait.detail))
                yield _on_dropped_field(trait, finding, is_used_later=trait._replace(kind="field") in examples)
        elif trait.kind == "several calls" and ("assistant", "tool_calls") not in never_used:
            shortened = [[_with_first_call(message) for message in chat] for chat in chats]
            if _renders_alike(template, chats, row, shortened, row) and not _drops_calls(template, chats, row):
                yield f"The chat template writes only a turn's first tool call. A turn has more in {finding}."


def _on_dropped_field(trait: Trait, finding: Finding, is_used_later: bool) -> str:
    turns = f"the {trait.role}'s turns"
    if (trait.role, trait.detail) == ("assistant", "content"):
        turns += " with a tool call"
    if trait.kind == "earlier field":
        turns += " before the last question"
    start = f"The chat template drops '{trait.detail}' from {turns}, so the model never sees it in {finding}."
    if trait.kind == "earlier field" and is_used_later:
        return f"{start} To train on it, give each answer a row of its own."
    if trait.detail == "tool_calls":
        return f"{start} The model will not learn to call tools. {_OTHER_TEMPLATE}"
    return f"{start} If it matters, put it into the text, or use a template that writes it."


def _renders_alike(
    template: ChatTemplate, chats: list[Messages], row: DataRow, others: list[Messages], other_row: DataRow
) -> bool:
    texts = [template.try_render(chat, row) for chat in chats]
    return None not in texts and texts == [template.try_render(chat, other_row) for chat in others]


def _drops_calls(template: ChatTemplate, chats: list[Messages], row: DataRow) -> bool:
    return _renders_alike(template, chats, row, [[each | {"tool_calls": None} for each in chat] for chat in chats], row)


def _without_field(chat: Messages, trait: Trait) -> Messages:
    question = last_question(chat)
    meant = range(question) if trait.kind == "earlier field" else range(question, len(chat))
    blank = "" if trait.detail == "content" else None  # Transformers removes a field that is None.
    return [
        message | {trait.detail: blank} if index in meant and has_field(message, trait) else message
        for index, message in enumerate(chat)
    ]


def _with_first_call(message: Message) -> Message:
    return message | {"tool_calls": message["tool_calls"][:1]} if message.get("tool_calls") else message


def doubled_in_chats(template: ChatTemplate, examples: Examples) -> Iterator[str]:
    edges = {trait: finding for trait, (finding, _) in examples.items() if trait.is_about_a_token}
    if not edges:
        return
    tokenizer = template.tokenizer
    text = template.try_render([{"role": "user", "content": "A question"}], {}) or ""
    first = tokenizer.convert_ids_to_tokens(tokenizer(text, add_special_tokens=False)["input_ids"][:1])
    starts = {token for token in [tokenizer.bos_token, *first] if token in tokenizer.added_tokens_encoder}
    of_template = tokenizer.convert_ids_to_tokens(ends_of_turn(tokenizer))
    ends = {tokenizer.eos_token, *of_template} if of_template else set()
    for trait, finding in edges.items():
        if trait.kind == "starts with" and trait.detail in starts and trait.detail in text:
            yield (
                f"The start token is there twice in {finding}: the {trait.role}'s text starts with {trait.detail}, "
                "which the chat template adds too. Remove it from the text."
            )
        elif trait.kind == "ends with" and trait.detail in ends:
            yield (
                f"The end token is there twice in {finding}: the {trait.role}'s text ends with {trait.detail}, and "
                "the chat template ends the turn too. Remove it from the text."
            )


def doubled_in_text(tokenizer: PreTrainedTokenizerBase, examples: Examples, has_answers: bool) -> Iterator[str]:
    tokens = tokenizer("text")["input_ids"]
    start, end = Trait("starts with", str(tokenizer.bos_token)), Trait("ends untidily with", str(tokenizer.eos_token))
    if start in examples and tokens[0] == tokenizer.bos_token_id:
        yield (
            f"The start token is there twice in {examples[start][0]}: the text starts with {start.detail}, which the "
            "tokenizer adds too. Remove it from the text."
        )
    if has_answers and tokens[-1] == tokenizer.eos_token_id:
        yield (
            f"The end token is there twice in each row: the tokenizer adds {end.detail}, and so does TRL. Set "
            "model.tokenizer_kwargs.add_eos_token to false."
        )
    elif end in examples:
        yield (
            f"The end token is there twice in {examples[end][0]}: the text has {end.detail} twice, or has white "
            "space after it, in which case TRL adds another. Remove it from the text."
        )


def without_end_of_turn(tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    if (text := text_after_answer(tokenizer)) is not None and not ends_of_turn(tokenizer):
        yield (
            f"The chat template ends an answer with {text!r:.40}, which holds no special token, so the model will not "
            "stop there when it generates. End a turn with {{ eos_token }} in the template, or add the template's "
            "tokens through model.tokenizer_kwargs.additional_special_tokens."
        )
