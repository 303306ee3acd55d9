"""Converts ShareGPT and Alpaca rows, and chats in another form than the trainer reads, to TRL's forms."""

from typing import Any

from tunefleet_common.data.conversations import Messages, RowError, as_content, as_messages, as_text, split_answer
from tunefleet_common.data.forms import TrainerRows


def translate(row: dict[str, Any], trainer: TrainerRows, chat: bool, keeps_fields: bool) -> None:
    """Changes a row that has no 'prompt', in place."""
    if name := next((name for name in ("messages", "conversations", "conversation") if name in row), None):
        _from_conversation(row, name, trainer, keeps_fields)
    elif "instruction" in row:
        _from_alpaca(row, trainer, chat, keeps_fields)
    if trainer.reads("label") and "label" not in row and "kto_tag" in row:  # LLaMA-Factory's name for the label.
        row["label"] = row.pop("kto_tag")


def _is_pair(row: dict[str, Any], trainer: TrainerRows) -> bool:
    return trainer.reads("chosen") and "chosen" in row


def _is_whole_conversation(answer: Any) -> bool:
    if isinstance(answer, str):
        return False
    content = as_content("chosen", answer)
    return isinstance(content, list) and (len(content) > 1 or content[0]["role"] != "assistant")


def _from_conversation(row: dict[str, Any], name: str, trainer: TrainerRows, keeps_fields: bool) -> None:
    is_pair = _is_pair(row, trainer)
    if is_pair and name == "messages" and _is_whole_conversation(row["chosen"]):
        return  # TRL takes the prompt from the pair.
    messages = as_messages(name, row.pop(name), keeps_fields)
    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row["system"]})
    if trainer.reads("messages"):
        row["messages"] = messages
        return
    ends_in_answer = messages[-1]["role"] == "assistant"
    row["prompt"], answer = split_answer(messages) if ends_in_answer else (messages, [])
    if is_pair:
        for side in ("chosen", "rejected"):
            if isinstance(row.get(side), str):
                row[side] = [{"role": "assistant", "content": row[side]}]
    elif trainer.reads("completion"):
        if isinstance(row.get("completion"), str):
            row["completion"] = [{"role": "assistant", "content": row["completion"]}]
        elif not (answer or "completion" in row):
            raise RowError(f"'{name}' does not end in an assistant's turn, so it has no answer to learn from.")
        row.setdefault("completion", answer)
    elif trainer.reads_only_prompts and answer and "reference" not in row:
        # TRL passes every column to the reward functions, except a column named `completion`.
        row["reference"] = as_text(answer)


def _from_alpaca(row: dict[str, Any], trainer: TrainerRows, chat: bool, keeps_fields: bool) -> None:
    parts = [as_content("instruction", row.pop("instruction")), row.get("input")]
    if not isinstance(row.get("input"), list | dict):  # Such an input stays, so that it is reported as an oddity.
        row.pop("input", None)
    row["prompt"] = "\n\n".join(str(part) for part in parts if part is not None and str(part).strip())
    if trainer.reads("completion") and not _is_pair(row, trainer) and "completion" not in row and "output" in row:
        row["completion"] = as_content("output", row.pop("output"), keeps_fields)
    if chat:
        row["prompt"] = [*_earlier_turns(row), {"role": "user", "content": row["prompt"]}]


def _earlier_turns(row: dict[str, Any]) -> Messages:
    turns = [{"role": "system", "content": row["system"]}] if row.get("system") else []
    for pair in row["history"] if isinstance(row.get("history"), list) else ():
        if not isinstance(pair, list):
            raise RowError("'history' must hold pairs of a question and an answer. Correct or remove it.")
        turns += [{"role": role, "content": text} for role, text in zip(("user", "assistant"), pair, strict=False)]
    return turns
