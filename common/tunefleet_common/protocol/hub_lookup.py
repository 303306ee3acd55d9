"""Checks that a model or a Hub data set exists, and finds the revision to pin it to.

The answer depends on the workers' folders and HF_TOKEN, so the controller asks a worker host through Redis.
"""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from tunefleet_common.errors import FleetError, shortened
from tunefleet_common.protocol import broker
from tunefleet_common.protocol.messages import Answer, Lookup
from tunefleet_common.spec.content_pins import FolderPins, folder_has_changed, is_content_pin, module_pin
from tunefleet_common.spec.functions import python_mismatch

_ANSWER_SECONDS = 120
_READING_SECONDS = 500
"""A folder's weights are read in full the first time. Clients wait for 600 s."""
_TURNS_PER_QUESTION = 15


def look_up(lookup: Lookup, cache_dir: Path) -> Answer:
    if lookup.kind == "python":
        return Answer(problem=python_mismatch(lookup.name))
    if lookup.kind == "module":
        return Answer(revision=module_pin(lookup.name))
    return _look_in_folder(lookup, cache_dir) if lookup.is_local else _ask_the_hub(lookup)


def _marker(lookup: Lookup) -> str:
    return "config.json" if lookup.kind == "model" else f"{lookup.kind}_config.json"


def _look_in_folder(lookup: Lookup, cache_dir: Path) -> Answer:
    folder, marker = Path(lookup.name), _marker(lookup)
    if not os.path.isdir(folder):  # noqa: PTH112 - pathlib raises for a path that is too long or not permitted.
        return Answer(problem=f"the workers see no folder {shortened(lookup.name)}. Give a folder or a Hub name.")
    has_marker, has_adapter = (os.access(folder / name, os.R_OK) for name in (marker, "adapter_config.json"))
    if lookup.kind == "model" and has_adapter and (not has_marker or (folder / "base").is_dir()):
        return Answer(problem=f"{folder} holds an adapter. Write {{name: ITS BASE, adapter: {folder}}}.")
    if not has_marker:
        return Answer(problem=f"{folder} has no {marker}. Give a folder that save_pretrained wrote.")
    try:
        pin = FolderPins(cache_dir).pin(folder, lookup.kind == "tokenizer", lookup.subfolders)
    except OSError as error:
        return Answer(problem=f"the workers cannot read {error.filename or folder}: {error.strerror}.")
    if is_content_pin(lookup.revision) and pin != lookup.revision:
        return Answer(problem=folder_has_changed(lookup.name))
    return Answer(revision=pin)


def _ask_the_hub(lookup: Lookup) -> Answer:
    from huggingface_hub import HfApi, hf_hub_download

    try:
        if lookup.kind == "dataset":
            return Answer(revision=HfApi().dataset_info(lookup.name, revision=lookup.revision, timeout=30).sha)
        # This also answers from the cache when offline. The cache keeps each file under its commit's hash.
        file = hf_hub_download(
            lookup.name, "config.json" if lookup.kind == "tokenizer" else _marker(lookup), revision=lookup.revision
        )
        return Answer(revision=Path(file).parent.name)
    except Exception as error:  # noqa: BLE001 - The Hub's errors share no base class.
        reason = " ".join(str(error.__cause__ or error).split("\n\n")[0].split())
        at = f" at revision '{lookup.revision}'" if lookup.revision else ""
        return Answer(
            problem=f"the {lookup.kind} '{lookup.name}'{at} cannot be had from the Hugging Face Hub ({reason}). "
            "Check the name, and set HF_TOKEN for the workers if it is private or gated."
        )


def ask_a_host(redis: Any, lookup: Lookup) -> Answer:
    reply_to = f"tunefleet:answer:{secrets.token_hex(8)}"
    seconds = _READING_SECONDS if lookup.is_local else _ANSWER_SECONDS
    for turn in range(seconds // broker.BLOCK_SECONDS):
        if turn % _TURNS_PER_QUESTION == 0:  # Ask again: the host that took the request may be cut off.
            redis.rpush(broker.LOOKUPS, json.dumps([reply_to, lookup.model_dump()]))
        if reply := redis.blpop(reply_to, broker.BLOCK_SECONDS):
            return Answer.model_validate_json(reply[1])
    hint = " A host may still be reading its weights, which it does only once." if lookup.is_local else ""
    raise FleetError(f"No worker host said in {seconds} s whether '{lookup.name}' exists.{hint} Submit again.")


def answer_next(redis: Any, cache_dir: Path) -> None:
    """Answers one lookup, if a lookup arrives within `broker.BLOCK_SECONDS`."""
    if question := redis.blpop(broker.LOOKUPS, broker.BLOCK_SECONDS):
        reply_to, lookup = json.loads(question[1])
        answer = look_up(Lookup.model_validate(lookup), cache_dir).model_dump_json()
        redis.pipeline().rpush(reply_to, answer).expire(reply_to, _ANSWER_SECONDS).execute()
