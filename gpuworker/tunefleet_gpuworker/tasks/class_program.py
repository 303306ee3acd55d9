"""The program with which a client learns what a user's trainer class derives from, and which `args` it takes.

The argument is a folder that holds the question, and gets the report.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunefleet_common.errors import InputError
from tunefleet_common.protocol.trainer_classes import ClassQuestion, ClassReport, PackedClass
from tunefleet_common.spec.catalog import FieldInfo
from tunefleet_common.store import FolderStore, layout
from tunefleet_gpuworker.inputs.user_code import UserCode, describe
from tunefleet_gpuworker.trainers import user_class
from tunefleet_gpuworker.trainers.config_fields import fields_of
from tunefleet_gpuworker.trainers.registry import ADAPTERS


def _load(packed: PackedClass, folder: Path) -> Callable[..., Any]:
    store, function = FolderStore(folder), packed.function
    if packed.bundle:
        content = packed.bundle.model_dump_json().encode()
        function = function.model_copy(update={"code": hashlib.sha256(content).hexdigest()})
        store.write(layout.upload(str(function.code)), content)
    try:
        return user_class.without_arguments(UserCode(store, folder / "cache").load(function))[0]
    except InputError as error:
        if not isinstance(error.__cause__, ModuleNotFoundError):
            raise
        raise InputError(
            f"{function.call} needs the module '{error.__cause__.name}', which this machine lacks. Install it, or if "
            "only the workers have it, name the trainer that the class derives from, as in base: sft."
        ) from None


def _report(question: ClassQuestion, folder: Path) -> ClassReport:
    classes: list[Any] = [_load(each, folder) for each in question.trainers]
    bases = {
        user_class.base_trainer_of(loaded, packed.function.call)
        for loaded, packed in zip(classes, question.trainers, strict=True)
    }
    if len(bases) > 1:
        raise InputError(f"a sweep has one kind of trainer, and these classes are {' and '.join(sorted(bases))}.")
    adapter = ADAPTERS[base := bases.pop()]
    config_classes: list[Any] = [user_class.config_class_of(each, adapter.config_class) for each in classes]
    for packed in question.configs:
        config_classes.append(_load(packed, folder))
        user_class.require_config_class(config_classes[-1], packed.function.call, adapter)
    fields = {name: info for each in config_classes for name, info in fields_of(each, {}).items()}
    return ClassReport(base=base, fields={name: FieldInfo.model_validate(info) for name, info in fields.items()})


def main(root: str) -> None:
    folder = Path(root)
    try:
        report = _report(ClassQuestion.model_validate_json((folder / "question.json").read_bytes()), folder)
    except BaseException as error:  # noqa: BLE001 - Users' code runs in here, and may raise anything.
        report = ClassReport(problem=describe(error))
    (folder / "report.json").write_text(report.model_dump_json())
