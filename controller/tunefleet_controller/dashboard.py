"""Serves the dashboard: one page, and the chart library."""

from fastapi import APIRouter
from fastapi.responses import FileResponse, HTMLResponse

from tunefleet_common import pages


def dashboard_routes() -> APIRouter:
    router = APIRouter()

    @router.get("/")
    def page() -> HTMLResponse:
        # In another site's frame, the page's buttons could be put under that site's own.
        headers = {"Content-Security-Policy": "frame-ancestors 'none'", "Cache-Control": "no-cache"}
        return HTMLResponse(pages.dashboard(), headers=headers)

    @router.get("/plotly.js")
    def library() -> FileResponse:
        return FileResponse(pages.plotly_path(), headers={"Cache-Control": "max-age=86400"})

    return router
