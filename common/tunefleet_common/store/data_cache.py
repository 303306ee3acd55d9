"""Frees a host's cache of tokenized data. Each folder there is named by its data's key, a dash and its layout."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tunefleet_common.protocol import broker
from tunefleet_common.store.folder import FolderStore
from tunefleet_common.system.files import remove, remove_abandoned

FOLDER = "data"


def sweeps_that_need_data(redis: Any) -> set[str]:
    return redis.sdiff(broker.KEPT_SWEEPS, broker.RELEASED_DATA)


def _keys_of(redis: Any, sweeps: Iterable[str]) -> set[str]:
    sets = list(map(broker.data_key, sweeps))
    return redis.sunion(sets) if sets else set()


def _folders(cache_dir: Path) -> Iterable[Path]:
    return (cache_dir / FOLDER).glob("[!.]*/")


def unneeded_bytes(redis: Any, cache_dir: Path, released: Collection[str]) -> int:
    """What `remove_unneeded` would free, if the sweeps in `released` needed no data either."""
    needed, cache = _keys_of(redis, sweeps_that_need_data(redis) - set(released)), FolderStore(cache_dir / FOLDER)
    return sum(cache.size(each.name) for each in _folders(cache_dir) if each.name.partition("-")[0] not in needed)


def remove_unneeded(redis: Any, cache_dir: Path) -> None:
    remove_abandoned(cache_dir / FOLDER)
    for folder in _folders(cache_dir):
        # A sweep that is submitted from now on waits for the lock, and then makes the folder anew.
        with suppress(Timeout, FileNotFoundError), FileLock(folder.with_suffix(".lock"), timeout=0):
            if folder.name.partition("-")[0] not in _keys_of(redis, sweeps_that_need_data(redis)):
                remove(folder.rename(folder.with_suffix(".unneeded")) if not folder.suffix else folder)
