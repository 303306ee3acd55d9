"""Refuses a compressed file that unpacks to far more than real data does, before any row is read."""

import gzip
from pathlib import Path

from tunefleet.datafiles.spool import require_uploadable
from tunefleet_common.errors import InputError
from tunefleet_common.limits import ANY_PACKING_BYTES, MAX_PACKING


def require_plausible(path: Path, packed: int, unpacked: int, fix: str) -> None:
    if unpacked > max(ANY_PACKING_BYTES, MAX_PACKING * packed):
        raise InputError(
            f"{path} unpacks to more than {MAX_PACKING} times its size, which is the limit past "
            f"{ANY_PACKING_BYTES >> 20} MiB. {fix}"
        )
    require_uploadable(unpacked)


def check_gzip(path: Path) -> None:
    """Unpacks the file to measure it, because the size that a gzip file records wraps around at 4 GiB."""
    with path.open("rb") as packed, gzip.open(packed) as file:
        while file.read(1 << 20):
            require_plausible(path, packed.tell(), file.tell(), "If that is what it should hold, unpack it first.")
