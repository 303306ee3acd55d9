"""The routes that the page reads to explain a ranking: what mattered, and each run's answers.

Both work on a copy of the sweep's view, so the scheduler does not wait for them.
"""

from functools import partial

from fastapi import APIRouter, Response

from tunefleet_common.protocol.importance import Importance
from tunefleet_common.statistics.importance import importance_of
from tunefleet_common.store.archive import latest_predictions
from tunefleet_controller.loop import Controller
from tunefleet_controller.views import Views
from tunefleet_dashboard.answers import Answers, answers_of


def analysis_routes(controller: Controller, views: Views) -> APIRouter:
    router = APIRouter()

    @router.get("/sweeps/{name}/importance")
    def importance(name: str) -> Importance:
        return importance_of(views.with_ties(name))

    @router.get("/sweeps/{name}/runs/{run}/answers", response_model=Answers)
    def answers(name: str, run: int) -> Response:
        predictions = latest_predictions(controller.store, partial(views.named, name), run)
        return Response(answers_of(predictions).model_dump_json(), media_type="application/json")

    return router
