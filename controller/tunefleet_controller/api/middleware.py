"""Stands before the routes. FastAPI reads and parses a whole body before it runs a route's own checks."""

import secrets

from fastapi import HTTPException
from fastapi.security.utils import get_authorization_scheme_param
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunefleet_common.limits import MAX_REQUEST_BYTES, MAX_SPEC_BYTES
from tunefleet_common.protocol import login_tickets
from tunefleet_controller.api.error_responses import refusal

PREFIX = "/api/v1"
_OPEN_PATHS = (f"{PREFIX}/health", "/")
"""The dashboard's page is the same for everyone, and asks the API for all that it shows."""
_TOO_LARGE = (
    f"The request is larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB, and a spec may have "
    f"{MAX_SPEC_BYTES >> 20} MiB. Send rows and functions as uploads."
)


class TokenAndSizeCheck:
    """Refuses a request without the token before any of its body is read, and one that is too large once that shows.

    No cookie is ever taken for the token, and no other origin may send the header, so only our own page can steer.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in _OPEN_PATHS:
            headers = Headers(scope=scope)
            if not self._admits(scope["path"], headers):
                detail = "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
                app = refusal(401, detail, headers={"WWW-Authenticate": "Bearer"})
            elif not scope["path"].startswith(f"{PREFIX}/uploads/"):  # Those have a limit of their own.
                receive = _limited(receive, int(headers.get("content-length", 0)))
        await app(scope, receive, send)

    def _admits(self, path: str, headers: Headers) -> bool:
        scheme, given = get_authorization_scheme_param(headers.get("authorization"))
        has_ticket = path == f"{PREFIX}/login" and login_tickets.is_valid(given, self._token)
        return scheme.lower() == "bearer" and (
            has_ticket or secrets.compare_digest(given.encode(), self._token.encode())
        )


def _limited(receive: Receive, announced: int) -> Receive:
    received = 0

    async def limited() -> Message:
        nonlocal received
        if announced <= MAX_REQUEST_BYTES:
            message = await receive()
            if (received := received + len(message.get("body", b""))) <= MAX_REQUEST_BYTES:
                return message
        raise HTTPException(413, _TOO_LARGE)

    return limited
