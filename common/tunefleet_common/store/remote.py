"""A store behind an fsspec URL. Files are built in the local workspace, and then uploaded."""

import io
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.store import layout
from tunefleet_common.store.base import Store, StoreError
from tunefleet_common.system.capacity import is_disk_full, require_room
from tunefleet_common.system.files import replacing, scratch_in

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class RemoteStore(Store):
    def __init__(self, url: str, workspace: Path) -> None:
        self.url, self.workspace = re.sub(r"://[^/]*:[^/]*@", "://", url), workspace
        self._address = url

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import fsspec

        protocol = self.url.partition("://")[0]
        try:
            # Other hosts write too, so listings are never cached.
            return fsspec.url_to_fs(self._address, use_listings_cache=False)
        except ImportError as error:
            fix = f"Install tunefleet with its extra `{_EXTRAS[protocol]}`" if protocol in _EXTRAS else error
            raise InputError(f"The store {self.url} needs a library that is not installed. {fix}.") from None
        except ValueError as error:
            raise InputError(
                f"TUNEFLEET_STORE={self.url}: {error}. Give a folder, or a URL that fsspec knows."
            ) from None

    def _path(self, location: str) -> str:
        return f"{self._opened[1].rstrip('/')}/{location}"

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        """Yields the file system and turns its errors, which share no base class, into StoreError."""
        try:
            yield self._opened[0]
        except (FileNotFoundError, InputError, StoreError):
            raise
        except Exception as error:
            if is_disk_full(error):
                raise
            raise self._unusable(error) from error

    def _unusable(self, error: Exception) -> StoreError:
        reason = f"{type(error).__name__}: {error!s:.300}"
        return StoreError(f"The store {self.url} cannot be used ({reason}). Check its address and the credentials.")

    def _progress(self) -> Any:
        from fsspec.callbacks import Callback

        return Callback(hooks={"progress": lambda *_, **__: self.on_progress()})

    def read(self, location: str, start: int = 0) -> bytes:
        with self._asking() as system:
            return system.cat_file(self._path(location), start=start or None)

    @contextmanager
    def reading(self, location: str) -> Iterator[IO[bytes]]:
        with self._asking() as system, system.open(self._path(location)) as file:
            yield io.BufferedReader(file, 1 << 20)  # fsspec's `readline` copies a whole block for each line.

    def _download(self, location: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._asking() as system:
            system.get_file(self._path(location), str(path), callback=self._progress())

    @contextmanager
    def local_file(self, location: str) -> Iterator[Path]:
        with scratch_in(self.workspace) as path:
            self._download(location, path)
            yield path

    def local_folder(self, location: str) -> Path:
        folder, lock = self.workspace / location, FileLock(self.workspace / "downloads.lock")
        while not folder.exists():
            self.on_progress()  # Waiting is no stall: the lock's holder has its own stall check.
            with suppress(Timeout), lock.acquire(timeout=0.5):
                if not folder.exists():
                    self._download_folder(location, folder)
        return folder

    def _download_folder(self, location: str, folder: Path) -> None:
        if not (files := self.files(location)):
            raise FileNotFoundError(self.url_of(location))
        require_room(folder, sum(files.values()))
        with replacing(folder) as partial:
            for name in files:
                self._download(f"{location}/{name}", partial / name)

    def exists(self, location: str) -> bool:
        with suppress(FileNotFoundError), self._asking() as system:
            return bool(system.info(self._path(location)))  # fsspec's `exists` returns False on any error.
        return False

    def names(self, location: str) -> list[str]:
        with suppress(FileNotFoundError), self._asking() as system:
            paths = {path.rstrip("/") for path in system.ls(self._path(location), detail=False)}
            return sorted(path.rpartition("/")[2] for path in paths - {self._path(location)})
        return []

    def files(self, location: str) -> dict[str, int]:
        with self._asking() as system:
            found, folder = system.find(self._path(location), detail=True), f"{self._path(location)}/"
        return {
            path.removeprefix(folder): found[path]["size"]
            for path in sorted(found)
            if path.startswith(folder) and not path.endswith("/")
        }

    @contextmanager
    def writing(self, location: str) -> Iterator[Path]:
        with scratch_in(self.workspace) as partial:
            yield partial
            for file in [path for path in partial.rglob("*") if path.is_file()] if partial.is_dir() else [partial]:
                self.put(file, str(location / file.relative_to(partial)))

    @contextmanager
    def _making(self, location: str) -> Iterator[tuple[Any, str]]:
        """Yields the file system and a path to write, so that the file appears whole or not at all.

        Object stores, which are the asynchronous file systems, show only whole files and need no rename.
        """
        with self._asking() as system:
            path = self._path(location)
            if system.async_impl:
                yield system, path
                return
            system.makedirs(folder := path.rpartition("/")[0], exist_ok=True)
            yield system, (partial := f"{folder}/.upload-{secrets.token_hex(4)}")
            system.mv(partial, path)

    def put(self, file: Path, location: str) -> None:
        try:
            with self._making(location) as (system, path):
                system.put_file(str(file), path, callback=self._progress())
        except FileNotFoundError as error:
            raise (self._unusable(error) if file.exists() else error) from None  # For example, a missing bucket.

    def copy(self, source: str, destination: str) -> None:
        for name in [f"/{name}" for name in self.files(source)] or [""]:
            try:
                with self._making(destination + name) as (system, path):
                    system.cp_file(self._path(source + name), path)
            except StoreError as error:
                if not isinstance(error.__cause__, NotImplementedError):
                    raise
                with self.local_file(source + name) as file:
                    self.put(file, destination + name)

    def remove(self, location: str) -> None:
        with suppress(FileNotFoundError), self._asking() as system:
            system.rm(self._path(location), recursive=True)

    def log_path(self, run: RunKey, piece: str) -> Path:
        """An object cannot be appended to, so each task has its own file, which the task's host uploads."""
        return self.workspace / layout.logs(run) / f"{piece}.txt"

    def publish(self, file: Path) -> None:
        self.put(file, str(file.relative_to(self.workspace)))
