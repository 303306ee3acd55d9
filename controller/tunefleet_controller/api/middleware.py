"""Checks the token and the body's size before FastAPI parses a request, and names the release in each response.

A route's own checks would come too late, because FastAPI reads and parses the whole body first.
"""

import secrets

from fastapi import HTTPException
from fastapi.security.utils import get_authorization_scheme_param
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunefleet_common.limits import MAX_REQUEST_BYTES, MAX_SPEC_BYTES
from tunefleet_common.protocol import login_tickets, releases
from tunefleet_controller.api.error_responses import refusal

PREFIX = "/api/v1"
_OPEN_PATHS = (f"{PREFIX}/health", "/")
"""Paths that need no token. The dashboard's page holds no data, and gets everything from the API."""
_TOO_LARGE = (
    f"The request is larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB, and a spec may have "
    f"{MAX_SPEC_BYTES >> 20} MiB. Send rows and functions as uploads."
)


class TokenAndSizeCheck:
    """Refuses a request without the token before its body is read, and a large request once it passes the limit.

    The token is never read from a cookie, and no other origin may send the header. So of all web pages, only the
    dashboard can control the fleet.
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
            elif not scope["path"].startswith(f"{PREFIX}/uploads/"):  # Uploads have their own limit.
                receive = _limited(receive, int(headers.get("content-length", 0)))
        await app(scope, receive, send)

    def _admits(self, path: str, headers: Headers) -> bool:
        scheme, given = get_authorization_scheme_param(headers.get("authorization"))
        has_ticket = path == f"{PREFIX}/login" and login_tickets.is_valid(given, self._token)
        return scheme.lower() == "bearer" and (
            has_ticket or secrets.compare_digest(given.encode(), self._token.encode())
        )


class ReleaseHeader:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._release = app, releases.own()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append(releases.HEADER, self._release)
            await send(message)

        await self._app(scope, receive, with_header)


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
