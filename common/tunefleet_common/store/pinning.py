"""Pins Hub names, folders and modules to their current revisions, so that no run's inputs change unnoticed."""

import functools
from collections.abc import Callable, Iterator

from tunefleet_common.errors import Fault, KeyPath, SpecError, shortened
from tunefleet_common.limits import MAX_FAULTS
from tunefleet_common.protocol.messages import Answer, Lookup
from tunefleet_common.spec.config import NAMED_MODELS, ModelSpec, RewardModel, RunConfig
from tunefleet_common.spec.content_pins import subfolders_of
from tunefleet_common.spec.data_spec import HubData, Mixture, MixtureEntry, Upload
from tunefleet_common.spec.functions import Function
from tunefleet_common.spec.reproduces import REMOVED, removed_secrets
from tunefleet_common.spec.trainer_classes import CLASS_KEYS
from tunefleet_common.store import Store, layout


def pin_all(
    configs: list[RunConfig], store: Store, ask: Callable[[Lookup], Answer], answers: dict[str, Answer]
) -> list[RunConfig]:
    """Returns the configurations with pinned revisions. Raises a SpecError that lists everything unavailable.

    `answers` holds the earlier pins, which are kept, and receives the new pins.
    """
    pinner = _Pinner(store, ask, answers)
    # Each name costs a request to the Hub, so stop once there are more faults than can be shown.
    pinned = [pinner.pin(config) for config in configs if len(pinner.faults) <= MAX_FAULTS]
    if pinner.faults:
        raise SpecError(pinner.faults)
    return pinned


def _unlike_the_original(config: RunConfig) -> Iterator[Fault]:
    """A fault for each secret that a bundle's spec lacks, and for each split whose rows are not its run's."""
    if config.reproduces is None:
        return
    for path in removed_secrets(config.model_dump(mode="json", exclude_defaults=True)):
        yield Fault(path, f"this looked like a secret, so the export wrote {REMOVED} in its place. Fill it in.")
    for split, uploads in config.data.uploads.items():
        given, wanted = [each.upload for each in uploads], config.reproduces.data.get(split, [])
        if given != wanted:
            has, had = (", ".join(sha256[:12] for sha256 in hashes) or "none" for hashes in (given, wanted))
            yield Fault(
                ("data", split),
                f"these are not the rows that the bundle's model had: their SHA-256 is {has}, and was {had}. Give the "
                "original data. To train another model on these rows, remove `reproduces` from the spec.",
            )


class _Pinner:
    def __init__(self, store: Store, ask: Callable[[Lookup], Answer], answers: dict[str, Answer]) -> None:
        self.faults: dict[Fault, None] = {}
        self._has_upload, self._ask, self._answers = functools.cache(store.exists), ask, answers

    def pin(self, config: RunConfig) -> RunConfig:
        self.faults |= dict.fromkeys(_unlike_the_original(config))
        sources = {split: self._source(("data", split), source) for split, source in config.data.sources.items()}
        rewards = [
            RewardModel(model=self._model(("rewards", index), each.model))
            if isinstance(each, RewardModel)
            else self._function(each)
            for index, each in enumerate(config.rewards)
        ]
        metrics = config.metrics
        return config.model_copy(
            update={
                **{key: self._model((key,), model) for key in NAMED_MODELS if (model := getattr(config, key))},
                **{key: self._function(getattr(config, key)) for key in ("trainer_kwargs", *CLASS_KEYS)},
                "rewards": rewards,
                "data": config.data.model_copy(update={**sources, "format": self._function(config.data.format)}),
                "metrics": metrics and metrics.model_copy(update={"function": self._function(metrics.function)}),
            }
        )

    def _source(self, path: KeyPath, source: Upload | HubData | Mixture) -> Upload | HubData | Mixture:
        if isinstance(source, Mixture):
            return Mixture([self._entry((*path, position), entry) for position, entry in enumerate(source.root)])
        if isinstance(source, Upload):
            self._require_upload(source.upload, source.name)
            return source
        lookup = Lookup(kind="dataset", name=source.hub, revision=source.revision)
        return source.model_copy(update={"revision": self._revision(path, lookup)})

    def _entry(self, path: KeyPath, entry: MixtureEntry) -> MixtureEntry:
        return entry.model_copy(update={"file": self._source(path, entry.file), "format": self._function(entry.format)})

    def _function(self, function: Function | None) -> Function | None:
        if function is None:
            return None
        if function.code:
            self._require_upload(function.code, function.call)
        if function.python:
            self._revision((), Lookup(kind="python", name=function.python))
        if function.module and not function.source:  # A clone keeps its parent's pin.
            source = self._revision((), Lookup(kind="module", name=function.module))
            return function.model_copy(update={"source": source})
        return function

    def _model(self, path: KeyPath, model: ModelSpec) -> ModelSpec:
        pins: dict[str, object] = {"factory": self._function(model.factory)}
        if model.name:
            lookup = Lookup(kind="model", name=model.name, revision=model.revision, subfolders=subfolders_of(model))
            pins["revision"] = self._revision(path, lookup)
        if model.adapter:
            lookup = Lookup(kind="adapter", name=model.adapter, revision=model.adapter_revision)
            pins["adapter_revision"] = self._revision((*path, "adapter"), lookup)
        if model.tokenizer:
            revision = model.tokenizer_kwargs.get("revision")
            lookup = Lookup(kind="tokenizer", name=model.tokenizer, revision=revision, subfolders=subfolders_of(model))
            if revision := self._revision((*path, "tokenizer"), lookup):
                pins["tokenizer_kwargs"] = model.tokenizer_kwargs | {"revision": revision}
        return model.model_copy(update=pins)

    def _require_upload(self, sha256: str, name: str) -> None:
        if not self._has_upload(layout.upload(sha256)):
            self.faults[Fault((), f"{shortened(name)} has not been uploaded. Upload it first.")] = None

    def _revision(self, path: KeyPath, lookup: Lookup) -> str | None:
        if (key := lookup.model_dump_json()) not in self._answers:
            self._answers[key] = self._ask(lookup)
        answer = self._answers[key]
        if answer.problem:
            self.faults[Fault(path, answer.problem)] = None
        return answer.revision
