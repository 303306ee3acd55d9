"""Packs a metric's values over a run into bytes, and downsamples them for drawing."""

import math
import struct
from collections.abc import Iterable

from pydantic import BaseModel

from tunefleet_common.protocol.messages import Row

_POINT = struct.Struct("<3d")
"""A step, its time and its value."""


class Curve(BaseModel):
    run: int
    steps: list[int]
    times: list[float]
    values: list[float | None]


def pack(rows: Iterable[Row]) -> dict[str, bytes]:
    """Packs each metric's points. Later rows' points can be appended to the result, even for repeated steps."""
    points: dict[str, list[bytes]] = {}
    for row in rows:
        for name, value in row.curves.items():
            points.setdefault(name, []).append(_POINT.pack(row.step, row.at, math.nan if value is None else value))
    return {name: b"".join(each) for name, each in points.items()}


def thinned(run: int, packed: bytes, most: int, first: float = 0, last: float = math.inf) -> Curve:
    """Downsamples the points between the steps `first` and `last` to about `most` points.

    Each bucket keeps its lowest and its highest point, so that no spike is lost.
    """
    import numpy

    latest_first = numpy.frombuffer(packed, "<f8").reshape(-1, 3)[::-1]
    steps, places = numpy.unique(latest_first[:, 0], return_index=True)
    # Keep one more point on each side, so that the curve reaches the chart's edges.
    points = latest_first[places[max(0, steps.searchsorted(first) - 1) : steps.searchsorted(last, "right") + 1]]
    if (count := len(points)) > most:
        size = math.ceil(2 * count / most)
        stretches = numpy.pad(points[:, 2], (0, -count % size), mode="edge").reshape(-1, size)
        starts = numpy.arange(0, count, size)
        kept = numpy.concatenate([[0, count - 1], starts + stretches.argmin(1), starts + stretches.argmax(1)])
        points = points[numpy.unique(kept)]
    return Curve.model_construct(
        run=run,
        steps=points[:, 0].astype(int).tolist(),
        times=points[:, 1].round(2).tolist(),
        values=[None if math.isnan(value) else value for value in points[:, 2].tolist()],
    )
