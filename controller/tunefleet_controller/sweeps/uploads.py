"""Receives clients' rows and functions, and keeps each upload under its hash for as long as a sweep names it."""

import hashlib
from collections.abc import AsyncIterator, Collection
from contextlib import ExitStack
from typing import Annotated, Any

from fastapi import APIRouter, Header, Path, Request, Response
from fastapi.concurrency import run_in_threadpool

from tunefleet_common.errors import InputError
from tunefleet_common.limits import MAX_UPLOAD_BYTES
from tunefleet_common.store import Store, layout
from tunefleet_common.system.capacity import require_room
from tunefleet_common.system.files import remove_abandoned

Sha256 = Annotated[str, Path(pattern=r"^[0-9a-f]{64}$")]

_OFFER_SECONDS = 24 * 3600
"""How long an upload is kept before any spec names it."""


def _offer_key(sha256: str) -> str:
    return f"tunefleet:offered:{sha256}"


def _require_within_limit(size: int) -> None:
    if size > MAX_UPLOAD_BYTES:
        raise InputError(
            f"The upload is larger than the limit of {MAX_UPLOAD_BYTES >> 30} GiB. Use fewer rows, or a Hub data set."
        )


class Uploads:
    def __init__(self, store: Store, redis: Any) -> None:
        self._store, self._redis = store, redis

    def offer(self, sha256: str) -> bool:
        """Returns whether the upload exists, and protects it from cleanup while it waits for a spec."""
        self._redis.set(_offer_key(sha256), 1, ex=_OFFER_SECONDS)
        return self._store.exists(layout.upload(sha256))

    async def receive(self, sha256: str, size: int, blocks: AsyncIterator[bytes]) -> None:
        """Stores an upload. `size` is the size that the client announced, or 0 if unknown."""
        _require_within_limit(size)
        require_room(self._store.workspace, size)
        await run_in_threadpool(self.offer, sha256)
        checksum = hashlib.sha256()
        with ExitStack() as stack:
            with stack.enter_context(self._store.writing(layout.upload(sha256))).open("wb") as file:
                async for block in blocks:
                    _require_within_limit(file.tell() + len(block))
                    checksum.update(block)
                    file.write(block)
            if checksum.hexdigest() != sha256:
                raise InputError(f"The upload's SHA-256 is {checksum.hexdigest()}, not {sha256}. Send it again.")
            await run_in_threadpool(stack.close)  # Storing is slow, and must not block other requests.

    def claim(self, hashes: Collection[str]) -> None:
        """Ends the protection of `offer`. From now on, the uploads stay only for as long as a sweep names them."""
        if hashes:
            self._redis.delete(*map(_offer_key, hashes))

    def keep_only(self, named: Collection[str]) -> None:
        remove_abandoned(self._store.workspace / layout.UPLOADS)
        for name in self._store.names(layout.UPLOADS):
            if not name.startswith(".") and name not in named and not self._redis.exists(_offer_key(name)):
                self._store.remove(layout.upload(name))


def upload_routes(uploads: Uploads) -> APIRouter:
    router = APIRouter()

    @router.head("/uploads/{sha256}")
    def has_upload(sha256: Sha256) -> Response:
        return Response(status_code=200 if uploads.offer(sha256) else 404)

    @router.put("/uploads/{sha256}", status_code=204)
    async def upload(
        sha256: Sha256, request: Request, content_length: Annotated[int, Header(include_in_schema=False)] = 0
    ) -> None:
        await uploads.receive(sha256, content_length, request.stream())

    return router
