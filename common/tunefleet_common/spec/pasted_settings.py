"""Translates what users paste from scripts and tutorials into a spec's own keys, and says what it has done.

The translation comes before the choices are expanded, so a spec has the same runs under either name of a setting.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tunefleet_common.errors import Fault, KeyPath, SpecError, dotted, excerpt
from tunefleet_common.limits import MAX_FAULTS, MAX_RUNS
from tunefleet_common.spec import config_dumps, key_paths, layers, renamed_settings, space
from tunefleet_common.spec.catalog import Catalog
from tunefleet_common.spec.config import RUN_KEYS
from tunefleet_common.spec.foreign_files import require_spec
from tunefleet_common.spec.pasted_quantization import settled_quantization
from tunefleet_common.spec.pasted_trackers import with_trackers
from tunefleet_common.spec.removed_keys import Removed, explanation, removed_keys
from tunefleet_common.spec.renamed_settings import QUANTIZATION_CONFIG, Move, UntranslatableError, model_path
from tunefleet_common.spec.run_count import SpaceMeasurer
from tunefleet_common.spec.space import Tree
from tunefleet_common.spec.trainers import TRAINERS
from tunefleet_common.spec.unknown_keys import explain_top_level

_TOO_MANY = (
    f"the spec lists more configurations than a sweep can have runs: the limit is {MAX_RUNS:,}. List fewer, or search "
    "a range."
)


@dataclass(frozen=True)
class _Origin:
    """Where an entry of the translated `configs` comes from."""

    entry: int | None
    paths: dict[KeyPath, KeyPath]
    """The path that the user wrote, by the path that the value has now."""


@dataclass
class Translation:
    spec: Tree
    warnings: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    """What could not be translated. These keys are left out of `spec`."""
    origins: list[_Origin] = field(default_factory=list)

    def as_written(self, faults: Iterable[Fault]) -> list[Fault]:
        """The translation's own faults, and then `faults` of the translated spec under the keys that the user wrote."""
        return [*self.faults, *map(self._as_written, faults)]

    def _as_written(self, fault: Fault) -> Fault:
        path = fault.path
        if not self.origins:
            return fault
        if path[:1] == ("configs",) and len(path) > 1 and isinstance(path[1], int):
            return replace(fault, path=("configs", self.origins[path[1]].entry or 0, *path[2:]))
        origin = self.origins[fault.config or 0]
        for end in range(len(path), 0, -1):
            if path[:end] in origin.paths:
                path = (*origin.paths[path[:end]], *path[end:])
                break
        return Fault(path, fault.message, None if fault.config is None else origin.entry)


def translate(spec: Tree, catalog: Catalog, sweep_keys: Collection[str]) -> Translation:
    """Translates a normalized spec whose choices are well formed. `sweep_keys` are the keys that no single run has.

    If anything in a run is translated, each entry of the resulting `configs` holds a whole run.
    """
    known = [*RUN_KEYS, *sweep_keys]
    require_spec(spec, catalog)
    result = Translation(spec)
    trainer = spec["trainer"] if isinstance(spec.get("trainer"), str) and spec["trainer"] in catalog else None
    _drop_unknown_keys(result, known, partial(explain_top_level, trainer=trainer, catalog=catalog))
    result.spec, result.warnings = with_trackers(result.spec)
    entries = result.spec.get("configs", [{}])
    if trainer not in TRAINERS or not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
        return result
    translator = _Translator(str(trainer), catalog, result)
    shared = {key: value for key, value in result.spec.items() if key in RUN_KEYS}
    if not entries or not any(map(translator.finds_work, [shared, *entries])):
        return result

    measurer, runs, translated = SpaceMeasurer(), 0, []
    for index, entry in enumerate(entries):
        try:
            template = layers.overlay(shared, entry)
        except SpecError as error:
            raise SpecError([*result.faults, *(replace(each, config=index) for each in error.faults)]) from None
        if (runs := runs + measurer.measure(template).covering) > MAX_RUNS:
            raise SpecError([Fault((), _TOO_MANY)])
        translated += translator.entries(template, index)
    result.spec = {key: value for key, value in result.spec.items() if key not in RUN_KEYS} | {"configs": translated}
    return result


def translate_run(trainer: str, values: Tree, catalog: Catalog) -> Translation:
    """Translates the values of one run, which hold no choice."""
    result = Translation(values)
    if trainer in TRAINERS:
        (result.spec,) = _Translator(trainer, catalog, result).entries(layers.overlay({}, values), None)
    return result


def _drop_unknown_keys(result: Translation, known: list[str], explain: Callable[[str, list[str]], str]) -> None:
    def known_part(tree: Any, above: KeyPath) -> Any:
        if not isinstance(tree, dict):
            return tree
        for key in [key for key in tree if key not in known][: max(0, MAX_FAULTS + 1 - len(result.faults))]:
            result.faults.append(Fault((*above, key), explain(str(key), RUN_KEYS if above else known)))
        return {key: value for key, value in tree.items() if key in known}

    result.spec = known_part(result.spec, ())
    if isinstance(entries := result.spec.get("configs"), list):
        result.spec["configs"] = [known_part(entry, ("configs", index)) for index, entry in enumerate(entries)]


class _Translator:
    """Translates one template after another, and notes its warnings and faults in `result`."""

    def __init__(self, trainer: str, catalog: Catalog, result: Translation) -> None:
        self._trainer, self._catalog, self._result = trainer, catalog, result
        self._fields, self._removed = catalog[trainer], removed_keys(trainer)
        self._origin = _Origin(None, {})
        self._has_class = False
        self._copies = 0

    def finds_work(self, layer: Tree) -> bool:
        return any(
            self._move_for(path) or any(_is_dump(path, option) for option in key_paths.options(value))
            for path, value in key_paths.walk(layer)
        )

    def entries(self, template: Tree, entry: int | None) -> list[Tree]:
        """The translated template. It becomes several if a choice in one block decides a value of another block."""
        self._origin, self._has_class = _Origin(entry, {}), bool(template.get("trainer_class"))
        template = space.rewrite(template, "args", partial(self._chosen_args, template.get("devices_per_run") or 1))
        template = space.rewrite(template, "lora", self._chosen_lora)
        paths = dict.fromkeys(path for path, _ in key_paths.walk(template))
        for path in paths:
            if move := self._move_for(path):
                template = self._moved(template, (), path, move)
        for model in dict.fromkeys(map(model_path, list(self._origin.paths))):
            if model:
                template = self._with_quantization(template, model)
        has_reward_model = any(path[0] == "rewards" and model_path(path) for path in paths)
        if has_reward_model and any(path[:-1] == ("args", "model_init_kwargs") for path in paths):
            self._warn(
                "TRL also loads reward models with args.model_init_kwargs. Here each has its own dtype and kwargs."
            )
        entries = key_paths.options(template)
        self._result.origins += [self._origin] * len(entries)
        return entries

    def _warn(self, warning: str) -> None:
        if warning not in self._result.warnings and len(self._result.warnings) < MAX_FAULTS:
            self._result.warnings.append(warning)

    def _refuse(self, fault: Fault) -> None:
        if len(self._result.faults) <= MAX_FAULTS and str(fault) not in map(str, self._result.faults):
            self._result.faults.append(replace(fault, config=self._origin.entry))

    # Whole configurations

    def _chosen_args(self, devices: Any, args: Any) -> Any:
        if not config_dumps.is_whole(args):
            return args
        if not self._has_class and (other := config_dumps.other_trainer(args, self._trainer, self._catalog)):
            self._refuse(config_dumps.wrong_config(f"{TRAINERS[other].trl_name}Config", self._trainer))
            return {}
        for fault in config_dumps.dump_faults(args, devices):
            self._refuse(fault)
        for warning in config_dumps.dump_warnings(args, devices):
            self._warn(warning)
        return config_dumps.chosen_args(args, self._fields, devices, self._has_class)

    def _chosen_lora(self, lora: Any) -> Any:
        if not config_dumps.is_saved_adapter(lora):
            return lora
        self._warn(
            "lora is a saved adapter's configuration, so a new adapter of that shape is trained on model. To go on "
            "from the saved weights, set model.adapter and leave lora out."
        )
        return config_dumps.chosen_lora(lora, self._catalog["lora"])

    # Single keys

    def _move_for(self, path: KeyPath) -> Move | None:
        move = renamed_settings.move_for(path)
        lacks_target = move and move.to and move.to[0] == "args" and move.to[1] not in self._fields
        if path[0] != "args":
            return Move(None, note=f"{self._trainer} has no such limit") if lacks_target else move
        if len(path) == 1:
            return None
        if move and move.to and move.to[0] == "teacher":
            return move if TRAINERS[self._trainer].takes_teacher or self._has_class else None
        if len(path) > 2:
            return move
        if self._has_class or path[1] in self._fields:  # Only the client and the worker know a class's own fields.
            return None
        owners = [name for name, keys in renamed_settings.ARGS_OF_ONE_TRAINER.items() if path[1] in keys]
        if move and not lacks_target and (not owners or self._trainer in owners):
            return move
        removed = self._removed.get(str(path[1]))
        return Move(None, partial(_require_harmless, removed)) if removed else None

    def _lifted(self, tree: Any, path: KeyPath) -> Tree:
        choice = key_paths.lifted(tree, path)
        self._copies += len(choice["choice"]) - 1
        if self._copies > MAX_RUNS:
            raise SpecError([Fault((), _TOO_MANY)])
        return choice

    def _moved(self, tree: Any, at: KeyPath, written: KeyPath, move: Move) -> Any:
        """`tree`, which stands at the path `at`, with the value at `written` moved.

        A choice that is in the way is lifted, but no higher than to the block that holds both places.
        """
        source = written[len(at) :]
        if not key_paths.has(tree, source):
            return tree
        if space.is_choice(tree):
            return {"choice": [self._moved(option, at, written, move) for option in tree["choice"]]}
        target = move.to[len(at) :] if move.to else None
        stays_in_block = len(source) > 1 and (target is None or (len(target) > 1 and target[0] == source[0]))
        if stays_in_block and source[0] != "kwargs":
            return key_paths.with_block(tree, source[0], self._moved(tree[source[0]], (*at, source[0]), written, move))
        if "kwargs" in source[:-1] and key_paths.get(tree, (*source[:-2], "factory")):
            return tree  # These are the factory's own arguments.
        if in_the_way := key_paths.choice_above(tree, source) or key_paths.choice_above(tree, target or ()):
            return self._moved(self._lifted(tree, in_the_way), at, written, move)

        given, rest = key_paths.get(tree, source), key_paths.without(tree, source)
        try:
            value = _converted(given, move)
            if target and space.is_choice(value) and None in key_paths.options(value):
                return self._moved(self._lifted(tree, source), at, written, move)
            if value is None:
                return rest
            if target is None:
                self._warn(f"{dotted(written)} is left out, because {move.note}.")
                return rest
            return self._placed(rest, target, value, written, move)
        except UntranslatableError as error:
            self._refuse(Fault(written, str(error)))
            return rest

    def _placed(self, tree: Tree, target: KeyPath, value: Any, written: KeyPath, move: Move) -> Any:
        assert move.to is not None
        if any(not isinstance(key_paths.get(tree, target[:end]), dict | None) for end in range(1, len(target))):
            raise UntranslatableError(f"this goes into {dotted(move.to[:-1])}, which is not a mapping.")
        present = key_paths.get(tree, target)
        combined = _combined(present, value, move, dotted(self._origin.paths.get(move.to, move.to)))
        if present is None:
            self._origin.paths[move.to] = written
        if value is not False or move.to[-3:-1] != QUANTIZATION_CONFIG:
            self._warn(f"{dotted(written)} is read as {dotted(move.to)}. {move.note}".strip())
        return key_paths.put(tree, target, combined)

    def _with_quantization(self, template: Tree, model: KeyPath) -> Tree:
        """Settles what the keys that were moved into a model's `quantization_config` amount to."""
        config = (*model, *QUANTIZATION_CONFIG)
        written = [source for target, source in self._origin.paths.items() if target[:-1] == config]
        if not written:
            return template
        blamed = min(written, key=lambda path: not str(path[-1]).startswith("load_in_"))
        deciding = [("quantization",), *((*QUANTIZATION_CONFIG, f"load_in_{bits}bit") for bits in (4, 8))]
        if not key_paths.has(template, (*model, "quantization")):
            self._origin.paths.setdefault((*model, "quantization"), blamed)
        self._origin.paths.setdefault(config, blamed)

        def visit(tree: Any, path: KeyPath) -> Any:
            if space.is_choice(tree):
                return {"choice": [visit(option, path) for option in tree["choice"]]}
            if path:
                has_key = key_paths.has(tree, path[:1])
                return key_paths.put(tree, path[:1], visit(tree[path[0]], path[1:])) if has_key else tree
            for each in deciding:
                if choice := key_paths.choice_above(tree, (*each, "")):
                    return visit(self._lifted(tree, choice), ())
            try:
                return settled_quantization(tree, dotted(model), self._warn)
            except UntranslatableError as error:
                self._refuse(Fault(blamed, str(error)))
                return key_paths.without(tree, QUANTIZATION_CONFIG)

        settled: Tree = visit(template, model)
        return settled


def _is_dump(path: KeyPath, value: Any) -> bool:
    if path == ("args",):
        return config_dumps.is_whole(value)
    return path == ("lora",) and config_dumps.is_saved_adapter(value)


def _require_harmless(removed: Removed, value: Any) -> None:
    if value is not False and value not in removed.harmless:
        raise UntranslatableError(explanation(removed))


def _converted(value: Any, move: Move) -> Any:
    if space.is_choice(value):
        return {"choice": [_converted(option, move) for option in value["choice"]]}
    return None if value is None else move.convert(value)


def _combined(present: Any, value: Any, move: Move, other: str) -> Any:
    """The one value of a setting that may be given twice. `other` is the key under which `present` was given."""
    if present is None or present == value or present in move.unset:
        return value
    if value in move.unset:
        return present
    if all(
        isinstance(each, dict) and not space.is_choice(each) and not space.range_kind(each) for each in (present, value)
    ):
        return present | {key: _combined(present.get(key), each, move, f"{other}.{key}") for key, each in value.items()}
    shown = "set too" if other.endswith("token") else excerpt(present)
    raise UntranslatableError(f"this is the same setting as {other}, which is {shown}. Keep one of them.")
