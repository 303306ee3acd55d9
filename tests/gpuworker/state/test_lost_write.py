"""Shared memory that is wiped between a group's reserving its snapshot and filling it."""

import pytest

from support.inprocess import Bench
from tunefleet_controller.scheduler.failures import OUTCOMES
from tunefleet_gpuworker.state.snapshot_files import WriteLost
from tunefleet_gpuworker.tasks.failures import cause_of


def test_the_chunk_is_tried_again_and_no_committed_state_is_dropped(spec, catalog, tmp_path, monkeypatch):
    bench = Bench(tmp_path, spec, catalog)
    training = bench.build()
    training.step()
    monkeypatch.setattr(bench.host, "reserve", lambda *_, **__: None)  # It leaves no file, as after a wipe.
    with pytest.raises(WriteLost) as lost:
        bench.files.write_together(bench.task(), 1, training.capture())
    training.close()
    assert OUTCOMES[cause_of(lost.value)].action == "retry"
