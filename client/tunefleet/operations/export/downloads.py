"""Writes the files that a fleet sends."""

from collections.abc import Iterable
from pathlib import Path

from tunefleet_common.errors import FleetError


def write_within(folder: Path, name: str, blocks: Iterable[bytes]) -> None:
    if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
        raise FleetError(f"The controller named a file outside the export's folder: {name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(blocks)
