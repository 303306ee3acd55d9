"""What a store must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO

from tunefleet_common.errors import FleetError
from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.store import formats, layout


class StoreError(FleetError, OSError):
    """The store does not answer, or refuses this machine. It says nothing of what the store holds."""


class Store(ABC):
    """A file appears whole or not at all. A folder may appear bit by bit, so it counts only once it is committed.

    Reading what is not there raises FileNotFoundError.
    """

    url: str
    """Without any login, so it can be shown."""
    workspace: Path
    """Where this host keeps what it is working on, under the same locations. A folder is its own workspace."""
    on_progress: Callable[[], None] = staticmethod(lambda: None)
    """Called now and then during a long transfer."""

    def url_of(self, location: str) -> str:
        return f"{self.url}/{location}"

    def location_of(self, url: str) -> str:
        return url.removeprefix(f"{self.url}/")

    def check_format(self) -> bool:
        """Refuses a store of a newer format. False if it is new."""
        found = self.find(layout.FORMAT)
        formats.require_known(f"The store {self.url}", None if found is None else found.decode(), formats.STORE)
        return found is not None

    def mark_format(self) -> None:
        """Marks an older store too, because an earlier release would misread what is written from now on."""
        self.check_format()
        self.write(layout.FORMAT, f"{formats.STORE}\n".encode())

    def require_reachable(self) -> None:
        """A folder whose mount has gone looks like one whose files have."""
        with suppress(OSError):
            if self.exists(layout.FORMAT):
                return
        raise StoreError(f"The store {self.url} cannot be reached, or has lost its file '{layout.FORMAT}'.")

    def find(self, location: str) -> bytes | None:
        try:
            return self.read(location)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, location: str, data: bytes) -> None:
        with self.writing(location) as path:
            path.write_bytes(data)

    def blocks(self, location: str) -> Iterator[bytes]:
        with self.reading(location) as file:
            while block := file.read(1 << 20):
                yield block

    @abstractmethod
    def read(self, location: str, start: int = 0) -> bytes: ...

    @abstractmethod
    def reading(self, location: str) -> AbstractContextManager[IO[bytes]]: ...

    @abstractmethod
    def local_file(self, location: str) -> AbstractContextManager[Path]:
        """The file on this host, to be read within the block."""

    @abstractmethod
    def local_folder(self, location: str) -> Path:
        """A folder that never changes, on this host. It stays for as long as its sweep does."""

    @abstractmethod
    def exists(self, location: str) -> bool: ...

    @abstractmethod
    def names(self, location: str) -> list[str]:
        """What is directly in a folder, in order. Some stores go on naming a folder that has been removed."""

    @abstractmethod
    def files(self, location: str) -> dict[str, int]:
        """The sizes of all the files within a folder, by their paths in it, in order."""

    @abstractmethod
    def writing(self, location: str) -> AbstractContextManager[Path]:
        """Yields a path at which to build a file or a folder, which is stored if the block ends without an error."""

    @abstractmethod
    def put(self, file: Path, location: str) -> None: ...

    @abstractmethod
    def copy(self, source: str, destination: str) -> None:
        """Of a file or a folder that never changes. It replaces what is there, and outlives its source."""

    @abstractmethod
    def remove(self, location: str) -> None:
        """Of a file or a folder, if it is there."""

    @abstractmethod
    def log_path(self, run: RunKey, piece: str) -> Path:
        """The file in the workspace to which a task appends its part of the run's log."""

    @abstractmethod
    def publish(self, file: Path) -> None:
        """Brings the store up to date with a file of the workspace."""
