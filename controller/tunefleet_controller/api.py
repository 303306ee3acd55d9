"""The HTTP API. Whoever can submit can run code on the workers, so all but the health check needs the token."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel

from tunefleet_common import archive
from tunefleet_common.cloning import Start
from tunefleet_common.config import RunConfig
from tunefleet_common.errors import NotFoundError
from tunefleet_common.results import FleetView, RunView, SweepView
from tunefleet_common.store import Store
from tunefleet_controller.controls import Controls
from tunefleet_controller.gate import Gate
from tunefleet_controller.refusals import RESPONSES, answer_errors
from tunefleet_controller.scheduler.events import Delete, Resume, Stop
from tunefleet_controller.submissions import Submissions
from tunefleet_controller.uploads import upload_routes
from tunefleet_controller.views import Views

PREFIX = "/api/v1"


class Submission(BaseModel):
    spec: dict[str, Any]
    user: str
    replace: bool = False


class Selection(BaseModel):
    """Runs by their ids, or with null the whole sweep."""

    runs: list[int] | None = None


class CloneRequest(BaseModel):
    set: dict[str, Any] = {}
    start: Start = "fresh"


def create_app(views: Views, submissions: Submissions, controls: Controls, store: Store, token: str) -> FastAPI:
    # The generated documentation pages load scripts from the internet, and would need no token.
    app = FastAPI(title="tunefleet", version=version("tunefleet"), openapi_url=None)
    app.add_middleware(Gate, token=token, open_path=f"{PREFIX}/health", upload_prefix=f"{PREFIX}/uploads/")
    answer_errors(app)
    described_token = Depends(HTTPBearer())  # This puts it in the description. The gate checks it.

    @app.get(f"{PREFIX}/health")
    def health() -> dict[str, str]:
        views.fleet()  # This fails while the controller is not scheduling.
        return {"status": "ok"}

    description = APIRouter()
    description.get("/openapi.json", include_in_schema=False)(app.openapi)
    for router in (
        description,
        _sweep_routes(views, submissions, store),
        _steering_routes(views, controls),
        upload_routes(submissions.uploads),
    ):
        app.include_router(router, prefix=PREFIX, dependencies=[described_token], responses=RESPONSES)
    return app


def _sweep_routes(views: Views, submissions: Submissions, store: Store) -> APIRouter:
    router = APIRouter()

    @router.get("/status")
    def status() -> FleetView:
        return views.fleet()

    @router.post("/sweeps", response_model=SweepView)
    def submit(submission: Submission) -> Response:
        sweep = views.sweep(submissions.submit(submission.spec, submission.user, submission.replace))
        return Response(sweep.to_json(), media_type="application/json")

    @router.get("/sweeps/{name}", response_model=SweepView)
    def sweep(name: str, history: bool = False) -> Response:
        return Response(views.named(name, history).to_json(), media_type="application/json")

    @router.get("/sweeps/{name}/runs/{run}/log", response_class=PlainTextResponse)
    def log(name: str, run: int) -> str:
        return archive.read_log(store, views.named(name), run)

    @router.get("/sweeps/{name}/runs/{run}/model")
    def model_files(name: str, run: int, step: int | None = None) -> list[str]:
        return list(archive.model_files(views.named(name), run, step))

    @router.get("/sweeps/{name}/runs/{run}/model/{file:path}", response_class=FileResponse)
    def model_file(name: str, run: int, file: str, step: int | None = None) -> FileResponse:
        files = archive.model_files(views.named(name), run, step)
        if file not in files:
            raise NotFoundError(f"The model has no file '{file}'. Its files are: {', '.join(files)}.")
        return FileResponse(files[file], media_type="application/octet-stream")

    return router


def _steering_routes(views: Views, controls: Controls) -> APIRouter:
    router = APIRouter()

    @router.post("/sweeps/{name}/stop", status_code=204)
    def stop(name: str, selection: Selection | None = None) -> None:
        controls.order(Stop, name, selection.runs if selection else None)

    @router.post("/sweeps/{name}/resume", status_code=204)
    def resume(name: str, selection: Selection | None = None) -> None:
        controls.order(Resume, name, selection.runs if selection else None)

    @router.post("/sweeps/{name}/delete", status_code=204)
    def delete(name: str, selection: Selection | None = None) -> None:
        controls.order(Delete, name, selection.runs if selection else None)

    @router.get("/sweeps/{name}/runs/{run}/config")
    def config(name: str, run: int) -> RunConfig:
        return controls.config(name, run)

    @router.post("/sweeps/{name}/runs/{run}/clone")
    def clone(name: str, run: int, request: CloneRequest) -> RunView:
        number = controls.clone(name, run, request.set, request.start)
        return views.named(name).run(number)

    return router
