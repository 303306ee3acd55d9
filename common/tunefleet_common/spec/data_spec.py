"""A spec's `data`: uploads, Hub data sets and mixtures of both."""

from typing import Annotated, Any

from pydantic import ConfigDict, Discriminator, Field, PositiveInt, RootModel, Tag, field_validator

from tunefleet_common.limits import MAX_MIXTURE_ENTRIES, MAX_REPEAT
from tunefleet_common.spec import mixtures, space
from tunefleet_common.spec.functions import Function
from tunefleet_common.spec.strict import Name, Sha256, Strict


class Upload(Strict):
    """Rows that a client read and sent, as JSON Lines. `name` says where they came from."""

    upload: Sha256
    name: str


class HubData(Strict):
    hub: Name
    config: str | None = None
    split: str = "train"
    revision: str | None = None

    @property
    def name(self) -> str:
        return ":".join(filter(None, [self.hub, self.config, self.split]))


def _source_kind(value: Any) -> str | None:
    if isinstance(value, Upload) or (isinstance(value, dict) and "upload" in value):
        return "<upload>"
    if isinstance(value, HubData | dict):
        return None if space.is_by_position(value) else "<hub>"
    if isinstance(value, Mixture) or (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        return "<mixture>"
    return "<share>" if isinstance(value, int | float) else None


_SOURCES = Discriminator(
    _source_kind,
    custom_error_type="source",
    custom_error_message="Input should be a file, a list of files or {hub: NAME}",
)
_Source = Annotated[Upload, Tag("<upload>")] | Annotated[HubData, Tag("<hub>")]


class MixtureEntry(Strict):
    """One source of a mixture. Where `format`, `columns` or `chat` is None, the one under `data` holds."""

    file: Annotated[_Source, _SOURCES]
    repeat: Annotated[float, Field(ge=0, le=MAX_REPEAT)] = 1.0
    limit: PositiveInt | None = None
    format: Function | None = None
    columns: dict[str, str] | None = None
    chat: bool | None = None


class Mixture(RootModel[list[MixtureEntry]]):
    model_config = ConfigDict(frozen=True)

    @field_validator("root")
    @classmethod
    def _usable(cls, entries: list[MixtureEntry]) -> list[MixtureEntry]:
        if len(entries) > MAX_MIXTURE_ENTRIES:
            raise ValueError(mixtures.TOO_MANY_ENTRIES)
        if not any(entry.repeat for entry in entries):
            raise ValueError("a mixture needs an entry whose repeat is above 0")
        return entries

    @property
    def name(self) -> str:
        return " + ".join(entry.file.name for entry in self.root)

    def flat(self, key: str) -> dict[str, Any]:
        """Each entry's settings, under the dotted keys that set them."""
        flat: dict[str, Any] = {}
        for position, entry in enumerate(self.root):
            settings = entry.model_dump(exclude={"file", "format"}, exclude_none=True)
            flat |= space.flatten(settings, f"{key}.{position}.")
        return flat


_Rows = _Source | Annotated[Mixture, Tag("<mixture>")]
_Share = Annotated[float, Field(gt=0, lt=1), Tag("<share>")]


class DataSpec(Strict):
    train: Annotated[_Rows, _SOURCES] | None
    """None only with `trainer: none`."""
    eval: Annotated[_Rows | _Share, _SOURCES] | None = None
    format: Function | None = None
    columns: dict[str, str] = Field(default={})
    chat: bool = False
    limit: PositiveInt | None = None
    eval_limit: PositiveInt | None = None

    @property
    def sources(self) -> dict[str, Upload | HubData | Mixture]:
        """By "train" and "eval". An eval share is no source."""
        given = {"train": self.train, "eval": self.eval}
        return {split: each for split, each in given.items() if isinstance(each, Upload | HubData | Mixture)}

    def entries_of(self, source: Upload | HubData | Mixture) -> list[MixtureEntry]:
        """The source's entries, with the settings that they leave to `data` filled in. A single source is one entry."""
        entries = source.root if isinstance(source, Mixture) else [MixtureEntry(file=source)]
        shared = {"format": self.format, "columns": self.columns, "chat": self.chat}
        return [
            entry.model_copy(update={key: value for key, value in shared.items() if getattr(entry, key) is None})
            for entry in entries
        ]

    @property
    def uploads(self) -> dict[str, list[Upload]]:
        """The sources that a client has sent, by "train" and "eval"."""
        return {
            split: [entry.file for entry in self.entries_of(source) if isinstance(entry.file, Upload)]
            for split, source in self.sources.items()
        }

    @property
    def is_shaped_by_client(self) -> bool:
        """Whether the client has seen all the rows as the trainer gets them. It reads no Hub data and runs no code."""
        entries = [entry for source in self.sources.values() for entry in self.entries_of(source)]
        return all(isinstance(entry.file, Upload) and entry.format is None for entry in entries)

    @property
    def formats(self) -> dict[str, Function]:
        """Each `format`, by its dotted key."""
        formats = {"data.format": self.format}
        for split, source in self.sources.items():
            if isinstance(source, Mixture):
                formats |= {f"data.{split}.{position}.format": each.format for position, each in enumerate(source.root)}
        return {key: function for key, function in formats.items() if function}
