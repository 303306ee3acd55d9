"""Finds which of TRL's trainers a user's class derives from, and which `args` it takes."""

import os
import subprocess
import tempfile
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from tunefleet.display.terminal import notify
from tunefleet.submit import functions
from tunefleet_common.errors import Fault, InputError, SpecError, TunefleetError
from tunefleet_common.protocol.trainer_classes import ClassQuestion, ClassReport, PackedClass
from tunefleet_common.spec import space
from tunefleet_common.spec.catalog import Catalog
from tunefleet_common.spec.trainer_classes import CLASS_FIELDS
from tunefleet_common.system.installation import require_whole_package
from tunefleet_common.system.processes import worker_program

_STABLE_CONFIGS = ("trl.trainer.", "transformers.")
"""An `args` object from any other module brings its class along."""


def with_base_trainer(spec: space.Tree, folder: Path, catalog: Catalog) -> tuple[space.Tree, Catalog]:
    """Fills in the `trainer` of a spec that gives only a class, and adds the class's fields to the catalog.

    A spec that names its base is left alone, so its class need not be importable on this machine.
    """
    if spec.get("trainer") is not None or not (classes := _packed(spec, "trainer_class", folder)):
        return spec, catalog
    require_whole_package(
        "Finding the base of a trainer class",
        "Name the base, as in trainer: {class: file.py:MyTrainer, base: sft}, and only the workers import the class.",
    )
    if is_dataclass(args := spec.get("args")) and not type(args).__module__.startswith(_STABLE_CONFIGS):
        spec = {"config_class": type(args)} | spec
    report = _ask(ClassQuestion(trainers=classes, configs=_packed(spec, "config_class", folder)))
    if report.problem:
        raise SpecError([Fault(("trainer",), report.problem)])
    return spec | {"trainer": report.base}, catalog | {CLASS_FIELDS: report.fields}


def _packed(spec: space.Tree, key: str, folder: Path) -> list[PackedClass]:
    """Each class that the spec has under `key`, in choices and in `configs` too."""
    found: list[Any] = []
    space.rewrite(spec, key, found.append)
    found = [each for each in found if not space.is_kwargs_only(each)]
    try:
        packed = [functions.pack(each["call"] if space.is_function(each) else each, folder) for each in found]
    except InputError as error:
        raise SpecError([Fault(("trainer",), str(error))]) from None
    return [PackedClass(function=function, bundle=bundle) for function, bundle in packed]


def _ask(question: ClassQuestion) -> ClassReport:
    """Imports the classes in a subprocess on the CPU, because only the worker package runs users' code."""
    notify(f"Importing {question.trainers[0].function.call}...")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "question.json").write_text(question.model_dump_json())
        command = worker_program("tasks.class_program", scratch)
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if result.returncode:
            raise TunefleetError(f"Importing the class crashed:\n{result.stdout.decode(errors='replace')[-3000:]}")
        return ClassReport.model_validate_json(Path(scratch, "report.json").read_bytes())
