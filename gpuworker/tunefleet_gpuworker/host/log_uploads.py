"""With a remote store, uploads the tasks' logs from the host's workspace, and removes deleted sweeps' folders there."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from redis import Redis

from tunefleet_common.protocol import broker
from tunefleet_common.store import RemoteStore, formats, layout
from tunefleet_common.system.files import remove, remove_abandoned

_SECONDS = 1
_BYTES_PER_SECOND = 1 << 20
"""A log is sent whole each time, so a long one is sent less often."""


class LogUploader:
    def __init__(self, redis: Redis, store: RemoteStore) -> None:
        self._redis, self._store = redis, store
        self._sent: dict[Path, tuple[int, float]] = {}
        """For each log that is still being written: the size that was last uploaded, and the time of that upload."""

    def wait_and_deliver(self, until: threading.Event) -> None:
        if not until.wait(_SECONDS):
            self.deliver()

    def deliver(self, leaving: bool = False) -> None:
        remove_abandoned(self._store.workspace)
        # List the folders before reading Redis: a later folder may belong to a sweep that the read missed.
        folders = list(self._store.workspace.glob(f"{layout.SWEEPS}/*"))
        has_records, kept = self._redis.pipeline().exists(formats.RECORDS_KEY).smembers(broker.KEPT_SWEEPS).execute()
        for folder in folders if has_records else ():
            if folder.name not in kept:
                remove(folder)
            for piece in folder.glob("runs/*/logs/*.txt"):
                with suppress(FileNotFoundError):
                    self._send(piece, leaving or not self._redis.exists(broker.lease_key(piece.stem.partition("-")[2])))

    def _send(self, piece: Path, is_complete: bool) -> None:
        size, (sent, sent_at) = piece.stat().st_size, self._sent.get(piece, (0, 0))
        if size != sent and (is_complete or time.monotonic() - sent_at > size / _BYTES_PER_SECOND):
            self._store.publish(piece)
            self._sent[piece] = size, time.monotonic()
        if is_complete:
            self._sent.pop(piece, None)
            piece.unlink()
