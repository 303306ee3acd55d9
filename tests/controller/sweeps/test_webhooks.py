"""A sweep's webhook hears once that the sweep has ended, failed or paused."""

from contextlib import closing
from unittest import mock

import pytest

from support.fleets import wait_until
from support.played import PlayedSweep
from support.servers import pretend_to_train, submit_rows
from support.webhook import SECRET, listening
from tunefleet import choice
from tunefleet_common.protocol import messages as m
from tunefleet_common.store import layout
from tunefleet_controller.sweeps import webhooks

SPEC = {"notify": "TEAM_WEBHOOK", "objective": {"loss": "min"}, "args": {"seed": choice(1, 2)}}


@pytest.fixture
def hook(monkeypatch):
    with listening() as heard:
        monkeypatch.setenv("TEAM_WEBHOOK", heard.address)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield heard


@pytest.fixture
def notifier(api, hook, monkeypatch):
    monkeypatch.setattr(webhooks, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(webhooks, "PAUSE_SECONDS", 0)
    with closing(webhooks.Webhooks(api.controller, api.views)) as notifier:
        monkeypatch.setattr(api.views, "followers", [notifier])
        yield notifier


def train(api):
    pretend_to_train(api, lambda key: [m.Row(step=4, at=1, values={"loss": 3 - key.run})])


def notified(api, sweep):
    with api.controller.reading() as fleet:
        return fleet.sweeps[sweep.id].notified


def test_each_end_is_told_once_and_users_text_stays_text(api, model, hook, notifier):
    sweep = PlayedSweep(api, model, "<!channel> & co", **SPEC)
    train(api)
    wait_until(lambda: notified(api, sweep))
    assert hook.texts[0].splitlines()[:3] == [
        "The sweep &lt;!channel&gt; &amp; co of owner has finished.",
        "Runs: 2 completed.",
        "Best: run 2 (seed=2), with loss 1.",
    ]
    api.http.post(f"/sweeps/.{sweep.id}/delete", json={"runs": [1]}).raise_for_status()
    api.http.post(f"/sweeps/.{sweep.id}/priority", json={"priority": "low"}).raise_for_status()
    webhooks.Webhooks(api.controller, api.views).close()  # As a controller that has been restarted.
    assert len(hook.texts) == 1
    api.http.post(f"/sweeps/.{sweep.id}/runs/2/clone", json={"set": {"args.seed": 3}}).raise_for_status()
    api.http.post(f"/sweeps/.{sweep.id}/stop").raise_for_status()
    assert wait_until(lambda: hook.texts[1:])[0].splitlines()[:2] == [
        "The sweep &lt;!channel&gt; &amp; co of owner is stopped.",
        "Runs: 1 completed, 1 stopped.",
    ]


def test_a_failure_is_told_with_its_error(api, model, hook, notifier):
    sweep = PlayedSweep(api, model, **SPEC | {"fail_fast": True})
    sweep.report(1, m.ChunkFailed, cause="exception", message="ZeroDivisionError in rewards.py")
    sweep.report(2, m.ChunkDone)
    (text,) = wait_until(lambda: hook.texts)
    assert text.startswith("The sweep played of owner has failed.")
    assert "Run 1 failed: ZeroDivisionError in rewards.py" in text


def test_a_pause_is_told_with_its_cause(api, model, hook, notifier):
    sweep = PlayedSweep(api, model, **SPEC | {"args": {}})
    sweep.report(1, m.ChunkFailed, cause="disk", message="The disk is full.")
    wait_until(lambda: notified(api, sweep) == "paused")
    (text,) = hook.texts
    assert text.startswith("The sweep played of owner is paused. The disk is full.")


def test_a_webhook_that_is_down_is_tried_again_and_delays_nothing(api, model, hook, notifier, caplog):
    hook.answering.clear()
    hook.statuses.append(503)
    first = PlayedSweep(api, model, "first", **SPEC)
    train(api)
    wait_until(lambda: hook.texts)
    second = PlayedSweep(api, model, "second", **SPEC)
    train(api)
    wait_until(lambda: len(hook.texts) == 2)
    assert second.states == ["completed"] * 2
    hook.answering.set()
    wait_until(lambda: notified(api, first) and notified(api, second))
    assert len(hook.texts) == 3
    assert notifier.problems == {}
    assert "answered 503" in caplog.text and SECRET not in caplog.text


def test_a_warning_goes_with_the_message_that_it_was_about(api, model, hook, notifier, monkeypatch):
    monkeypatch.setattr(webhooks.httpx2, "post", mock.Mock(side_effect=FileNotFoundError("no certificates")))
    sweep = PlayedSweep(api, model, **SPEC)
    train(api)
    assert "cannot be reached (FileNotFoundError)" in wait_until(lambda: notifier.problems.get(sweep.id))
    PlayedSweep(api, model, **SPEC | {"notify": None})
    wait_until(lambda: not notifier.problems)


def test_a_webhook_that_refuses_is_not_tried_again_and_the_sweep_says_so(api, model, hook, notifier):
    hook.statuses.append(404)
    sweep = PlayedSweep(api, model, **SPEC)
    train(api)
    wait_until(lambda: notified(api, sweep))
    shown = api.http.get("/sweeps/played").text
    assert "The webhook in TEAM_WEBHOOK has not been told, because it answered 404 Not Found." in shown
    assert SECRET not in shown + api.store.read(layout.spec(sweep.id)).decode()
    assert len(hook.texts) == 1
    api.http.post(f"/sweeps/.{sweep.id}/runs/2/clone", json={"set": {"args.seed": 3}}).raise_for_status()
    api.http.post(f"/sweeps/.{sweep.id}/stop").raise_for_status()
    wait_until(lambda: notified(api, sweep) == "stopped")
    assert "has not been told" not in api.http.get("/sweeps/played").text


@pytest.mark.parametrize(
    ("written", "value", "cause"),
    [
        ("NO_SUCH_WEBHOOK", "", "the controller has no variable NO_SUCH_WEBHOOK"),
        ("OTHER_WEBHOOK", f"hooks.example/{SECRET}", "OTHER_WEBHOOK holds no address that begins with https://"),
        (f"https://hooks.example/{SECRET}", "", "give the name of the controller's variable"),
        ({"url": f"https://hooks.example/{SECRET}"}, "", "give the name of the controller's variable"),
    ],
)
def test_a_spec_is_refused_unless_it_names_a_variable_with_an_address(api, model, monkeypatch, written, value, cause):
    monkeypatch.setenv("OTHER_WEBHOOK", value)
    answer = submit_rows(api, model, "refused", notify=written)
    assert answer.status_code == 400
    assert cause in answer.text and SECRET not in answer.text
