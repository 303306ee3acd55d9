"""Runs that fail in each way, on a fleet with as little shared memory as Docker gives, and a small disk."""

import gc
import os
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import cases, hub, tiny
from support.fleets import Fleet, wait_until
from support.gates import at_each_step, gated, wait_at
from support.plain import assert_same
from tunefleet import choice
from tunefleet_common.limits import MAX_LOG_BYTES

STALL_SECONDS = 5


def mount(stack, folder, size):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]).returncode == 0:
        stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
    return folder


def needs_own_file_system(folder):
    if not folder.is_mount():
        pytest.skip("needs the right to mount, as in: unshare --map-root-user --mount make test")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, fields, model):
    root = tmp_path_factory.mktemp("cramped")
    large = shutil.copytree(model, root / "large")
    save_file(load_file(large / "model.safetensors") | {"unused": torch.zeros(10 << 20)}, large / "model.safetensors")
    with ExitStack() as stack:
        fleet = Fleet(
            mount(stack, root / "home", "512m"),
            fields,
            shm=mount(stack, root / "shm", "64m"),
            TUNEFLEET_STALL_SECONDS=str(STALL_SECONDS),
            HF_ENDPOINT=stack.enter_context(hub.serving({"team/large": large}, seconds_per_mib=0.17)),
            HF_HOME=str(root / "hf"),
            HF_TOKEN=hub.TOKEN,
            NO_PROXY="127.0.0.1",
        )
        stack.callback(fleet.close)
        yield fleet.start()


def beside_a_sound_run(fleet, spec, expected, action):
    """Trains two runs in turn, the second of which calls `action(step)` at each step, and returns the second."""

    def act(args, step):
        """A crash also costs the chunk whose snapshot is still being written, so this waits for that."""
        from tunefleet_gpuworker.tasks.reporter import Reporter

        next(each for each in gc.get_objects() if type(each) is Reporter).flush()
        action(step)

    hook = at_each_step(act)
    sound, other = fleet.train(spec | {"chunks": 3, "configs": [{}, {"trainer_kwargs": hook}]})["runs"]
    assert sound["retries"] == 0
    assert_same(sound["model"], sound["history"], expected(spec))
    if other["state"] == "completed":
        assert_same(other["model"], other["history"], expected(spec))
    return other | {"log": fleet.client().sweep(spec["name"]).runs[2].logs()}


def test_a_run_that_lacks_memory_gets_its_worker_to_itself(fleet, spec, expected):
    def needs_all(step):
        if step in (2, 6, 10) and sum(type(each).__name__ == "Sft" for each in gc.get_objects()) > 1:
            torch.empty(1 << 50)

    run = beside_a_sound_run(fleet, spec, expected, needs_all)
    assert (run["state"], run["retries"]) == ("completed", 1)


def test_a_run_that_never_fits_fails_with_the_sizes_and_what_to_change(fleet, spec, expected, tmp_path):
    def too_large(step):
        (tmp_path / f"pid{os.getpid()}").touch()
        torch.empty(1 << 50)

    run = beside_a_sound_run(fleet, spec, expected, too_large)
    assert (run["state"], len(list(tmp_path.glob("pid*")))) == ("failed", 3)
    for part in (
        "Out of memory",
        "The weights take",
        "A batch has 4 rows of up to",
        "lower args.per_device_train_batch_size",
        "devices_per_run and args.fsdp",
    ):
        assert part in run["error"]


def test_a_cuda_fault_gets_a_fresh_process(fleet, spec, expected, tmp_path):
    def poisoned(step):
        if step == 6 and not list(tmp_path.glob("pid*")):
            (tmp_path / f"pid{os.getpid()}").touch()
        if (tmp_path / f"pid{os.getpid()}").exists():
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    run = beside_a_sound_run(fleet, spec, expected, poisoned)
    assert (run["state"], run["retries"]) == ("completed", 1)


def test_a_run_that_keeps_killing_its_process_fails_alone(fleet, spec, expected):
    run = beside_a_sound_run(fleet, spec, expected, lambda step: step == 6 and os.kill(os.getpid(), signal.SIGSEGV))
    assert (run["state"], run["retries"], run["step"]) == ("failed", 7, 4)
    assert "Gave up after 8 tries. Its training process died" in run["error"]
    assert "Segmentation fault" in run["log"]


def test_a_hung_function_is_killed_with_its_stack_in_the_log_and_a_log_keeps_to_its_limit(fleet, spec, expected):
    def waits_for_ever(step):
        for _ in range(MAX_LOG_BYTES >> 20 if step == 5 else 0):
            print("x" * (1 << 20))
        while step == 6:
            print("still waiting " * 1000)
            time.sleep(0.01)

    run = beside_a_sound_run(fleet, spec, expected, waits_for_ever)
    assert (run["state"], run["retries"]) == ("failed", 1)
    assert "raise TUNEFLEET_STALL_SECONDS" in run["error"]
    assert "in waits_for_ever" in run["log"].rpartition("It was here:")[2]
    assert "'eval_loss'" in run["log"].partition("lines are cut here")[0]
    assert len(run["log"]) < MAX_LOG_BYTES
    fleet.client().sweep(spec["name"]).delete()


def test_a_long_download_and_a_long_evaluation_are_no_stall(fleet, spec):
    def slow_to_evaluate(model, tokenizer):
        steps = []
        model.get_input_embeddings().register_forward_hook(
            lambda layer, *_: time.sleep(1.2 * (not (steps or layer.training)))
        )
        return at_each_step(lambda args, step: steps.append(step))()

    spec["args"]["per_device_eval_batch_size"] = 1
    (run,) = fleet.train(spec | {"model": "team/large", "trainer_kwargs": slow_to_evaluate, "chunks": 1})["runs"]
    assert (run["state"], run["retries"]) == ("completed", 0)
    assert run["history"][0]["eval_runtime"] > STALL_SECONDS


def test_dockers_shared_memory_warns_and_spills_to_the_store(fleet, spec, expected, tmp_path):
    needs_own_file_system(fleet.shm)
    spec |= {"model": tiny.make_model(tmp_path, width=480), **cases.case(lora=None, max_steps=3)}
    sweep = fleet.submit(spec | {"chunks": 3, "args": spec["args"] | {"seed": choice(1, 2, 3)}})
    used = [0]
    wait_until(lambda: used.append(shutil.disk_usage(fleet.shm).used) or sweep.state == "finished")
    result = fleet.sweep(sweep.name)
    assert 40 << 20 < max(used) < 49 << 20
    for part in ("is past 80% of its 48.0 MiB", "is full, so states go to the store"):
        assert any(part in warning for warning in result["warnings"])
    for seed, run in enumerate(result["runs"], 1):
        assert_same(run["model"], run["history"], expected(spec | {"args": spec["args"] | {"seed": seed}}))
    sweep.delete()


def test_a_full_disk_pauses_the_sweep_and_spends_no_retries(fleet, spec, expected, tmp_path):
    needs_own_file_system(fleet.home)
    sweep = fleet.submit(gated(spec, tmp_path / "gate", step=5) | {"chunks": 3})
    wait_at(tmp_path / "gate")
    with (fleet.home / "filler").open("wb", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(1 << 20))
    try:
        (tmp_path / "gate").unlink()
        wait_until(lambda: fleet.sweep(sweep.name)["paused"])
        shown = fleet.cli("status", sweep.name)
        assert f"The disk that holds {fleet.home / 'store'}" in shown.stderr
        assert ": paused (" in shown.stdout
    finally:
        (fleet.home / "filler").unlink()
    result = fleet.sweep(sweep.wait(timeout=120).name)
    (run,) = result["runs"]
    assert (result["paused"], run["retries"]) == (None, 0)
    assert_same(run["model"], run["history"], expected(spec))


def test_a_store_whose_mount_has_gone_pauses_the_sweep_and_loses_no_checkpoint(fleet, spec, expected, tmp_path):
    store, aside = fleet.home / "store", fleet.home / "aside"
    sweep = fleet.submit(gated(spec, tmp_path / "gate", step=5) | {"chunks": 3})
    wait_at(tmp_path / "gate")
    store.rename(aside)
    try:
        (tmp_path / "gate").unlink()
        assert "cannot be reached" in wait_until(lambda: fleet.sweep(sweep.name)["paused"])
    finally:
        shutil.rmtree(store, ignore_errors=True)  # What a write that was under way has made of it.
        aside.rename(store)
    (run,) = fleet.sweep(sweep.wait(timeout=120).name)["runs"]
    assert ([chunk["from_step"] for chunk in run["chunks"]], run["retries"]) == ([0, 4, 8], 0)
    assert_same(run["model"], run["history"], expected(spec))


def test_a_failed_background_write_is_shown_and_retried(fleet, spec, tmp_path):
    sweep = fleet.submit(gated(spec, tmp_path / "gate", step=5))
    wait_at(tmp_path / "gate")
    folder = fleet.home / "store" / "sweeps" / fleet.sweep(sweep.name)["id"]
    (checkpoints := folder / "runs" / "1" / "checkpoints").touch()
    wait_until((summary := folder / "summary.json").exists)
    summary.rename(folder / "aside")
    summary.mkdir()
    (tmp_path / "gate").unlink()

    def shown():
        warnings = " ".join(fleet.sweep(sweep.name)["warnings"])
        return ["Checkpoints cannot be written" in warnings, "Cannot update the store" in warnings]

    wait_until(lambda: all(shown()))
    checkpoints.unlink()
    summary.rmdir()
    wait_until(lambda: not any(shown()))
    assert (len(list(checkpoints.iterdir())), summary.is_file()) == (1, True)


def test_what_crashes_leave_is_removed_and_delete_frees_the_disk(fleet, spec, tmp_path):
    def files():
        folders = [fleet.home / "store" / "uploads", fleet.home / "store" / "sweeps", fleet.home / "cache" / "data"]
        return {path for folder in folders for path in folder.glob("*") if path.suffix != ".lock"}

    fleet.train(spec | {"name": "kept"})
    before = files()
    spec["data"]["train"] = tiny.rows(22, seed=77)
    sweep = fleet.submit(gated(spec, tmp_path / "gate", step=5))
    wait_at(tmp_path / "gate")
    run = fleet.home / "store" / "sweeps" / fleet.sweep(sweep.name)["id"] / "runs" / "1"
    left = [run / "models" / "step-3-lost", run / "checkpoints" / "lost.safetensors", run / "models" / ".partial-1"]
    left += [run / "models" / ".partial-1.lock", next(fleet.shm.iterdir()) / "snapshots" / "lost" / "3.safetensors"]
    for path in left:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (tmp_path / "gate").unlink()
    wait_until(lambda: not any(path.exists() for path in left))
    assert len(files() - before) == 4  # The rows, the function, the sweep's folder and the tokenized rows.
    sweep.wait().delete()
    wait_until(lambda: files() - before == set())
    assert fleet.client().sweep("kept").runs[1].clone().sweep.wait().runs[2].state == "completed"
