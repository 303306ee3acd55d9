"""Progress bars for uploads and downloads. Without a terminal, a large transfer prints one line instead."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from tunefleet.display.terminal import notify
from tunefleet_common.system.capacity import shown

_LARGE_TRANSFER_BYTES = 16 << 20


@dataclass(frozen=True)
class _Counted:
    """Reports each block's size to `advance`. Can be iterated as often as `blocks`, so a request can be retried."""

    advance: Callable[[int], None]
    blocks: Iterable[bytes]

    def __iter__(self) -> Iterator[bytes]:
        for block in self.blocks:
            yield block
            self.advance(len(block))


@contextmanager
def transfer(verb: str, size: int) -> Iterator[Callable[[Iterable[bytes]], Iterable[bytes]]]:
    """Shows a progress bar. Yields a function that wraps an iterable of blocks, so that reading them moves the bar."""
    console = Console(stderr=True)
    has_bar = console.is_terminal and not console.is_jupyter  # In Jupyter, rich would ask for ipywidgets.
    if size >= _LARGE_TRANSFER_BYTES and not has_bar:
        notify(f"{verb} {shown(size)}...")
    columns = (verb, BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not (has_bar and size)) as bar:
        yield partial(_Counted, partial(bar.advance, bar.add_task(verb, total=size)))
