"""Maps each kind of error to an HTTP status and a `detail` that names the cause and the fix."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from redis import RedisError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tunefleet_common.errors import Fault, InputError, NotFoundError, SpecError, TunefleetError, dotted
from tunefleet_common.limits import MAX_FAULTS
from tunefleet_common.spec.size_limits import TOO_DEEP
from tunefleet_common.system.capacity import is_disk_full

log = logging.getLogger(__name__)


class Refusal(BaseModel):
    detail: str
    faults: list[Fault] = []
    """If a spec is wrong, each of its faults."""


RESPONSES: dict[int | str, dict[str, Any]] = {"4XX": {"model": Refusal, "description": "The request is refused"}}


def refusal(status: int, detail: str, headers: Mapping[str, str] | None = None, **more: Any) -> Response:
    # As ASCII, because the message may quote text that UTF-8 cannot hold.
    return Response(json.dumps({"detail": detail, **more}), status, headers, media_type="application/json")


def answer_errors(app: FastAPI) -> None:
    for kind in (TunefleetError, RedisError, OSError):
        app.add_exception_handler(kind, _failed)
    app.exception_handler(RequestValidationError)(_malformed)
    app.exception_handler(HTTPException)(_refused)
    app.exception_handler(ClientDisconnect)(_abandoned)


def _failed(_: Request, error: Exception) -> Response:
    if isinstance(error, SpecError):
        return refusal(400, str(error), faults=[asdict(fault) for fault in error.faults])
    if isinstance(error, InputError):
        return refusal(404 if isinstance(error, NotFoundError) else 400, str(error))
    if is_disk_full(error):
        log.warning("Refused a request, because a disk is full: %s", error)
        fix = "Free some space, as with `tunefleet gc` or `tunefleet delete`, and try again."
        return refusal(507, f"The fleet's disk is full ({error}). {fix}")
    if not isinstance(error, TunefleetError | RedisError):
        raise error
    return refusal(503, str(error))


def _malformed(_: Request, error: RequestValidationError) -> Response:
    """Replaces FastAPI's response, which repeats the input. That input may be huge, or not valid in JSON."""
    problems = "; ".join(f"{dotted(each['loc'])}: {each['msg']}" for each in error.errors()[:MAX_FAULTS])
    return refusal(422, f"The request is malformed: {problems}. See /api/v1/openapi.json.")


def _refused(_: Request, error: HTTPException) -> Response:
    detail = f"The request's body: {TOO_DEEP}" if isinstance(error.__cause__, RecursionError) else error.detail
    return refusal(error.status_code, detail, error.headers)


def _abandoned(*_: object) -> Response:
    return refusal(400, "The request ended before its body did. Send it again.")
