"""Checks that shared memory, the disks and the store have room and can be written."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from tunefleet.doctor.finding import Finding, ok, problem, warning
from tunefleet_common.store import FolderStore, store_of
from tunefleet_common.system.capacity import disk_room, shm_budget, shown
from tunefleet_common.system.settings import Settings

_DOCKER_SHM = 64 << 20
_SMALL_SHM = 1 << 30
_LITTLE_DISK = 10 << 30
_IN_MEMORY = ("tmpfs", "ramfs")
_LAST_SYSTEM_UID = 999
_SLOWER = "What does not fit goes through the store, which is slower."


def _nearest_existing(folder: Path) -> Path:
    """Returns the folder if it exists, or else its nearest existing ancestor."""
    return next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110


def _is_writable(folder: Path) -> bool:
    return _nearest_existing(folder).is_dir() and os.access(_nearest_existing(folder), os.W_OK | os.X_OK)


def _file_system(folder: Path) -> str:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    place = _nearest_existing(folder).resolve()
    return next((kinds[each] for each in (place, *place.parents) if each in kinds), "an unknown file system")


def check_shared_memory(settings: Settings) -> Iterator[Finding]:
    folder = settings.shm_dir
    if not _is_writable(folder):
        yield problem(f"{folder} cannot be written.", "Set TUNEFLEET_SHM_DIR to a folder of yours on a tmpfs.")
        return
    if (kind := _file_system(folder)) not in _IN_MEMORY:
        yield warning(
            f"{folder} is on {kind}, not a tmpfs, so each change of runs writes to disk.",
            "Set TUNEFLEET_SHM_DIR to a folder on a tmpfs, such as /dev/shm.",
        )
    yield from _shared_room(folder, settings.shm_budget)
    if folder.resolve().is_relative_to("/dev/shm") and removes_at_logout(Path("/"), os.getuid(), _login()):
        yield warning(
            f"systemd's RemoveIPC clears your files in {folder} when you log out, which sets runs back.",
            "Run `loginctl enable-linger`, or set RemoveIPC=no in /etc/systemd/logind.conf.",
        )


def _shared_room(folder: Path, wanted: int | None) -> Iterator[Finding]:
    usage, budget = shutil.disk_usage(_nearest_existing(folder)), shm_budget(folder, wanted)
    text = f"{folder} has {shown(usage.total)}, with {shown(usage.free)} free, and the budget is {shown(budget)}."
    if usage.total == _DOCKER_SHM:
        yield warning(f"{text} That is Docker's default. {_SLOWER}", "Start the container with --shm-size=16g or more.")
    elif usage.total < _SMALL_SHM:
        yield warning(f"{text} {_SLOWER}", "Enlarge it, as with `mount -o remount,size=16G`, or Docker's --shm-size.")
    elif wanted is not None and budget < wanted:
        yield warning(
            f"{text} TUNEFLEET_SHM_BUDGET asks for {shown(wanted)}, which this folder or the memory cannot give.",
            "Lower it, or enlarge the folder's tmpfs.",
        )
    elif usage.free < min(budget, _SMALL_SHM):
        yield warning(
            f"{text} {_SLOWER}", "Unless your own fleet fills it, remove what other programs have left there."
        )
    else:
        yield ok(text)


def _login() -> str:
    return psutil.Process().username()


def removes_at_logout(root: Path, uid: int, login: str) -> bool:
    """Whether logind's RemoveIPC applies to this user. `root` is the root of the file system."""
    lingers = (root / "var/lib/systemd/linger" / login).exists()
    if uid <= _LAST_SYSTEM_UID or lingers or not (root / "run/systemd/system").is_dir():
        return False
    folders = [root / each / "systemd" for each in ("usr/lib", "usr/local/lib", "run", "etc")]  # The last wins.
    main = [path for folder in folders if (path := folder / "logind.conf").is_file()][-1:]
    added = {path.name: path for folder in folders for path in folder.glob("logind.conf.d/*.conf")}
    text = "\n".join(path.read_text() for path in (*main, *(added[name] for name in sorted(added))))
    # Distributions differ in the default, which the main file shows as a comment.
    default, chosen = (re.findall(rf"^{start}RemoveIPC\s*=\s*(\w+)", text, re.MULTILINE) for start in ("#", r"\s*"))
    return ["yes", *default, *chosen][-1].lower() in ("yes", "true", "on", "1")


def _hub_cache(settings: Settings) -> Path:
    environment = settings.environment()
    home = environment.get("HF_HOME") or Path(environment.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(environment.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser().absolute()


def check_disks(settings: Settings) -> Iterator[Finding]:
    store = store_of(settings)
    # Models that are in the cache already can be used without writing to it.
    for name, folder, variable, severe in (
        ("The home", settings.home, "TUNEFLEET_HOME", problem),
        *([("The store", store.workspace, "TUNEFLEET_STORE", problem)] if isinstance(store, FolderStore) else []),
        ("The Hugging Face cache", _hub_cache(settings), "HF_HOME", warning),
    ):
        elsewhere = f"set {variable} to another folder."
        if not _is_writable(folder):
            yield severe(
                f"{name}, {folder}, cannot be written.", f"Make it a folder that you may write, or {elsewhere}"
            )
        elif (room := disk_room(folder)) <= 0:
            yield severe(f"{name}, {folder}, is on a full disk.", f"Free some space, or {elsewhere}")
        elif room < _LITTLE_DISK:
            text = f"{name}, {folder}, has room for only {shown(room)}, which one large model fills."
            yield warning(text, f"Free some space, or {elsewhere}")
        else:
            yield ok(f"{name}, {folder}, has room for {shown(room)}.")


def check_store(settings: Settings) -> Iterator[Finding]:
    store = store_of(settings)
    yield ok(f"{store.url} has a format that this release reads." if store.check_format() else f"{store.url} is new.")
    if isinstance(store, FolderStore) and _file_system(folder := store.workspace) in _IN_MEMORY:
        yield warning(
            f"{folder} is in memory, so its checkpoints and models end with the next restart.",
            "Set TUNEFLEET_STORE, or TUNEFLEET_HOME, to a folder on a disk.",
        )
