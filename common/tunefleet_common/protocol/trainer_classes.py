"""What the client asks of the program that imports a user's trainer class, and its answer."""

from pydantic import BaseModel

from tunefleet_common.spec.catalog import FieldInfo
from tunefleet_common.spec.functions import Bundle, Function


class PackedClass(BaseModel):
    function: Function
    bundle: Bundle | None


class ClassQuestion(BaseModel):
    trainers: list[PackedClass]
    configs: list[PackedClass]


class ClassReport(BaseModel):
    base: str | None = None
    """The name of the trainer that all the classes derive from."""
    fields: dict[str, FieldInfo] = {}
    """The fields of their config classes."""
    problem: str | None = None
