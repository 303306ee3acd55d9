"""A spec's `tags` and `notify`, which with `priority` change nothing about what its runs train."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from tunefleet_common.limits import MAX_NAME_LENGTH, MAX_TAGS

KEYS = ("priority", "tags", "notify")


def _tags(written: object) -> list[str]:
    tags: list[Any] = written if isinstance(written, list) else [written]
    if len(tags) > MAX_TAGS:
        raise ValueError(f"the limit is {MAX_TAGS} tags, so give fewer")
    for tag in tags:
        if not isinstance(tag, str):
            raise ValueError("a tag is text. Write a list such as [pilot, '2026']")
        if not (0 < len(tag) <= MAX_NAME_LENGTH and tag.isprintable()) or "," in tag or tag != tag.strip():
            raise ValueError(
                f"a tag has 1 to {MAX_NAME_LENGTH} printable characters, with no comma and no space at an end. "
                "Write several as a list, such as [pilot, legal]"
            )
    return list(dict.fromkeys(tags))


def _variable(written: object) -> str:
    if not (isinstance(written, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", written)):
        raise ValueError(
            "give the name of the controller's variable that holds the webhook's address, such as SLACK_WEBHOOK. "
            "Specs are stored and shown, so they cannot hold the address itself"
        )
    return written


Tags = Annotated[list[str], BeforeValidator(_tags)]
VariableName = Annotated[str, BeforeValidator(_variable)]
