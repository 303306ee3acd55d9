"""A snapshot is written while the device goes on, and is never torn."""

import ctypes
import os
import platform
import signal
import threading
import time
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
import torch

from support import cases, tiny
from support.fleets import Fleet, wait_until
from support.gates import at_each_step
from support.inprocess import Bench, patching_workers
from support.plain import assert_same
from support.simulation import Simulation
from tunefleet import choice
from tunefleet_common.protocol.messages import ChunkFailed, RunKey
from tunefleet_common.spec.policies import Halving, Plateau
from tunefleet_gpuworker.state import device_copy, encoding
from tunefleet_gpuworker.state.tensor_file import TensorFile

# The scheduler


def test_the_next_run_starts_before_the_last_ones_snapshot_is_committed():
    sim = Simulation().join("a0").submit("s", steps=[8, 8])
    sim.finish_chunk("a0", in_background=True)
    first = sim.fleet.run(RunKey("s", 1))
    assert (sim.tasks["a0"].run.run, first.step, first.leased) == (2, 0, True)
    sim.finish_writing("a0")
    assert (first.step, first.leased) == (2, False)


def test_a_run_that_is_next_again_goes_on_from_the_state_that_is_being_written():
    sim = Simulation().join("a0").join("a1").submit("s", steps=[8])
    done = sim.finish_chunk("a0", in_background=True)
    assert {worker: task.unsaved_state for worker, task in sim.tasks.items()} == {"a0": done.state.id}
    assert sim.finish_chunk("a0").state.step == 4


@pytest.mark.parametrize(("prune", "live"), [(Halving(at=[0.25]), 1), (Plateau(), 1), (None, 0)])
def test_a_run_waits_for_its_commit_if_that_is_judged_or_the_run_is_not_live(prune, live):
    sim = Simulation(live).join("a0").submit("s", steps=[8], prune=prune)
    sim.finish_chunk("a0", in_background=True)
    assert sim.tasks == {}
    sim.finish_writing("a0")
    assert (sim.tasks["a0"].state.step, sim.tasks["a0"].unsaved_state) == (2, None)


@pytest.mark.parametrize("how", ["crash", "device"])
def test_a_snapshot_that_is_lost_beside_another_task_is_not_held_against_its_run(how):
    sim = Simulation().join("a0").submit("s", steps=[8, 8])
    done = sim.finish_chunk("a0", in_background=True)
    sim.start("a0")
    sim.replace_child("a0") if how == "crash" else sim.apply(ChunkFailed(lease=done.lease, cause=how, message=""))
    first = sim.fleet.run(RunKey("s", 1))
    assert (first.step, first.failures.retries, first.failures.since_commit) == (0, 1, {})
    assert first.saves.must_write_alone


# The worker


@pytest.fixture
def held_copy(monkeypatch):
    """Snapshots are not copied until this event is set."""
    go_on, copy_to = threading.Event(), TensorFile.copy_to
    monkeypatch.setattr(TensorFile, "copy_to", lambda *arguments: go_on.wait(60) and copy_to(*arguments))
    yield go_on
    go_on.set()


def tensors_of(state):
    tensors = {}
    encoding.encode([dict(state.loop.optimizer.moments), state.loop.attributes["_tr_loss"]], tensors)
    return {name: each.detach().cpu().clone() for name, each in (tensors | state.weights).items()}


def shrinks_weights(model, tokenizer):
    from transformers import TrainerCallback

    class Shrink(TrainerCallback):
        def on_step_begin(self, *_, **__):
            model.model.norm.weight.data *= 0.9

    return {"callbacks": [Shrink()]}


@pytest.mark.parametrize(("more", "passes"), [({}, 2), ({"trainer_kwargs": shrinks_weights}, 0)], ids=["own", "users'"])
def test_only_the_update_waits_for_the_copy_unless_users_code_could_write(
    tmp_path, spec, catalog, held_copy, more, passes
):
    bench = Bench(tmp_path, spec | cases.case(None, logging_steps=5, gradient_accumulation_steps=2) | more, catalog)
    training, seen_while_held = bench.build(), []
    training.step()
    before, write = tensors_of(training.capture()), training.begin_write(bench.files, bench.task())
    head = training.trainer.model.model.norm
    head.register_forward_hook(lambda *_: seen_while_held.append(not held_copy.is_set()))
    copied = write.copied.wait
    write.copied.wait = lambda: (held_copy.set(), copied())  # The copy begins only once the run waits for it.
    training.step()
    assert sum(seen_while_held) == passes
    torch.testing.assert_close(tensors_of(bench.files.read(write.saved.result())), before, rtol=0, atol=0)


class LazyStream:
    """Stands in for CUDA's side stream: a copy happens only when an event after it is waited for."""

    def __init__(self):
        self.queued, self.copy_ = [], torch.Tensor.copy_

    def mark(self):
        due, self.queued = self.queued, []
        return SimpleNamespace(synchronize=lambda: [self.copy_(*pair) for pair in due])


@pytest.mark.parametrize("buffer_bytes", [7, 64, 1 << 20])
def test_tensors_pass_through_two_pinned_buffers_whatever_their_size(monkeypatch, buffer_bytes):
    values = torch.arange(300.0)
    tensors = [values, values[:0], values.view(20, -1).T, values[::7][:1], torch.tensor(True), values.bfloat16()]
    stream, written = LazyStream(), bytearray()
    buffers = [torch.zeros(buffer_bytes, dtype=torch.uint8) for _ in range(2)]
    monkeypatch.setattr(device_copy, "_pinned_buffers", lambda: buffers)
    monkeypatch.setattr(device_copy, "_side_stream", lambda: None)
    monkeypatch.setattr(device_copy, "mark_ready", stream.mark)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(
        torch.Tensor, "copy_", lambda target, source, non_blocking: stream.queued.append((target, source))
    )
    device_copy.copy_from_device(tensors, stream.mark(), lambda *place: written.extend(ctypes.string_at(*place)))
    assert written == b"".join(
        each.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
        for each in tensors
    )


def test_a_second_thread_does_not_overwrite_the_pinned_buffers(monkeypatch):
    buffers = [torch.zeros(8, dtype=torch.uint8) for _ in range(2)]
    monkeypatch.setattr(device_copy, "_pinned_buffers", lambda: buffers)
    monkeypatch.setattr(device_copy, "_side_stream", lambda: None)
    monkeypatch.setattr(device_copy, "mark_ready", lambda: SimpleNamespace(synchronize=lambda: None))
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    ones, twos = (torch.full([32], value, dtype=torch.uint8) for value in (1, 2))
    other = threading.Thread(
        target=device_copy.copy_from_device, args=[[twos], device_copy.mark_ready(), lambda *_: None]
    )
    written = bytearray()

    def write_slowly(address, size):
        if not written:
            other.start()
            other.join(0.5)
        written.extend(ctypes.string_at(address, size))

    device_copy.copy_from_device([ones], device_copy.mark_ready(), write_slowly)
    other.join()
    assert written == bytes([1] * 32)


def test_under_wsl_paged_moments_are_copied_before_the_device_goes_on(tmp_path, spec, catalog, held_copy, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    bench = Bench(tmp_path, spec, catalog)
    training = bench.build()
    training.step()
    moments = training.trainer.trained_weights.optimizer.moments()
    for moment in moments:
        moment.is_paged = True
    before, write = tensors_of(training.capture()), training.begin_write(bench.files, bench.task())
    for moment in moments:
        moment.zero_()
    held_copy.set()
    torch.testing.assert_close(tensors_of(bench.files.read(write.saved.result())), before, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_state_larger_than_the_pinned_buffers_is_not_torn_by_the_next_steps(tmp_path, spec, catalog):
    spec |= cases.case(None) | {"model": tiny.make_model(tmp_path / "wide", width=2048)}
    bench = Bench(tmp_path, spec, catalog)
    training = bench.build()
    training.step()
    before, write = tensors_of(training.capture()), training.begin_write(bench.files, bench.task())
    training.step()
    training.step()
    assert write.saved.result().bytes > 4 * device_copy.BUFFER_BYTES
    torch.testing.assert_close(tensors_of(bench.files.read(write.saved.result())), before, rtol=0, atol=0)


# A fleet

HOLD_HASHING = """
import mmap, pathlib, time, xxhash

def held(data, digest=xxhash.xxh3_128_hexdigest):
    while isinstance(data, mmap.mmap) and pathlib.Path({gate!r}).exists():
        time.sleep(0.01)
    return digest(data)

xxhash.xxh3_128_hexdigest = held
"""


@pytest.fixture(scope="module")
def slow_fleet(tmp_path_factory, fields):
    """Its worker finishes no snapshot while `gate` exists."""
    folder = tmp_path_factory.mktemp("slow")
    code = HOLD_HASHING.format(gate=str(folder / "gate"))
    fleet = Fleet(folder / "home", fields, TUNEFLEET_LEASE_SECONDS="4", **patching_workers(folder, code))
    fleet.gate = folder / "gate"
    with closing(fleet):
        yield fleet.start()


@pytest.mark.parametrize("seeds", [[1], [1, 2]], ids=["the same run", "another run"])
@pytest.mark.parametrize("then", ["written", "killed"])
def test_a_worker_trains_on_while_a_snapshot_is_written(slow_fleet, spec, expected, tmp_path, seeds, then):
    def note(args, step):
        (tmp_path / f"seed {args.seed} step {step}").write_text(str(os.getpid()))

    slow_fleet.gate.touch()
    runs = {"args": spec["args"] | {"seed": choice(*seeds)}, "trainer_kwargs": at_each_step(note), "chunks": 3}
    sweep = slow_fleet.submit(spec | runs)
    wait_until((last := tmp_path / ("seed 2 step 4" if len(seeds) > 1 else "seed 1 step 8")).exists)
    assert [run["chunks"] for run in slow_fleet.sweep(sweep.name)["runs"]] == [[]] * len(seeds)
    if then == "killed":
        os.kill(int(wait_until(last.read_text)), signal.SIGKILL)
    else:
        time.sleep(5)  # A write may take longer than a lease.
    slow_fleet.gate.unlink()
    for seed, run in zip(seeds, slow_fleet.sweep(sweep.wait(timeout=120).name)["runs"], strict=True):
        assert (run["retries"], [chunk["from_step"] for chunk in run["chunks"]]) == (then == "killed", [0, 4, 8])
        assert_same(run["model"], run["history"], expected(spec | {"args": spec["args"] | {"seed": seed}}))
