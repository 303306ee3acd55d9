"""Tells the whole package from the light client, which has no controller, no worker and no training libraries."""

import importlib.util

from tunefleet_common.errors import InputError


def is_whole_package() -> bool:
    return importlib.util.find_spec("tunefleet_gpuworker") is not None


def require_whole_package(what: str, instead: str = "") -> None:
    """Refuses `what`, such as "--merge", in the light client. `instead` is a sentence that names another way."""
    if is_whole_package():
        return
    sentences = [
        f"{what} needs the whole package, and this is the light client.",
        instead,
        "To install the whole package, which needs Linux, run `pip uninstall tunefleet`, and then `pip install .` in "
        "the root of tunefleet's repository.",
    ]
    raise InputError(" ".join(filter(None, sentences)))
