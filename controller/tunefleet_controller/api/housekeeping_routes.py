"""The API's routes that list the sweeps with their costs, and that free space."""

from typing import Annotated

from fastapi import APIRouter, Query

from tunefleet_common.protocol.housekeeping import GcReport, GcRequest, ListedSweep, SweepFilter
from tunefleet_common.store.listing import list_sweeps
from tunefleet_controller.loop import Controller
from tunefleet_controller.sweeps.garbage import GarbageCollector
from tunefleet_controller.views import Views


def housekeeping_routes(controller: Controller, views: Views, collector: GarbageCollector) -> APIRouter:
    router = APIRouter()

    @router.get("/sweeps")
    def sweeps(wanted: Annotated[SweepFilter, Query()]) -> list[ListedSweep]:
        return list_sweeps(controller.store, (views.sweep(each.id) for each in views.fleet().sweeps), wanted)

    @router.post("/gc")
    def collect_garbage(request: GcRequest) -> GcReport:
        return collector.collect(request)

    return router
