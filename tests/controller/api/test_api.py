"""The HTTP API, with requests that the client would not send."""

import errno
import socket
from collections import Counter
from contextlib import suppress
from unittest import SkipTest
from urllib.parse import quote

import httpx2
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis.errors import Unsatisfiable

from support.fleets import wait_until
from support.servers import ROWS, SHA256, TOKEN, running_controller, submit_rows
from tunefleet_common import limits
from tunefleet_common.protocol import login_tickets
from tunefleet_common.store import layout


@pytest.fixture(scope="module")
def api(tmp_path_factory, fields, model):
    with running_controller(tmp_path_factory.mktemp("api"), fields) as api:
        api.model = model
        submit(api, "target").raise_for_status()
        yield api


def submit(api, name, **more):
    return submit_rows(api, api.model, name, **more)


def test_generated_requests_get_no_server_error(api):
    """Each is sent as it was made, and again with the name of a sweep that exists."""
    schema, answers = schemathesis.openapi.from_dict(api.http.get("/openapi.json").json()), Counter()

    def send(case):
        made = dict(case.path_parameters or {})
        for known in ({}, {"name": "target"}, {"name": "target", "run": 1}):
            if known.keys() <= made.keys():
                case.path_parameters = made | known
                response = case.call(base_url=api.url, headers={"Authorization": f"Bearer {TOKEN}"})
                answers[response.status_code] += 1
                assert response.status_code < 500, response.text

    for operation in schema.get_all_operations():
        api.http.post("/sweeps/target/delete")
        submit(api, "target").raise_for_status()
        for mode in schemathesis.GenerationMode:
            checked = given(operation.ok().as_strategy(generation_mode=mode))(send)
            with suppress(SkipTest, Unsatisfiable):  # No wrong request can be made of one that takes nothing.
                settings(max_examples=12, suppress_health_check=list(HealthCheck))(checked)()
    assert min(answers[status] for status in (200, 204, 400, 404, 422)) > 0


def test_every_route_but_the_health_check_needs_the_token(api):
    paths = api.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if not path.endswith("/health")]
    assert len(routes) >= 8
    with httpx2.Client(base_url=api.url, trust_env=False) as http:
        assert http.get("/api/v1/health").status_code == 200
        for method, path in [*routes, ("get", "/api/v1/openapi.json")]:
            address = path.format_map({"name": "a", "run": 1, "file": "f", "location": "l", "sha256": "0"})
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                assert http.request(method, address, headers=headers).status_code == 401, (method, path)


def test_a_links_ticket_only_logs_in_and_expires(api, monkeypatch):
    def status(path, token=TOKEN):
        ticket = login_tickets.login_link(api.url, token).partition("#login=")[2]
        return api.http.post(path, headers={"Authorization": f"Bearer {ticket}"}).status_code

    assert TOKEN not in login_tickets.login_link(api.url, TOKEN)
    assert [status("/login"), status("/sweeps/target/stop"), status("/login", "another")] == [200, 401, 401]
    monkeypatch.setattr(login_tickets, "_VALID_SECONDS", -1)
    assert status("/login") == 401


def begin(api, line, size, token=TOKEN):
    """A connection on which a request's head has been sent, and none of its body."""
    connection = socket.create_connection(("127.0.0.1", httpx2.URL(api.url).port), timeout=30)
    headers = f"Host: here\r\nAuthorization: Bearer {token}\r\nContent-Type: application/json\r\nContent-Length: {size}"
    connection.sendall(f"{line} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    return connection


@pytest.mark.parametrize(
    ("line", "size", "token", "status"),
    [
        ("POST /api/v1/sweeps", 100, "wrong", 401),
        ("POST /api/v1/sweeps", limits.MAX_REQUEST_BYTES + 1, TOKEN, 413),
        (f"PUT /api/v1/uploads/{'0' * 64}", limits.MAX_UPLOAD_BYTES + 1, TOKEN, 400),
    ],
    ids=["no token", "a large request", "a large upload"],
)
def test_a_refusal_does_not_wait_for_the_body(api, line, size, token, status):
    with begin(api, line, size, token) as connection:
        assert connection.recv(12) == f"HTTP/1.1 {status}".encode()


def test_a_body_of_unknown_length_is_held_to_the_limit(api):
    blocks = (b" " * (1 << 20) for _ in range((limits.MAX_REQUEST_BYTES >> 20) + 1))
    assert api.http.post("/sweeps", content=blocks, headers={"Content-Type": "application/json"}).status_code == 413


def test_an_upload_that_is_cut_off_or_wrong_leaves_nothing(api):
    folder = api.store.workspace / "uploads"
    with begin(api, f"PUT /api/v1/uploads/{'1' * 64}", 1000) as connection:
        connection.sendall(b"half")
        wait_until(lambda: list(folder.glob(".partial-*")))
    wait_until(lambda: not list(folder.glob(".partial-*")))
    assert "Send it again" in api.http.put(f"/uploads/{'1' * 64}", content=ROWS).json()["detail"]
    assert [path.name for path in folder.iterdir()] == [SHA256]


def test_a_full_disk_refuses_a_sweep_and_changes_nothing(api, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = set(api.store.workspace.rglob("*"))
    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    response = submit(api, "no room")
    assert (response.status_code, "disk is full" in response.json()["detail"]) == (507, True)
    assert (api.http.get("/sweeps/no room").status_code, set(api.store.workspace.rglob("*"))) == (404, before)


@pytest.mark.parametrize("name", ["../up", "/abs", "..", "a\nb", "a\0", "-rf"])
def test_a_name_that_could_be_a_path_or_an_option_is_refused(api, name):
    assert submit(api, name).status_code == 400


@pytest.mark.parametrize("name", ["a..\\..\\b", "%2e%2e%2f", "x; rm -rf $HOME", "日本語", "a?b#c"])
def test_any_other_name_stays_text_and_within_the_store(api, name):
    folder = api.store.workspace / layout.sweep(submit(api, name).json()["id"])
    assert (folder.resolve().parent, folder.name.isascii()) == (api.store.workspace.resolve() / "sweeps", True)
    assert api.http.get(f"/sweeps/{quote(name, safe='')}").json()["name"] == name


def test_paths_in_requests_cannot_leave_the_store(api):
    outside = {"train": {"upload": "../../token", "name": "rows"}}
    assert "data.train.upload" in submit(api, "outside", data=outside).json()["detail"]
    assert api.http.put("/uploads/..%2f..%2ftoken", content=ROWS).status_code in (404, 422)
    submit(api, "inside").raise_for_status()
    assert api.http.get("/sweeps/inside/runs/1/model/..%2f..%2f..%2fspec.json").status_code == 404


def test_a_sweep_cannot_grow_past_the_limit_of_runs(api, monkeypatch):
    monkeypatch.setattr("tunefleet_controller.sweeps.run_creation.MAX_RUNS", 2)
    submit(api, "growing").raise_for_status()
    answers = [api.http.post("/sweeps/growing/runs/1/clone", json={}) for _ in range(2)]
    assert [answer.status_code for answer in answers] == [200, 400]
    assert "would have 3 runs" in answers[1].json()["detail"]
