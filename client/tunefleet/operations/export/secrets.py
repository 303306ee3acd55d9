"""Takes tokens and passwords out of a run's settings, which an export hands to other people."""

import json
import re
from pathlib import Path
from typing import Any

from tunefleet.operations.export.exported import RECORD
from tunefleet_common.spec.reproduces import REMOVED

_SECRET_KEY = re.compile(
    r".*((api|access|secret|private)[_-]?keys?|secrets?|passwords?|passwd|credentials?|webhook([_-]?url)?)"
    r"|(.*[_-])?(authorization|auth|cookie)",
    re.IGNORECASE,
)
_TOKEN_KEY = re.compile(r"(?!(bos|eos|pad|unk|sep|cls|mask)_token$).*token", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"\s*(<.*>|\[.*\])?\s*")
_RANDOM_TEXT = re.compile(r"(?=.*\d)[\w+/=.-]{16,}")
"""What a key such as `openai_key` holds, and one such as `answer_key` does not."""
_SECRET_TEXT = re.compile(
    # The keys of well-known services. A prefix alone would also match names, such as hf_pretrained_models.
    r"\b(hf_|gh[pousr]_)[A-Za-z\d]{30}[\w-]*"
    r"|\bsk-(?=[\w-]{0,64}([A-Z]|[a-z\d]{12}))[\w-]{20,}"  # Many services', unless it is short words in lower case.
    r"|\b(github_pat_|sk-(proj|svcacct|admin|ant|or)-|xox[a-z]-|AKIA|AIza)[\w-]{12,}"
    r"|(?<=://)[^/\s]+(?=@)"  # The credentials in a URL.
    r"|(?i:(?<=token=)|(?<=sig=)|(?<=signature=)|(?<=secret=)|(?<=password=))[^&\s]+"
    r"|(?<=key=)[\w-]{16,}"
)


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: REMOVED if _is_secret(key, item) else without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    return _SECRET_TEXT.sub(REMOVED, value) if isinstance(value, str) else value


def _is_secret(key: str, value: Any) -> bool:
    if _SECRET_KEY.fullmatch(key):
        return isinstance(value, str | list | dict)
    if not isinstance(value, str):
        return False
    if _TOKEN_KEY.fullmatch(key):
        return not _SPECIAL_TOKEN.fullmatch(value)
    return key.lower().endswith("key") and _RANDOM_TEXT.fullmatch(value) is not None


def remove_secrets(model: Path) -> None:
    """Rewrites the record in a model's folder."""
    record = without_secrets(json.loads((model / RECORD).read_bytes()))
    (model / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
