"""Works out each sweep's ties on a thread of its own, off the scheduling path, and keeps them until a score changes."""

import logging
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

from pydantic import ValidationError

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.views import RunView, SweepView
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.statistics.judging import judge, judge_evaluation
from tunefleet_common.statistics.measurements import Measurement, measure, without_rows
from tunefleet_common.statistics.verdicts import Basis, Verdict
from tunefleet_common.store import layout
from tunefleet_common.store.archive import read_predictions
from tunefleet_controller.loop import Controller

log = logging.getLogger(__name__)

_WAIT_SECONDS = 2
"""How long after the work has begun a request still waits for it."""
_RETRY_SECONDS = 3


@dataclass
class _Case:
    """What is known about one sweep's ties. Only the thread `work` writes the results."""

    verdict: Verdict | None = None
    measurements: dict[str, Measurement] = field(default_factory=dict)
    """By the location of the predictions. Kept while the sweep is active, so that each file is read once."""
    problem: str | None = None
    """Why the last attempt failed."""
    work: threading.Thread | None = None
    began_at: float = 0


class Ties:
    def __init__(self, controller: Controller) -> None:
        self._controller, self._store = controller, controller.store
        self._cases: defaultdict[str, _Case] = defaultdict(_Case)
        self._lock = threading.Lock()

    def mark(self, sweep: SweepView, seconds: float | None = None) -> None:
        """Fills in the ties, or sets `intervals_pending` if they are not known within `seconds`.

        By default the wait is short, and for an active sweep whose ties have been shown before there is none.
        Never call this within `Controller.reading`.
        """
        case, basis = self._settled(sweep, seconds)
        if case.problem:
            sweep.interval_notes = [case.problem]
        elif case.verdict:
            case.verdict.apply(sweep, basis)
        else:
            sweep.intervals_pending = True

    def verdict(self, sweep: SweepView, seconds: float) -> Verdict:
        """Raises OSError if the verdict is not known within `seconds`."""
        case, basis = self._settled(sweep, seconds)
        if (verdict := case.verdict) is None or verdict.basis != basis:
            raise OSError(case.problem or f"Reading the eval rows' results takes more than {seconds:g} s.")
        return verdict

    def problem(self, sweep_id: str) -> str | None:
        """Why the last attempt at the sweep's ties failed, if it did."""
        case = self._cases.get(sweep_id)
        return case.problem if case else None

    def forget(self, sweep_id: str) -> None:
        """For a deleted sweep, or one whose predictions have been added to."""
        with self._lock:
            self._cases.pop(sweep_id, None)

    def _settled(self, sweep: SweepView, seconds: float | None) -> tuple[_Case, Basis]:
        basis, deadline = Basis.of(sweep), time.monotonic() + (seconds or 0)
        with self._lock:
            case = self._cases[sweep.id]
        for _ in range(2):  # The work that is under way may be on an earlier state of the sweep.
            if case.verdict and case.verdict.basis == basis:
                break
            work = self._start(case, sweep)
            if seconds is None and not (sweep.active and case.verdict):
                deadline = case.began_at + _WAIT_SECONDS
            work.join(max(0, deadline - time.monotonic()))
        return case, basis

    def _start(self, case: _Case, sweep: SweepView) -> threading.Thread:
        with self._lock:
            rests = case.problem and time.monotonic() < case.began_at + _RETRY_SECONDS
            if case.work is None or not (case.work.is_alive() or rests):
                # The caller goes on to change its view, but nothing that the ties are worked out from.
                case.work = threading.Thread(target=self._work, args=[case, sweep], name="ties", daemon=True)
                case.began_at = time.monotonic()
                case.work.start()
            return case.work

    def _work(self, case: _Case, sweep: SweepView) -> None:
        try:
            stored = None if case.verdict or sweep.active else self._stored_verdict(sweep)
            case.verdict, case.problem = stored or self._judge(case, sweep), None
        except Exception as error:  # A store's library may raise anything.
            if case.problem is None:
                log.warning("Cannot work out the ties of %s", sweep.name, exc_info=True)
            case.verdict, case.problem = None, f"The intervals cannot be worked out now: {error!s:.300}"

    def _stored_verdict(self, sweep: SweepView) -> Verdict | None:
        """Spares a controller that has just started from reading the predictions of all the sweeps that have ended."""
        try:
            stored = SweepView.model_validate_json(self._store.find(layout.summary(sweep.id)) or b"")
        except ValidationError:
            return None
        is_whole = stored.compared_metric is not None and not stored.intervals_pending
        return Verdict.shown_in(stored) if is_whole and Basis.of(stored) == Basis.of(sweep) else None

    def _judge(self, case: _Case, sweep: SweepView) -> Verdict:
        with self._controller.reading() as fleet:
            is_evaluation = fleet.sweeps[sweep.id].purpose == "evaluate"
        measured: dict[str, Measurement] = {}

        def measure_run(run: RunView) -> Measurement | None:
            config = self._controller.definitions.runs[RunKey(sweep.id, run.id)].config
            if run.predictions is None:
                return without_rows(sweep.metric, config)
            known = measured.get(run.predictions) or case.measurements.get(run.predictions)
            if measurement := known or self._measure(run.predictions, sweep.metric, config):
                measured[run.predictions] = measurement
            return measurement

        verdict = (judge_evaluation if is_evaluation else judge)(sweep, measure_run)
        case.measurements = measured if sweep.active else {}
        return verdict

    def _measure(self, location: str, objective: str, config: RunConfig) -> Measurement | None:
        try:
            predictions = read_predictions(self._store, location)
        except ValidationError:
            log.warning("%s is damaged, so its run has no interval", self._store.url_of(location))
            return None
        return measure(predictions, objective, config) if predictions else None
