"""How a spec names a user's subclass of one of TRL's trainers, and which `args` such a class may take."""

from tunefleet_common.errors import Fault, SpecError, suggest
from tunefleet_common.spec.catalog import Catalog, FieldInfo
from tunefleet_common.spec.space import Tree, is_searched

CLASS_KEYS = ("trainer_class", "config_class")
CLASS_FIELDS = "class"
"""A catalog's entry for the fields of a user's config class. Only a client that has imported the class has it."""

_LONG_FORMS = {"class": "trainer_class", "config": "config_class", "base": "trainer"}


def in_long_form(spec: Tree) -> Tree:
    """Spreads `trainer: {class, config, base}` over the keys that a run has. A class alone stands for `{class: …}`."""
    trainer = spec.get("trainer")
    if isinstance(trainer, type) or (isinstance(trainer, str) and ":" in trainer):
        trainer = {"class": trainer}
    if not isinstance(trainer, dict) or (is_searched(trainer) and "class" not in trainer):
        return spec
    faults = [
        Fault(("trainer", key), f"unknown key. {suggest(key, _LONG_FORMS)}")
        for key in trainer
        if key not in _LONG_FORMS
    ]
    if "kwargs" in trainer:
        faults = [Fault(("trainer", "kwargs"), "write these as class: {call: file.py:MyTrainer, kwargs: {…}}.")]
    if "class" not in trainer:
        faults.append(Fault(("trainer",), "give a trainer's name, such as sft, or {class: file.py:MyTrainer}."))
    if faults:
        raise SpecError(faults)
    others = {key: value for key, value in spec.items() if key != "trainer"}
    return others | {_LONG_FORMS[key]: value for key, value in trainer.items()}


def long_key(key: str) -> str:
    """The run's key for a dotted key such as `trainer.class.kwargs.alpha`. Other keys stay as they are."""
    head, name, *rest = [*key.split("."), ""]
    if head == "trainer" and _LONG_FORMS.get(name) in CLASS_KEYS:
        return ".".join([_LONG_FORMS[name], *rest[:-1]])
    return key


def args_fields(catalog: Catalog, trainer: str, values: Tree) -> dict[str, FieldInfo]:
    """The fields by which a run's `args` are checked.

    A user's class may bring further fields, and further losses. Where its fields are not known here, the worker
    refuses an unknown key when it builds the run.
    """
    if not values.get("trainer_class") or not isinstance(values.get("args"), dict):
        return catalog[trainer]
    anything = FieldInfo(kinds=[])
    fields = catalog.get(CLASS_FIELDS) or dict.fromkeys(values["args"], anything) | catalog[trainer]
    return fields | {"loss_type": anything} if "loss_type" in fields else fields
