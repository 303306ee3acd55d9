"""Slurm and systemd may send SIGTERM to each of a worker's processes, and not only to the supervisor."""

import contextlib

import psutil
import pytest

from support.gates import gated, wait_at
from support.plain import assert_same


@pytest.mark.parametrize("loaders", [0, 1])
def test_sigterm_to_a_worker_and_its_data_loaders_fails_no_run(fleet, spec, expected, tmp_path, loaders):
    spec["args"] = spec["args"] | {"dataloader_num_workers": loaders}
    sweep = fleet.submit(gated(spec | {"chunks": 1}, gate := tmp_path / "gate", 2))
    try:
        wait_at(gate)
        (pid,) = [worker["pid"] for worker in fleet.status()["workers"] if worker["sweep"] == sweep.name]
        training = psutil.Process(pid)
        for process in (training.parent(), training, *training.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
    finally:
        gate.unlink()
    (run,) = fleet.sweep(sweep.wait(timeout=300).name)["runs"]
    assert run["state"] == "completed"
    assert_same(run["model"], run["history"], expected(spec))
