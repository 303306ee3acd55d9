"""A user's function as a spec names it, and its code on the way to the workers."""

import sys
from typing import Any

from pydantic import Field, SerializationInfo, SerializerFunctionWrapHandler, model_serializer

from tunefleet_common.spec.strict import FOR_A_DIGEST, Name, Sha256, Strict

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def python_mismatch(version: str) -> str | None:
    if version == PYTHON:
        return None
    return (
        f"a function was pickled by Python {version}, and the workers run Python {PYTHON}. Submit from Python "
        f"{PYTHON}, or put the function in a file and name it as file.py:name."
    )


class Function(Strict):
    """A user's function. `call` is `file.py:name`, `package.module:name`, or just the name of a pickled one."""

    call: Name
    code: Sha256 | None = None
    """The upload that holds the function's Bundle. None if the workers import the function from a package."""
    python: str | None = None
    """The Python version that pickled the function. No other version can load the pickle."""
    source: str | None = None
    """A digest of what a pickled function does, or of the source that a package's function had when it was submitted.

    A hash of the pickle's bytes would not do, because those bytes also change with line numbers.
    """
    kwargs: dict[str, Any] = Field(default={})
    """Keyword arguments that the function gets at each call."""
    bound: dict[str, Any] = Field(default={})
    """The arguments that a pickled `functools.partial` holds, for labels. `source` covers them, so no digest does."""

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        values = serialize(self)
        if info.context == FOR_A_DIGEST:
            values.pop("bound", None)
        return values

    def flat_parameters(self, key: str) -> dict[str, Any]:
        """The function's parameters, under the dotted keys that set them. `key` is where the function stands."""
        return {f"{key}.kwargs.{name}": value for name, value in (self.bound | self.kwargs).items()}

    @property
    def module(self) -> str | None:
        """The module that the workers import the function from. None for an uploaded function."""
        return None if self.code else self.call.rpartition(":")[0]


class Bundle(Strict):
    """Users' code on its way to the workers: modules by their relative paths, and perhaps a pickle in Base64."""

    files: dict[str, str]
    entry: str | None = None
    pickle: str | None = None
