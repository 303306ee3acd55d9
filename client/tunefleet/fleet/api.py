"""A client for the controller's HTTP API. HTTP errors are raised as tunefleet's own exceptions."""

import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2
from pydantic import TypeAdapter, ValidationError

from tunefleet.datafiles.spool import Spooled
from tunefleet.display.transfer_bars import transfer
from tunefleet_common.errors import Fault, FleetError, InputError, NotFoundError, SpecError, excerpt
from tunefleet_common.limits import MAX_NAME_LENGTH
from tunefleet_common.protocol import releases
from tunefleet_common.protocol.housekeeping import GcReport, GcRequest, ListedSweep, SweepFilter
from tunefleet_common.protocol.importance import Importance
from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.protocol.views import FleetView, RunHistory, RunView, SweepView
from tunefleet_common.spec.catalog import Catalog
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.space import Tree
from tunefleet_common.store.run_inputs import RunInputs

_RESTART_SECONDS = 60
_UNKNOWN_ROUTE = ("Not Found", "Method Not Allowed")
"""FastAPI's own words. Whatever a route refuses has a message of ours."""

T = TypeVar("T")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Unreachable(FleetError):
    """The controller does not answer now, but may be restarting."""

    def __init__(self, message: str, maybe_done: bool = True) -> None:
        super().__init__(message)
        self.maybe_done = maybe_done
        """Whether the request may have reached the controller."""


_ERRORS = {400: InputError, 404: NotFoundError, 413: InputError, 422: InputError, 502: Unreachable, 503: Unreachable}


class Api:
    def __init__(
        self,
        url: str,
        token: str,
        *,
        local: bool = False,
        coming_back: Callable[[], object] | None = None,
        timeout: float = 600,
    ) -> None:
        """A request waits for an unreachable controller while `coming_back()` is true, which means a restart."""
        self._coming_back = coming_back
        if not url.startswith(("http://", "https://")):
            raise InputError(f"'{url}' is not the controller's URL. Write it as http://HOST:PORT.")
        self.url, self._is_local = url, local
        self.release: str | None = None
        """The controller's release, once it has answered."""
        self._http = httpx2.Client(
            base_url=f"{url.rstrip('/')}/api/v1",
            headers={"Authorization": f"Bearer {token}"},
            timeout=httpx2.Timeout(timeout, connect=10),
            trust_env=not local,  # A proxy from the environment cannot reach this machine's loopback.
        )

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def _stream(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                self.release = response.headers.get(releases.HEADER, releases.WITHOUT_HEADER)
                if not response.is_success:
                    response.read()
                    raise self._error(response)
                yield response
        except httpx2.TransportError as error:
            message = f"Cannot reach the controller at {self.url} ({error}). Is it running?"
            raise Unreachable(message, maybe_done=not isinstance(error, httpx2.ConnectError)) from None

    def _call(self, method: str, path: str, **options: Any) -> bytes:
        """Sends a request, and retries while the controller may come back. Every request is safe to repeat.

        A POST that may have taken effect is sent again until the controller confirms it, or until the deadline.
        """
        deadline, is_in_doubt = time.monotonic() + _RESTART_SECONDS, False
        while True:
            try:
                with self._stream(method, path, **options) as response:
                    return response.read()
            except Unreachable as error:
                is_in_doubt |= method == "POST" and error.maybe_done
                may_answer = self._coming_back() if self._coming_back else is_in_doubt
                if not may_answer or time.monotonic() > deadline:
                    if is_in_doubt:
                        raise Unreachable(
                            f"{error} The change may have been made, so look before repeating it."
                        ) from None
                    raise
            time.sleep(0.1)

    def _post(self, path: str, body: Tree) -> bytes:
        # A user name that is not valid Unicode can only be sent escaped. The controller then explains the problem.
        content = json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")
        headers = {"Content-Type": "application/json", "Idempotency-Key": secrets.token_hex(16)}
        return self._call("POST", path, content=content, headers=headers)

    def _error(self, response: httpx2.Response) -> Exception:
        is_json = response.content and response.headers.get("content-type") == "application/json"
        body = response.json() if is_json else {}
        detail = str(body.get("detail", f"{self.url} answered {response.status_code} {response.reason_phrase}."))
        if "faults" in body:
            faults = [Fault(tuple(fault["path"]), fault["message"], fault["config"]) for fault in body["faults"]]
            if self.upgrade_advice and any(fault.message.startswith("unknown key") for fault in faults):
                faults.append(Fault((), self.upgrade_advice))
            return SpecError(faults)
        if self.upgrade_advice and body and (detail in _UNKNOWN_ROUTE or response.status_code == 422):
            return FleetError(f"{self.url} does not know this request. {self.upgrade_advice}")
        if response.status_code == 401:
            return InputError(f"{self.url} refused the token. Set TUNEFLEET_TOKEN to the controller's token.")
        return _ERRORS.get(response.status_code, FleetError)(detail)

    @property
    def upgrade_advice(self) -> str | None:
        """Which side to upgrade, if the controller is of another release."""
        return self.release and releases.advice(self.release, self._is_local)

    def _parse(self, kind: type[T], content: bytes) -> T:
        try:
            return _adapter(kind).validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            is_json = first["type"] != "json_invalid"
            fix = (is_json and self.upgrade_advice) or "Is that the address of a tunefleet controller?"
            problem = str(Fault(first["loc"], first["msg"]))
            raise FleetError(f"Cannot read the answer of {self.url} ({problem}). {fix}") from None

    def listing(self, wanted: SweepFilter) -> list[ListedSweep]:
        return self._parse(list[ListedSweep], self._call("GET", "/sweeps", params=wanted.model_dump(exclude_none=True)))

    def collect_garbage(self, request: GcRequest) -> GcReport:
        return self._parse(GcReport, self._post("/gc", request.model_dump()))

    def set_priority(self, name: str, priority: str) -> None:
        self._post(f"{_path(name)}/priority", {"priority": priority})

    def status(self) -> FleetView:
        return self._parse(FleetView, self._call("GET", "/status"))

    def catalog(self) -> Catalog:
        return self._parse(Catalog, self._call("GET", "/fields"))

    def upload(self, contents: Iterable[Spooled]) -> None:
        """Uploads the contents that the fleet does not have yet."""
        missing = [content for content in contents if not self._has(content)]
        with transfer("Uploading", sum(content.size for content in missing)) as counted:
            for content in missing:
                size = {"Content-Length": str(content.size)}
                self._call("PUT", f"/uploads/{content.sha256}", content=counted(content), headers=size)

    def _has(self, content: Spooled) -> bool:
        try:
            self._call("HEAD", f"/uploads/{content.sha256}")
        except NotFoundError:
            return False
        return True

    def submit(self, spec: Tree, user: str, replace: bool = False, estimate: bool = False) -> SweepView:
        body = {"spec": spec, "user": user, "replace": replace, "estimate": estimate}
        return self._parse(SweepView, self._post("/sweeps", body))

    def order(self, verb: str, name: str, runs: list[int] | None) -> None:
        self._post(f"{_path(name)}/{verb}", {"runs": runs})

    def config(self, name: str, run: int) -> RunConfig:
        return self._parse(RunConfig, self._call("GET", f"{_path(name)}/runs/{run}/config"))

    def clone(self, name: str, run: int, changes: Tree, start: str) -> RunView:
        body = {"set": changes, "start": start}
        return self._parse(RunView, self._post(f"{_path(name)}/runs/{run}/clone", body))

    def evaluate(self, name: str, runs: list[int], data: Tree | list[Tree]) -> SweepView:
        return self._parse(SweepView, self._post(f"{_path(name)}/evaluate", {"runs": runs, "data": data}))

    def confirm(self, name: str, top: int, seeds: int) -> SweepView:
        return self._parse(SweepView, self._post(f"{_path(name)}/confirm", {"top": top, "seeds": seeds}))

    def sweep(self, name: str, history: bool = False) -> SweepView:
        return self._parse(SweepView, self._call("GET", _path(name), params={"history": history}))

    def history(self, sweep: SweepView, run: int) -> RunHistory:
        return self._parse(RunHistory, self._call("GET", f"{_path(sweep.reference)}/runs/{run}/history"))

    def predictions(self, sweep: SweepView, run: int) -> Predictions:
        return self._parse(Predictions, self._call("GET", f"{_path(sweep.reference)}/runs/{run}/predictions"))

    def importance(self, name: str) -> Importance:
        return self._parse(Importance, self._call("GET", f"{_path(name)}/importance"))

    def report(self, name: str) -> bytes:
        return self._call("GET", f"{_path(name)}/report")

    def log(self, sweep: SweepView, run: int, tail: int | None = None) -> str:
        params = {} if tail is None else {"tail": tail}
        return self._call("GET", f"{_path(sweep.reference)}/runs/{run}/log", params=params).decode()

    def inputs(self, sweep: SweepView, run: int) -> RunInputs:
        return self._parse(RunInputs, self._call("GET", f"{_path(sweep.reference)}/runs/{run}/inputs"))

    def read_input(self, sweep: SweepView, run: int, location: str) -> Iterator[bytes]:
        with self._stream("GET", f"{_path(sweep.reference)}/runs/{run}/inputs/{quote(location)}") as response:
            yield from response.iter_bytes(1 << 20)

    def model_files(self, name: str, run: int, step: int | None) -> dict[str, int]:
        return json.loads(self._call("GET", f"{_path(name)}/runs/{run}/model", params=_at(step)))

    def read_model_file(self, name: str, run: int, step: int | None, file: str) -> Iterator[bytes]:
        with self._stream("GET", f"{_path(name)}/runs/{run}/model/{quote(file)}", params=_at(step)) as response:
            yield from response.iter_bytes(1 << 20)


def _at(step: int | None) -> dict[str, int]:
    return {} if step is None else {"step": step}


def _path(sweep: str) -> str:
    if "/" in sweep or not sweep.strip("."):
        raise NotFoundError(f"There is no sweep named '{sweep}'. Give a sweep's name, not a path.")
    if not sweep.isprintable() or len(sweep) > 10 * MAX_NAME_LENGTH:  # Each `--replace` can add to a name.
        raise NotFoundError(f"There is no sweep named {excerpt(sweep)}. `tunefleet status` lists them.")
    return f"/sweeps/{quote(sweep, safe='')}"
