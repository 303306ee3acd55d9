"""Tells the whole package from the light client, which has no controller, no worker and no training libraries."""

from importlib.util import find_spec

from tunefleet_common.errors import InputError


def is_whole_package() -> bool:
    return find_spec("tunefleet_gpuworker") is not None


def require_whole_package(what: str, instead: str = "") -> None:
    """Refuses `what`, such as "--merge", in the light client. `instead` is a sentence that names another way."""
    if is_whole_package():
        return
    sentences = [
        f"{what} needs the whole package, and this is the light client.",
        instead,
        "To install the whole package, which needs Linux, run `pip uninstall tunefleet`, and then `pip install .` in "
        "the root of tunefleet's repository.",
    ]
    raise InputError(" ".join(filter(None, sentences)))


def require_local_fleet() -> None:
    """Refuses to start, find or read a fleet on this machine in the light client."""
    require_whole_package("A local fleet", "For a fleet on another machine, set TUNEFLEET_URL and TUNEFLEET_TOKEN.")


def require_parquet(path: object) -> None:
    """The light client leaves pyarrow to an extra, since that library alone would nearly double its size."""
    if find_spec("pyarrow") is None:
        raise InputError(f"{path}: Parquet needs pyarrow, which the light client lacks. Run `pip install pyarrow`.")
