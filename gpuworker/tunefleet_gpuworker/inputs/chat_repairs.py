"""Rewrites messages into a form that the chat template takes. A form that it writes properly stays as it is."""

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from datasets import Dataset

from tunefleet_common.data.chat_traits import Trait, chats_in, content_form
from tunefleet_common.data.chat_values import calls_in_text, function_of
from tunefleet_common.data.conversations import Message, parsed_json, text_of_parts
from tunefleet_common.data.rows import DataRow, Shape, content_columns
from tunefleet_common.spec.strict import digest
from tunefleet_gpuworker.inputs.arrow_tables import cached_table
from tunefleet_gpuworker.inputs.chat_template import ChatTemplate, options_in
from tunefleet_gpuworker.inputs.data import Data
from tunefleet_gpuworker.inputs.row_survey import each_row, splits_of, survey_traits
from tunefleet_gpuworker.inputs.template_probe import TemplateProbe, wrapped

_REPAIRABLE = ("content", "arguments", "call as text", "calls as text", "tools", "no options")


def repaired(shape: Shape, data: Data, make_template: Callable[[], ChatTemplate | None]) -> Data:
    """The data with the same rows in the same order. Most data needs neither a repair nor the template."""
    examples = {
        trait: rows[finding.first]
        for part in data.uniform_parts
        for split, rows in splits_of(part).items()
        for trait, finding in survey_traits(shape, part, split).items()
        if trait.kind in _REPAIRABLE
    }
    if not examples or (template := make_template()) is None:
        return data
    if not (repairs := repairs_for(shape, examples, template)):
        return data

    def repaired_part(part: Data) -> Data:
        splits = [split for split in splits_of(part) if not repairs.isdisjoint(survey_traits(shape, part, split))]
        return replace(part, **{split: _rewritten(shape, part, split, repairs) for split in splits})

    if data.parts and data.eval:  # `metrics` takes its prompts from the whole.
        data = replace(data, eval=_rewritten(shape, data, "eval", repairs))
    return data.mapped(repaired_part)


def repairs_for(shape: Shape, examples: dict[Trait, DataRow], template: ChatTemplate) -> set[Trait]:
    """The traits to rewrite. `examples` has a row for each trait of the data."""
    probe = TemplateProbe(template, has_tools=any(trait.kind == "tools" for trait in examples))
    repairs = {trait for trait, row in examples.items() if probe.needs_repair(trait, chats_in(shape, row))}
    if repairs & {Trait("call as text"), Trait("calls as text")}:  # Those turns become calls, with arguments.
        repairs |= {
            each for each in (Trait("arguments", "text"), Trait("arguments", "object")) if probe.needs_repair(each, [])
        }
    return repairs


def _rewritten(shape: Shape, data: Data, split: str, repairs: Collection[Trait]) -> Dataset:
    rows = splits_of(data)[split]
    path = data.folder / f"{split}-{digest(sorted(repairs), rows.column_names)}.arrow"
    return cached_table(path, (repaired_row(shape, row, repairs) for row in each_row(rows)))


def repaired_row(shape: Shape, row: DataRow, repairs: Collection[Trait]) -> DataRow:
    filled = {name: value for name, value in row.items() if value is not None}  # A mixture's table has nulls.
    columns = [name for name in content_columns(shape.columns_read(filled)) if isinstance(row[name], list)]
    row = row | {name: [_repaired_message(message, repairs) for message in row[name]] for name in columns}
    if Trait("tools", "bare") in repairs and (tools := options_in(row)["tools"]):
        row["tools"] = [tool if "function" in tool else wrapped(tool) for tool in tools]
    if Trait("no options") in repairs:
        row["chat_template_kwargs"] = row.get("chat_template_kwargs") or {}
    return row


def _repaired_message(message: Message, repairs: Collection[Trait]) -> Message:
    calls = calls_in_text(message)
    if calls and Trait("call as text" if len(calls) == 1 else "calls as text") in repairs:
        message = message | {"content": "", "tool_calls": list(map(wrapped, calls))}
    content = message.get("content")
    if Trait("content", content_form(content), message["role"]) in repairs:
        message = message | {"content": _as_text(content)}
    if isinstance(message.get("tool_calls"), list):
        message = message | {"tool_calls": [_repaired_call(call, repairs) for call in message["tool_calls"]]}
    return message


def _as_text(content: Any) -> str:
    text = "" if content is None else text_of_parts(content)
    return json.dumps(content, ensure_ascii=False) if text is None else text


def _repaired_call(call: Any, repairs: Collection[Trait]) -> Any:
    if not isinstance(call, dict):
        return call
    function = function_of(call)
    arguments = function.get("arguments")
    if isinstance(arguments, dict) and Trait("arguments", "object") in repairs:
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif isinstance(arguments, str) and Trait("arguments", "text") in repairs:
        arguments = parsed_json(arguments or "{}")
        if not isinstance(arguments, dict):
            return call
    else:
        return call
    changed = function | {"arguments": arguments}
    return changed if function is call else call | {"function": changed}
