"""How a spec writes a mixture: a list of data sources, each with settings of its own."""

import difflib
import itertools
from collections.abc import Mapping
from typing import Any

from tunefleet_common.limits import MAX_MIXTURE_ENTRIES
from tunefleet_common.spec import space

_HUB_KEYS = ("hub", "config", "split", "revision")
_ENTRY_KEYS = ("file", *space.ENTRY_SETTINGS, *_HUB_KEYS)
_OTHER_TOOLS_KEYS = ("path", "type", "weight")
"""An entry with one of these is still an entry, so that the key is reported as unknown."""

TOO_MANY_ENTRIES = f"a mixture has at most {MAX_MIXTURE_ENTRIES} entries. Give files of one form as a pattern"


def in_long_form(source: Any) -> Any:
    """Makes a mixture a list of `{file: SOURCE, …}`. Any other source is returned unchanged."""
    if space.is_by_position(source):
        return {str(position): as_entry(item) if isinstance(item, dict) else item for position, item in source.items()}
    if isinstance(source, dict) and not {"file", *space.ENTRY_SETTINGS}.isdisjoint(source):
        return [as_entry(source)]
    return list(map(as_entry, source)) if is_mixture(source) else source


def is_mixture(source: Any) -> bool:
    """Tells a mixture from the other lists that data can be: names of files, and rows."""
    return isinstance(source, list | tuple) and any(map(_is_entry, itertools.islice(source, MAX_MIXTURE_ENTRIES + 1)))


def _is_entry(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return hasattr(item, "features") or hasattr(item, "itertuples")  # A Dataset, or a DataFrame.
    if item.keys() == {"choice"}:
        return isinstance(item["choice"], list | tuple)
    # A row may have a column named `file` too, but beside others.
    return not {"file", "hub", "path", "repeat"}.isdisjoint(item) and all(map(_is_meant_for_an_entry, item))


def _is_meant_for_an_entry(key: object) -> bool:
    return key in _OTHER_TOOLS_KEYS or bool(difflib.get_close_matches(str(key), _ENTRY_KEYS, n=1, cutoff=0.8))


def as_entry(item: Any) -> Any:
    def one(option: Any) -> Any:
        if not isinstance(option, dict) or "upload" in option:
            return {"file": option}
        if "hub" not in option or "file" in option:
            return option
        settings = {key: value for key, value in option.items() if key not in _HUB_KEYS}
        return {"file": {key: option[key] for key in option if key in _HUB_KEYS}} | settings

    return space.for_each_option(item, one)


def with_repeat(entry: Any) -> Any:
    """Writes `repeat` out, as a float. Then leaving it out, `1` and `1.0` all make the same run."""
    if not isinstance(entry, dict):
        return entry
    repeat = space.for_each_option(entry.get("repeat", 1), lambda each: float(each) if type(each) is int else each)
    return entry | {"repeat": repeat}


def without_repeats(source: Any) -> Any:
    if not isinstance(source, list):
        return source
    return [{key: value for key, value in entry.items() if key != "repeat"} for entry in source]
