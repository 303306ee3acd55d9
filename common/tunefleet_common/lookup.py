"""Checks that a model or a Hub data set exists, and finds the revision to pin it to.

The workers' folders and HF_TOKEN are the ones that count, so the controller asks a worker host through Redis.
"""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from tunefleet_common import broker
from tunefleet_common.config import python_mismatch
from tunefleet_common.errors import FleetError, shortened
from tunefleet_common.messages import Answer, Lookup

_ANSWER_SECONDS = 120
_TURNS_PER_QUESTION = 15


def look_up(lookup: Lookup) -> Answer:
    if lookup.kind == "python":
        return Answer(problem=python_mismatch(lookup.name))
    marker = "config.json" if lookup.kind == "model" else f"{lookup.kind}_config.json"
    if lookup.kind != "dataset" and (folder := Path(lookup.name)).is_absolute():
        if not os.path.isdir(folder):  # noqa: PTH112 - pathlib raises for a path that is too long, or closed to us.
            return Answer(problem=f"the workers see no folder {shortened(lookup.name)}. Give a folder or a Hub name.")
        has_marker, has_adapter = (os.access(folder / name, os.R_OK) for name in (marker, "adapter_config.json"))
        if lookup.kind == "model" and has_adapter and not has_marker:
            return Answer(problem=f"{folder} holds an adapter. Write {{name: ITS BASE, adapter: {folder}}}.")
        if not has_marker:
            return Answer(problem=f"{folder} has no {marker}. Give a folder that save_pretrained wrote.")
        return Answer()

    from huggingface_hub import HfApi, hf_hub_download

    try:
        if lookup.kind == "dataset":
            return Answer(revision=HfApi().dataset_info(lookup.name, revision=lookup.revision, timeout=30).sha)
        # This also answers from the cache when offline. The cache keeps each file under its commit's hash.
        file = hf_hub_download(
            lookup.name, "config.json" if lookup.kind == "tokenizer" else marker, revision=lookup.revision
        )
        return Answer(revision=Path(file).parent.name)
    except Exception as error:  # noqa: BLE001 - The Hub's errors share no base, and each is the answer.
        reason = " ".join(str(error.__cause__ or error).split("\n\n")[0].split())
        at = f" at revision '{lookup.revision}'" if lookup.revision else ""
        return Answer(
            problem=f"the {lookup.kind} '{lookup.name}'{at} cannot be had from the Hugging Face Hub ({reason}). "
            "Check the name, and set HF_TOKEN for the workers if it is private or gated."
        )


def ask_a_host(redis: Any, lookup: Lookup) -> Answer:
    reply_to = f"tunefleet:answer:{secrets.token_hex(8)}"
    for turn in range(_ANSWER_SECONDS // broker.BLOCK_SECONDS):
        if turn % _TURNS_PER_QUESTION == 0:  # The host that took it may have been cut off.
            redis.rpush(broker.LOOKUPS, json.dumps([reply_to, lookup.model_dump()]))
        if reply := redis.blpop(reply_to, broker.BLOCK_SECONDS):
            return Answer.model_validate_json(reply[1])
    raise FleetError(f"No worker host said in {_ANSWER_SECONDS} s whether '{lookup.name}' exists. Submit again.")


def answer_next(redis: Any) -> None:
    """Answers one question, if one comes within the blocking time."""
    if question := redis.blpop(broker.LOOKUPS, broker.BLOCK_SECONDS):
        reply_to, lookup = json.loads(question[1])
        answer = look_up(Lookup.model_validate(lookup)).model_dump_json()
        redis.pipeline().rpush(reply_to, answer).expire(reply_to, _ANSWER_SECONDS).execute()
