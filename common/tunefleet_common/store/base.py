"""The interface that every store implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

from tunefleet_common.errors import FleetError
from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.store import formats, layout


class StoreError(FleetError, OSError):
    """The store does not answer, or refuses this machine. This error does not mean that a file is missing."""


def is_within(location: str, places: Collection[str]) -> bool:
    return bool(places) and (location in places or any(str(each) in places for each in PurePosixPath(location).parents))


class Store(ABC):
    """Holds files and folders by location, which is a relative path.

    A file appears whole or not at all. A folder may appear file by file, so it counts only once it is committed.
    Reading a missing location raises FileNotFoundError.
    """

    url: str
    """Has no credentials in it, so it can be shown."""
    workspace: Path
    """This host's folder for files in progress, laid out like the store. A folder store is its own workspace."""
    on_progress: Callable[[], None] = staticmethod(lambda: None)
    """Called now and then during a long transfer."""

    def url_of(self, location: str) -> str:
        return f"{self.url}/{location}"

    def location_of(self, url: str) -> str:
        return url.removeprefix(f"{self.url}/")

    def check_format(self) -> bool:
        """Raises for a store of a newer format. Returns False if the store has no format file yet."""
        found = self.find(layout.FORMAT)
        formats.require_known(f"The store {self.url}", None if found is None else found.decode(), formats.STORE)
        return found is not None

    def mark_format(self) -> None:
        """Writes the current format, even to an older store: an earlier release would misread what comes next."""
        self.check_format()
        self.write(layout.FORMAT, f"{formats.STORE}\n".encode())

    def require_reachable(self) -> None:
        """Raises unless the format file is there. An unmounted folder would otherwise look like lost files."""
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

    def size(self, location: str, without: Collection[str] = ()) -> int:
        """The bytes that a folder takes, or would take without the files and folders at these locations."""
        return sum(size for name, size in self.files(location).items() if not is_within(f"{location}/{name}", without))

    @abstractmethod
    def read(self, location: str, start: int = 0) -> bytes: ...

    @abstractmethod
    def reading(self, location: str) -> AbstractContextManager[IO[bytes]]: ...

    @abstractmethod
    def local_file(self, location: str) -> AbstractContextManager[Path]:
        """Yields a local path of the file, which is valid within the block."""

    @abstractmethod
    def local_folder(self, location: str) -> Path:
        """A local path of an immutable folder. The path stays valid for as long as the folder's sweep exists."""

    @abstractmethod
    def exists(self, location: str) -> bool: ...

    @abstractmethod
    def names(self, location: str) -> list[str]:
        """The sorted names of a folder's entries. Some stores keep listing a folder that has been removed."""

    @abstractmethod
    def files(self, location: str) -> dict[str, int]:
        """The sizes of all the files within a folder, sorted by their relative paths."""

    @abstractmethod
    def writing(self, location: str) -> AbstractContextManager[Path]:
        """Yields a path at which to build a file or a folder, which is stored if the block ends without an error."""

    @abstractmethod
    def put(self, file: Path, location: str) -> None: ...

    @abstractmethod
    def copy(self, source: str, destination: str) -> None:
        """Copies an immutable file or folder. The copy replaces `destination`, and outlives `source`."""

    @abstractmethod
    def remove(self, location: str) -> None:
        """Removes a file or a folder, if it exists."""

    @abstractmethod
    def log_path(self, run: RunKey, piece: str) -> Path:
        """The file in the workspace to which a task appends its part of the run's log."""

    @abstractmethod
    def publish(self, file: Path) -> None:
        """Brings the store up to date with a file of the workspace."""
