"""The API's routes that only read: the fleet, its sweeps, and what their runs have logged and written."""

import sys
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, StreamingResponse
from pydantic_core import to_json

from tunefleet_common.errors import NotFoundError, shortened
from tunefleet_common.protocol import curves
from tunefleet_common.protocol.messages import RunKey, Sample
from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.protocol.views import FleetView, RunChunk, RunHistory, SweepView
from tunefleet_common.store import archive
from tunefleet_common.store.run_inputs import RunInputs, inputs_of
from tunefleet_controller.loop import Controller
from tunefleet_controller.views import Views
from tunefleet_dashboard.report import report_page

_MOST_CHUNKS = 5000
Count = Annotated[int, Query(ge=0, le=sys.maxsize)]


def _json(value: Any) -> Response:
    """Bypasses FastAPI's validation of the response, which would take longer than building the response."""
    return Response(to_json(value), media_type="application/json")


def result_routes(controller: Controller, views: Views) -> APIRouter:
    router, histories = APIRouter(), controller.redis_records.histories

    @router.get("/status")
    def status() -> FleetView:
        return views.fleet()

    @router.get("/sweeps/{name}", response_model=SweepView)
    def sweep(name: str, history: bool = False) -> Response:
        return Response(views.with_ties(name, history).to_json(), media_type="application/json")

    @router.get("/sweeps/{name}/curves", response_model=list[curves.Curve])
    def curve(
        name: str,
        metric: str,
        run: Annotated[list[int], Query(min_length=1, max_length=500)],
        points: Annotated[int, Query(ge=4, le=10_000)] = 1000,
        first: Count = 0,
        last: Count = sys.maxsize,
    ) -> Response:
        keys = views.keys(name, run)
        series = zip(keys, histories.series(keys, metric) if keys else [], strict=True)
        return _json([curves.thinned(key.run, packed, points, first, last) for key, packed in series])

    @router.get("/sweeps/{name}/chunks", response_model=list[RunChunk])
    def chunks(name: str) -> Response:
        return _json(histories.latest_chunks(views.keys(name), _MOST_CHUNKS))

    @router.get("/sweeps/{name}/report", response_class=HTMLResponse)
    def report(name: str) -> Response:
        view = views.with_ties(name)
        configs = {run.id: controller.definitions.runs[RunKey(view.id, run.id)].config for run in view.runs}
        readers = partial(archive.read_log, controller.store), partial(archive.read_predictions, controller.store)
        return HTMLResponse(report_page(view, configs, histories.whole, *readers))

    @router.get("/sweeps/{name}/runs/{run}/history", response_model=RunHistory)
    def history(name: str, run: int) -> Response:
        return _json(histories.whole(views.key(name, run)))

    @router.get("/sweeps/{name}/runs/{run}/samples")
    def samples(name: str, run: int) -> list[Sample]:
        return histories.whole(views.key(name, run)).samples

    @router.get("/sweeps/{name}/runs/{run}/predictions", response_model=Predictions)
    def predictions(name: str, run: int) -> Response:
        return _json(archive.latest_predictions(controller.store, partial(views.named, name), run))

    @router.get("/sweeps/{name}/runs/{run}/log", response_class=PlainTextResponse)
    def log(name: str, run: int, tail: Annotated[int | None, Query(ge=0, le=sys.maxsize)] = None) -> str:
        return archive.read_log(controller.store, views.key(name, run), tail)

    @router.get("/sweeps/{name}/runs/{run}/model")
    def model_files(name: str, run: int, step: int | None = None) -> dict[str, int]:
        return archive.model_files(controller.store, views.named(name), run, step)[1]

    @router.get("/sweeps/{name}/runs/{run}/model/{file:path}", response_class=StreamingResponse)
    def model_file(name: str, run: int, file: str, step: int | None = None) -> StreamingResponse:
        folder, files = archive.model_files(controller.store, views.named(name), run, step)
        if file not in files:
            raise NotFoundError(f"The model has no file '{file}'. Its files are: {', '.join(files)}.")
        blocks, size = controller.store.blocks(f"{folder}/{file}"), {"Content-Length": str(files[file])}
        return StreamingResponse(blocks, headers=size, media_type="application/octet-stream")

    @router.get("/sweeps/{name}/runs/{run}/inputs")
    def inputs(name: str, run: int) -> RunInputs:
        return inputs_of(controller.store, controller.definitions.resolved(views.key(name, run)))

    @router.get("/sweeps/{name}/runs/{run}/inputs/{location:path}", response_class=StreamingResponse)
    def input_file(name: str, run: int, location: str) -> StreamingResponse:
        if location not in inputs(name, run).files:
            raise NotFoundError(f"Run {run} has no input '{shortened(location)}'.")
        return StreamingResponse(controller.store.blocks(location), media_type="application/octet-stream")

    return router
