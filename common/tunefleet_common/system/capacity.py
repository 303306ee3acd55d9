"""Measures the available memory, shared memory and disk space."""

import errno
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

_DISK_RESERVE = 256 << 20


def shown(size: float) -> str:
    for unit, bits in (("GiB", 30), ("MiB", 20)):
        if size >= 1 << bits:
            return f"{size / (1 << bits):,.1f} {unit}"
    return f"{size / 1024:.0f} KiB"


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's cgroup and of its ancestors, in cgroups v1 or v2."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        mount, name = ("memory", "memory.limit_in_bytes") if "memory" in controllers else ("", "memory.max")
        for folder in (Path(group), *Path(group).parents):
            path = Path("/sys/fs/cgroup", mount, *folder.parts[1:], name)
            if path.exists() and (text := path.read_text().strip()).isdigit():
                yield int(text)


def memory_limit() -> int:
    """The machine's memory, or the container's limit if that is lower. Shared memory counts towards the limit."""
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def _usage(folder: Path) -> "shutil._ntuple_diskusage":
    return shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists()))


def shm_budget(folder: Path, wanted: int | None) -> int:
    """The shared memory that the fleet may use. The default leaves room there for data loaders' batches."""
    size, memory = _usage(folder).total, memory_limit()
    return min(size * 3 // 4, memory // 2) if wanted is None else min(wanted, size, memory * 3 // 4)


def disk_room(folder: Path) -> int:
    """The bytes that may be written. A reserve stays free, because Redis exits when it cannot write."""
    usage = _usage(folder)
    return usage.free - min(_DISK_RESERVE, usage.total // 8)


def require_room(folder: Path, size: int = 0) -> None:
    if (room := disk_room(folder)) < size:
        raise OSError(errno.ENOSPC, f"No space left on device: {shown(size - room)} more is needed", str(folder))


def is_disk_full(error: BaseException | None) -> bool:
    """Checks the error's text, because libraries in Rust and C++ pass on only the text of the system's error."""
    while error is not None:
        if "No space left on device" in str(error) or "Disk quota exceeded" in str(error):
            return True
        error = error.__cause__ or error.__context__
    return False
