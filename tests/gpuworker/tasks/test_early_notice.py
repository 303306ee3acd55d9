"""When a worker asks for its next task."""

from types import SimpleNamespace

import pytest

from support.fleets import wait_until
from tunefleet_common.protocol.messages import ChunkTask, Holdings, RunKey
from tunefleet_gpuworker.tasks.early_notice import EarlyNotice

RUN = RunKey("sweep", 1)


def notice_before_last_step(ending_seconds, may_report_early=True):
    sent, training = [], SimpleNamespace(global_step=3, ending_seconds=ending_seconds)
    task = ChunkTask.model_construct(lease="lease", run=RUN, may_report_early=may_report_early)
    notice = EarlyNotice(task, SimpleNamespace(report=sent.append), Holdings)
    notice.before_last_step(training)
    return notice, training, sent


def test_a_short_last_step_is_announced_while_it_is_under_way():
    notice, training, sent = notice_before_last_step(0.01)
    (report,) = wait_until(lambda: sent)
    notice.close(training)
    assert (report.is_early, report.step, report.holdings.live) == (True, 4, [(RUN, "lease-step4")])


@pytest.mark.parametrize(("ending_seconds", "is_allowed"), [(3600, True), (None, True), (0, False)])
def test_a_step_that_ends_sooner_than_expected_or_may_not_be_announced_is_not(ending_seconds, is_allowed):
    notice, training, sent = notice_before_last_step(ending_seconds, is_allowed)
    notice.close(training)
    assert sent == [] and training.ending_seconds not in (None, ending_seconds)
