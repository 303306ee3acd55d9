"""Takes tokens and passwords out of a run's settings, which an export hands to other people."""

import json
import re
from pathlib import Path
from typing import Any

from tunefleet.operations.export.exported import RECORD

REMOVED = "<removed>"
_SECRET_KEY = re.compile(
    r"token|(.*[_-])?((auth|access|api|hub|hf|bearer|session|refresh)[_-]?token|(api|access|secret|private)[_-]?key"
    r"|secret|password|passwd|credentials?|authorization|auth|cookie)",
    re.IGNORECASE,
)
"""Not any key that ends in `token`: `pad_token` and `eos_token` are settings."""
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s@]+(?=@)|(?<=[?&]token=)[^&\s]+|(?<=key=)[\w-]{16,}")
"""A Hub token, or the credentials in a URL."""


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: REMOVED if _is_secret(key, item) else without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    return _SECRET_TEXT.sub(REMOVED, value) if isinstance(value, str) else value


def _is_secret(key: str, value: Any) -> bool:
    return isinstance(value, str | list | dict) and _SECRET_KEY.fullmatch(key) is not None


def remove_secrets(model: Path) -> None:
    """Rewrites the record in a model's folder."""
    record = without_secrets(json.loads((model / RECORD).read_bytes()))
    (model / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
