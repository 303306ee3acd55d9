"""Sends a training process's reports from a thread, in order, so that the device never waits for Redis."""

import os
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from redis import Redis

from tunefleet_common.protocol import broker
from tunefleet_common.protocol.messages import Report


class Reporter:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="reporter")

    def send(self, report: Report) -> None:
        self.send_later(lambda: report)

    def send_later(self, make_report: Callable[[], Report | None]) -> None:
        """Queues `make_report`, which runs on the reporter's thread. If it blocks, later reports wait too."""
        self._thread.submit(self._deliver, make_report)

    def flush(self) -> None:
        self._thread.submit(lambda: None).result()

    def _deliver(self, make_report: Callable[[], Report | None]) -> None:
        try:
            if report := make_report():
                broker.send(self._redis, report)
        except Exception:  # noqa: BLE001 - A later report would commit a state whose history has a gap.
            traceback.print_exc()
            os._exit(1)
