"""Stands before the routes. FastAPI reads and parses a whole body before it runs a route's own checks."""

import secrets

from fastapi import HTTPException
from fastapi.security.utils import get_authorization_scheme_param
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunefleet_common.limits import MAX_REQUEST_BYTES, MAX_SPEC_BYTES
from tunefleet_controller.refusals import refusal

_TOO_LARGE = (
    f"The request is larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB, and a spec may have "
    f"{MAX_SPEC_BYTES >> 20} MiB. Send rows and functions as uploads."
)


class Gate:
    """Refuses a request without the token before any of its body is read, and one that is too large once that shows.

    `open_path` needs no token. Bodies under `upload_prefix` are streamed to disk, and have a limit of their own.
    """

    def __init__(self, app: ASGIApp, token: str, open_path: str, upload_prefix: str) -> None:
        self._app, self._token = app, token.encode()
        self._open_path, self._upload_prefix = open_path, upload_prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != self._open_path:
            headers = Headers(scope=scope)
            if not self._has_token(headers):
                detail = "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
                app = refusal(401, detail, headers={"WWW-Authenticate": "Bearer"})
            elif not scope["path"].startswith(self._upload_prefix):
                receive = _limited(receive, int(headers.get("content-length", 0)))
        await app(scope, receive, send)

    def _has_token(self, headers: Headers) -> bool:
        scheme, given = get_authorization_scheme_param(headers.get("authorization"))
        return scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), self._token)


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
