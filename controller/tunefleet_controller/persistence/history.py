"""Stores the runs' histories in Redis: whole rows by step, and each metric again as a packed series for drawing."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic_core import from_json
from redis.client import NEVER_DECODE

from tunefleet_common.protocol import curves
from tunefleet_common.protocol.messages import ChunkSpan, Row, RunKey
from tunefleet_common.protocol.views import RunChunk, RunHistory


def _rows_key(run: RunKey) -> str:
    return f"tunefleet:history:{run}"


def _spans_key(run: RunKey) -> str:
    return f"tunefleet:chunks:{run}"


def _series_key(run: RunKey, metric: str) -> str:
    return f"tunefleet:series:{run}:{metric}"


def add_rows(pipe: Any, run: RunKey, rows: list[Row]) -> None:
    for row in rows:  # Keyed by step, so a chunk that runs twice adds nothing twice.
        pipe.zremrangebyscore(_rows_key(run), row.step, row.step)
        pipe.zadd(_rows_key(run), {row.model_dump_json(): row.step})
    for metric, points in curves.pack(rows).items():
        pipe.append(_series_key(run, metric), points)


def add_span(pipe: Any, run: RunKey, span: ChunkSpan) -> None:
    pipe.rpush(_spans_key(run), span.model_dump_json())


def forget(pipe: Any, run: RunKey, metrics: Iterable[str]) -> None:
    pipe.delete(_rows_key(run), _spans_key(run), *(_series_key(run, metric) for metric in metrics))


class Histories:
    def __init__(self, redis: Any) -> None:
        self._redis = redis

    def rows(self, run: RunKey, after: int = -1, most: int = -1) -> list[Row]:
        texts = self._redis.zrangebyscore(_rows_key(run), f"({after}", "+inf", start=0, num=most)
        return list(map(Row.model_validate_json, texts))

    def whole(self, run: RunKey) -> RunHistory:
        spans = self._redis.lrange(_spans_key(run), 0, -1)
        return RunHistory(rows=self.rows(run), chunks=list(map(ChunkSpan.model_validate_json, spans)))

    def series(self, runs: Sequence[RunKey], metric: str) -> list[bytes]:
        keys = [_series_key(run, metric) for run in runs]
        return [each or b"" for each in self._redis.execute_command("MGET", *keys, **{NEVER_DECODE: True})]

    def latest_chunks(self, runs: Sequence[RunKey], most: int) -> list[RunChunk]:
        pipe = self._redis.pipeline(transaction=False)
        for run in runs:
            pipe.lrange(_spans_key(run), -most, -1)

        def latest_first(run: RunKey, texts: list[str]) -> Iterator[RunChunk]:
            return (RunChunk(run=run.run, **from_json(text)) for text in reversed(texts))

        merged = heapq.merge(*map(latest_first, runs, pipe.execute()), key=lambda chunk: -chunk.last_step_at)
        return list(itertools.islice(merged, most))[::-1]
