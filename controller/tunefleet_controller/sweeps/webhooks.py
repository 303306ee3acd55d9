"""Tells a sweep's webhook that the sweep has ended, failed or paused. The messages are Slack's `{"text": …}`.

An address is a secret, so no message, warning or log repeats it. The scheduler records what has been delivered, so a
message outlives a restart. It can come twice, if the controller dies between the post and that record.
"""

import html
import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx2
from redis import RedisError

from tunefleet_common.errors import Fault, SpecError, TunefleetError
from tunefleet_common.protocol.views import SweepView, reference_to
from tunefleet_controller.loop import Controller
from tunefleet_controller.scheduler.events import Notified
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import News, Sweep
from tunefleet_controller.views import Views, hindrances

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
PAUSE_SECONDS = 15
"""A shorter pause, such as for a store that missed one request, is no news."""
_TIMEOUT_SECONDS = 10
_LONGEST_WAIT_SECONDS = 300
_CLOSING_SECONDS = 3
_WORTH_A_RETRY = (408, 429)


def _problem_with(variable: str) -> str | None:
    if not (address := os.environ.get(variable, "").strip()):
        return f"the controller has no variable {variable}"
    with suppress(ValueError):
        if (parts := urlsplit(address)).scheme in ("http", "https") and parts.hostname:
            return None
    return f"the controller's variable {variable} holds no address that begins with https:// or http://"


def require_address(variable: str | None) -> None:
    if variable and (problem := _problem_with(variable)):
        fix = "Set it to the webhook's address where the controller starts, and restart the controller."
        raise SpecError([Fault(("notify",), f"{problem}. {fix}")])


def _news_of(fleet: Fleet, sweep: Sweep) -> News | None:
    if fleet.is_active(sweep.id):
        return "paused" if hindrances(fleet, sweep)[0] else None
    states = {run.state for run in fleet.runs[sweep.id].values() if not run.is_baseline}
    if "failed" in states and (sweep.fail_fast or "completed" not in states):
        return "failed"
    return "stopped" if sweep.stopped else "finished"


def message(sweep: SweepView, news: News) -> str:
    """Escaped as Slack asks, so that a name or an error cannot mention a channel or make a link."""
    heading = f"The sweep {sweep.name} of {sweep.owner} {'is' if news in ('paused', 'stopped') else 'has'} {news}."
    if news == "paused":
        return html.escape(f"{heading} {sweep.paused or ''}".strip(), quote=False)
    states = [run.state for run in sweep.ranking() if not run.is_baseline]
    lines = [heading, f"Runs: {', '.join(f'{states.count(state)} {state}' for state in dict.fromkeys(states))}."]
    if sweep.best and (best := sweep.run(sweep.best)).ranked_by is not None:
        label, mean = f" ({best.label})" if best.label else "", "a mean " if best.configuration else ""
        lines += [f"Best: run {best.id}{label}, with {mean}{sweep.metric} {best.ranked_by:.5g}.", sweep.finding or ""]
    lines += sweep.notices
    lines += [f"Run {run.id} failed: {run.error:.500}" for run in sweep.runs if run.error][:1]
    return html.escape("\n".join(filter(None, lines)), quote=False)


@dataclass
class _Delivery:
    news: News
    due_at: float
    tries: int = 0
    thread: threading.Thread | None = None


class Webhooks:
    """Each try has a thread of its own, so that a slow webhook delays neither training nor another webhook."""

    def __init__(self, controller: Controller, views: Views) -> None:
        self._controller, self._views = controller, views
        self.problems: dict[str, str] = {}
        """A warning for users, for each sweep whose message is still being tried. The sweep itself keeps a refusal."""
        self._deliveries: dict[str, _Delivery] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="webhooks", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Gives the last messages a moment. Those that miss it are sent when the controller next starts."""
        self._closing.set()
        self._thread.join()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in filter(None, (each.thread for each in self._deliveries.values())):
            thread.join(max(0, deadline - time.monotonic()))

    def _watch(self) -> None:
        is_last_look = False
        while not is_last_look:
            is_last_look = self._closing.wait(POLL_SECONDS)
            with suppress(TunefleetError):  # The controller is waiting for Redis.
                self._start_due_deliveries()

    def _start_due_deliveries(self) -> None:
        with self._controller.reading() as fleet:
            watched = [
                sweep
                for sweep in fleet.sweeps.values()
                if sweep.notify
                and sweep.purpose == "train"
                and not sweep.deleted
                and sweep.notified in (None, "paused")
            ]
            untold = {
                sweep.id: (str(sweep.notify), news)
                for sweep in watched
                if (news := _news_of(fleet, sweep)) and news != sweep.notified
            }
        for id, delivery in list(self._deliveries.items()):
            if delivery.thread and delivery.thread.is_alive():
                untold.pop(id, None)
            elif id not in untold or untold[id][1] != delivery.news:
                del self._deliveries[id]
                self.problems.pop(id, None)  # The message is outdated, and so is its warning.
        for id, (variable, news) in untold.items():
            delay = PAUSE_SECONDS if news == "paused" else 0
            delivery = self._deliveries.setdefault(id, _Delivery(news, due_at=time.monotonic() + delay))
            if delivery.due_at <= time.monotonic():
                delivery.thread = threading.Thread(target=self._try, args=[id, variable, delivery], daemon=True)
                delivery.thread.start()

    def _try(self, sweep_id: str, variable: str, delivery: _Delivery) -> None:
        with suppress(TunefleetError, RedisError):  # The sweep is gone, or the controller is waiting for Redis.
            text = message(self._views.with_ties(reference_to(sweep_id)), delivery.news)
            problem, is_final = _post(variable, text)
            warning = None
            if problem:
                outlook = "Check its address." if is_final else "The fleet keeps trying."
                warning = f"The webhook in {variable} has not been told, because {problem}. {outlook}"
                if self.problems.get(sweep_id) != warning:
                    log.warning("%s", warning)
                self.problems[sweep_id] = warning
            if is_final:
                self._controller.apply([Notified(sweep_id, delivery.news, refusal=warning)])
                self.problems.pop(sweep_id, None)
        delivery.due_at = time.monotonic() + min(2**delivery.tries, _LONGEST_WAIT_SECONDS)
        delivery.tries += 1


def _post(variable: str, text: str) -> tuple[str | None, bool]:
    """Returns why the message was not taken, or None, and whether another try would change nothing."""
    if problem := _problem_with(variable):
        return problem, False
    try:
        response = httpx2.post(os.environ[variable].strip(), json={"text": text}, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # noqa: BLE001 - Certificates and proxies raise errors of many kinds.
        return f"it cannot be reached ({type(error).__name__})", False
    if response.is_success:
        return None, True
    may_pass = response.is_server_error or response.status_code in _WORTH_A_RETRY
    return f"it answered {response.status_code} {response.reason_phrase}", not may_pass
