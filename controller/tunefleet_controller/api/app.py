"""Builds the FastAPI app, with the routes that submit and steer sweeps.

Whoever can submit can run code on the workers, so every API route but the health check needs the token.
"""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field, PositiveInt

from tunefleet_common.protocol import releases
from tunefleet_common.protocol.messages import Purpose
from tunefleet_common.protocol.views import RunView, SweepView, reference_to
from tunefleet_common.spec.catalog import Catalog
from tunefleet_common.spec.config import RunConfig, Start
from tunefleet_common.spec.data_spec import HubData, Mixture, Upload
from tunefleet_common.spec.policies import Priority
from tunefleet_controller.api.analysis_routes import analysis_routes
from tunefleet_controller.api.error_responses import RESPONSES, answer_errors
from tunefleet_controller.api.housekeeping_routes import housekeeping_routes
from tunefleet_controller.api.middleware import PREFIX, ReleaseHeader, TokenAndSizeCheck
from tunefleet_controller.api.result_routes import result_routes
from tunefleet_controller.loop import Controller
from tunefleet_controller.scheduler.events import Delete, Resume, Score, Stop, UndoStop
from tunefleet_controller.sweeps.confirming import Confirmations
from tunefleet_controller.sweeps.garbage import GarbageCollector
from tunefleet_controller.sweeps.idempotency import Receipt, Receipts, RequestReceipt
from tunefleet_controller.sweeps.run_creation import RunCreator
from tunefleet_controller.sweeps.steering import OrderKind, SteeringRequests
from tunefleet_controller.sweeps.submissions import Submissions
from tunefleet_controller.sweeps.uploads import upload_routes
from tunefleet_controller.views import Views
from tunefleet_dashboard import page


class Submission(BaseModel):
    spec: dict[str, Any]
    user: str
    replace: bool = False
    estimate: bool = False
    """Only time a few steps of each run."""


class Selection(BaseModel):
    """Runs by their ids, or with null the whole sweep."""

    runs: list[int] | None = None


class Resumption(Selection):
    undo_stop: bool = False
    """For the whole sweep: do not resume the runs that were stopped individually."""


class PriorityRequest(BaseModel):
    priority: Priority


class CloneRequest(BaseModel):
    set: dict[str, Any] = {}
    start: Start = "fresh"


class EvaluationRequest(BaseModel):
    runs: Annotated[list[int], Field(min_length=1)]
    data: Upload | HubData | Mixture


class ConfirmRequest(BaseModel):
    top: PositiveInt = 3
    """How many of the best configurations get more seeds."""
    seeds: PositiveInt = 3
    """How many seeds each of them is to have in all."""


def create_app(
    controller: Controller, views: Views, run_creator: RunCreator, collector: GarbageCollector, token: str
) -> FastAPI:
    # The generated documentation pages load scripts from the internet, and would need no token.
    app = FastAPI(title="tunefleet", version=releases.own(), openapi_url=None)
    app.add_middleware(TokenAndSizeCheck, token=token)
    app.add_middleware(ReleaseHeader)
    answer_errors(app)
    described_token = Depends(HTTPBearer())  # Only for the OpenAPI schema. TokenAndSizeCheck checks the token.

    @app.get(f"{PREFIX}/health")
    def health() -> dict[str, str]:
        views.fleet()  # This fails while the controller is not scheduling.
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    def dashboard() -> HTMLResponse:
        # Forbids framing, against clickjacking.
        headers = {"Content-Security-Policy": "frame-ancestors 'none'", "Cache-Control": "no-cache"}
        return HTMLResponse(page.dashboard(), headers=headers)

    basics = APIRouter()
    basics.get("/openapi.json", include_in_schema=False)(app.openapi)

    @basics.post("/login")
    def login() -> dict[str, str]:
        """Takes the ticket of a login link in the token's place, and answers with the token."""
        return {"token": token}

    @basics.get("/fields")
    def fields() -> Catalog:
        """The keys of `args` and `lora` in the fleet's own TRL and PEFT."""
        return run_creator.catalog

    for router in (
        basics,
        result_routes(controller, views),
        analysis_routes(controller, views),
        housekeeping_routes(controller, views, collector),
        _steering_routes(
            views,
            Submissions(controller, run_creator),
            SteeringRequests(controller, views, run_creator),
            Confirmations(controller, views, run_creator),
            Receipts(controller),
        ),
        upload_routes(run_creator.uploads),
    ):
        app.include_router(router, prefix=PREFIX, dependencies=[described_token], responses=RESPONSES)
    return app


def _steering_routes(
    views: Views, submissions: Submissions, steering: SteeringRequests, confirmations: Confirmations, receipts: Receipts
) -> APIRouter:
    router = APIRouter()

    def sweep_response(sweep_id: str) -> Response:
        return Response(views.named(reference_to(sweep_id)).to_json(), media_type="application/json")

    def order(kind: OrderKind, name: str, selection: Selection | None, receipt: Receipt) -> None:
        receipts.once(receipt, lambda: steering.order(kind, name, selection.runs if selection else None, receipt))

    @router.post("/sweeps", response_model=SweepView)
    def submit(submission: Submission, receipt: RequestReceipt) -> Response:
        purpose: Purpose = "estimate" if submission.estimate else "train"
        change = partial(submissions.submit, submission.spec, submission.user, submission.replace, purpose, receipt)
        return sweep_response(receipts.once(receipt, change))

    @router.post("/sweeps/{name}/stop", status_code=204)
    def stop(name: str, receipt: RequestReceipt, selection: Selection | None = None) -> None:
        order(Stop, name, selection, receipt)

    @router.post("/sweeps/{name}/resume", status_code=204)
    def resume(name: str, receipt: RequestReceipt, selection: Resumption | None = None) -> None:
        order(UndoStop if selection and selection.undo_stop else Resume, name, selection, receipt)

    @router.post("/sweeps/{name}/delete", status_code=204)
    def delete(name: str, receipt: RequestReceipt, selection: Selection | None = None) -> None:
        order(Delete, name, selection, receipt)

    @router.post("/sweeps/{name}/score", status_code=204)
    def score(name: str, receipt: RequestReceipt, selection: Selection | None = None) -> None:
        order(Score, name, selection, receipt)

    @router.post("/sweeps/{name}/priority", status_code=204)
    def priority(name: str, request: PriorityRequest, receipt: RequestReceipt) -> None:
        receipts.once(receipt, partial(steering.prioritize, name, request.priority, receipt))

    @router.post("/sweeps/{name}/evaluate", response_model=SweepView)
    def evaluate(name: str, request: EvaluationRequest, receipt: RequestReceipt) -> Response:
        change = partial(steering.evaluate, name, request.runs, request.data, receipt)
        return sweep_response(receipts.once(receipt, change))

    @router.post("/sweeps/{name}/confirm", response_model=SweepView)
    def confirm(name: str, request: ConfirmRequest, receipt: RequestReceipt) -> Response:
        change = partial(confirmations.confirm, name, request.top, request.seeds, receipt)
        return sweep_response(receipts.once(receipt, change))

    @router.get("/sweeps/{name}/runs/{run}/config")
    def config(name: str, run: int) -> RunConfig:
        return steering.config(name, run)

    @router.post("/sweeps/{name}/runs/{run}/clone")
    def clone(name: str, run: int, request: CloneRequest, receipt: RequestReceipt) -> RunView:
        change = partial(steering.clone, name, run, request.set, request.start, receipt)
        sweep_id, _, number = receipts.once(receipt, change).rpartition("/")
        return views.named(reference_to(sweep_id)).run(int(number))

    return router
