"""A client and a controller of different releases work together, or say which to upgrade."""

import re

import httpx2
import pytest

from support.servers import TOKEN, submit_rows
from tunefleet import Client, FleetError, InputError
from tunefleet.fleet.api import Api
from tunefleet_common.protocol import releases

STATUS = {"workers": [], "sweeps": [{"id": "a-1", "name": "a", "state": "finished"}]}
"""As release 0.1 answers."""
UNKNOWN_KEY = {"detail": "", "faults": [{"path": ["priority"], "message": "unknown key.", "config": None}]}


def controller(release, status, body):
    """A stand-in for a controller of another release, which has one answer."""
    api = Api("http://127.0.0.1:1", TOKEN)
    answer = httpx2.Response(status, json=body, headers={releases.HEADER: release} if release else {})
    api._http = httpx2.Client(base_url=api.url, transport=httpx2.MockTransport(lambda _: answer))
    return api


def test_every_answer_names_the_release(api):
    for answer in (
        api.http.get("/status"),
        api.http.get("/nothing"),
        api.http.get("/status", headers={"Authorization": ""}),
    ):
        assert answer.headers[releases.HEADER] == releases.own()


def test_what_both_releases_know_works():
    assert controller(None, 200, STATUS).status().sweeps[0].priority == "normal"
    assert controller("99.0", 200, STATUS | {"added": 1}).status().sweeps[0].name == "a"


@pytest.mark.parametrize(("status", "detail"), [(404, "Not Found"), (405, "Method Not Allowed")])
def test_an_older_controller_lacks_a_route(status, detail):
    advice = f"runs tunefleet 0.1.0, and this client is {releases.own()}. Upgrade the controller."
    with pytest.raises(FleetError, match=re.escape(advice)):
        controller(None, status, {"detail": detail}).set_priority("a", "high")


def test_an_older_controller_lacks_a_key():
    with pytest.raises(InputError, match=r"priority: unknown key.\n.* Upgrade the controller"):
        controller(None, 400, UNKNOWN_KEY).submit({}, "owner")


def test_an_older_controllers_other_refusals_ask_for_no_upgrade():
    with pytest.raises(InputError, match=r"^There is no such sweep\.$"):
        controller(None, 404, {"detail": "There is no such sweep."}).sweep("b")


def test_a_newer_controller_answers_what_this_client_cannot_read():
    with pytest.raises(FleetError, match=r"sweeps\.0\.state.* Upgrade the client"):
        controller("99.0", 200, {"workers": [], "sweeps": [{"name": "a", "state": "hibernating"}]}).status()


def test_an_older_client_says_so_before_it_judges_a_spec(api, monkeypatch, capsys):
    api.http.get("/status")  # The controller looks its release up at its first request.
    monkeypatch.setattr(releases, "own", lambda: "0.0.1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with pytest.raises(InputError, match="unknown key"):
        Client(api.url, TOKEN).submit({"a_later_key": 1})
    assert "Upgrade the client." in capsys.readouterr().err


def test_a_configuration_has_no_key_that_a_client_of_release_0_1_would_refuse(api, model):
    submit_rows(api, model, "plain").raise_for_status()
    assert api.http.get("/sweeps/plain/runs/1/config").json().keys() == {
        "trainer", "model", "data", "lora", "args", "reference", "teacher", "rewards", "metrics", "trainer_kwargs",
        "trainer_class", "config_class", "devices_per_run", "baseline",
    }  # fmt: skip
