"""Caches this process's mappings of snapshot files. A used mapping is several times quicker to write to."""

import mmap
import os
import threading
from pathlib import Path

_MOST_MAPPINGS = 128
"""The most mappings that are kept. Each mapping holds a file open."""


class Mappings:
    """Mappings by inode. A removed file's mapping holds no memory, because the janitor truncates the file."""

    def __init__(self) -> None:
        self._by_inode: dict[int, mmap.mmap] = {}
        self._lock = threading.Lock()
        """One thread writes snapshots while another reads them. A mapping is closed once neither refers to it."""

    def __contains__(self, inode: object) -> bool:
        return inode in self._by_inode

    @property
    def size(self) -> int:
        with self._lock:
            return sum(min(len(memory), memory.size()) for memory in self._by_inode.values())

    def open(self, path: Path) -> mmap.mmap:
        """Maps the whole file. Its pages must be reserved already, or a write could kill the process."""
        with path.open("r+b") as file:
            status = os.fstat(file.fileno())
            with self._lock:
                memory = self._by_inode.pop(status.st_ino, None)
            if memory is None:
                memory = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        if len(memory) != status.st_size:
            memory.resize(status.st_size)
        with self._lock:
            self._by_inode[status.st_ino] = memory
            if len(self._by_inode) > _MOST_MAPPINGS:
                del self._by_inode[next(iter(self._by_inode))]
        return memory

    def keep_only(self, inodes: set[int]) -> None:
        with self._lock:
            self._by_inode = {inode: memory for inode, memory in self._by_inode.items() if inode in inodes}
