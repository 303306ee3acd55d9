"""What breaks only with large models, on stand-ins that are small or sparse."""

import ctypes
import os
import weakref
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from bitsandbytes.functional import GlobalPageManager
from filelock import FileLock

from support import cases, tiny
from support.inprocess import Bench
from tunefleet_common.protocol.messages import RunKey
from tunefleet_gpuworker.host import shared_memory
from tunefleet_gpuworker.host.shared_memory import HostFolder
from tunefleet_gpuworker.models.shared_weights import ModelTemplate
from tunefleet_gpuworker.run.live_runs import LiveRuns
from tunefleet_gpuworker.state.snapshot_files import read_values, write_values

BEYOND_MEMORY = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)


def test_a_checkpoint_larger_than_the_memory_can_be_mapped(tmp_path):
    write_values(path := tmp_path / "state", {"weight": torch.ones(3)}, {})
    os.truncate(path, BEYOND_MEMORY)
    assert read_values(path)[0]["weight"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_shared_model_larger_than_the_memory_can_be_mapped(tmp_path, monkeypatch, on_gpu):
    if Path("/proc/sys/vm/overcommit_memory").read_text() == "2\n" and not on_gpu:
        pytest.skip("this kernel sets memory aside for every private mapping")
    (path := tmp_path / "weights").touch()
    ModelTemplate.of(model := torch.nn.Linear(2, 2)).write(path)
    content = path.read_bytes()
    with path.open("r+b") as file:  # The description moves to the far end.
        file.seek(BEYOND_MEMORY)
        file.write(content[int.from_bytes(content[-8:]) : -8] + BEYOND_MEMORY.to_bytes(8))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: on_gpu)
    weight = ModelTemplate.read(path).build().weight.data
    assert weight.add_(1).equal(model.weight + 1)


def test_pages_are_got_and_freed_without_the_lock_that_other_workers_need(tmp_path, monkeypatch):
    folder, unlocked = HostFolder(tmp_path, 100_000), []

    def noting(action):
        def act(*arguments):
            with FileLock(tmp_path / "budget.lock", timeout=0):
                unlocked.append(action.__name__)
            return action(*arguments)

        return act

    folder.reserve(spare := folder.snapshots / "a" / "1", 60_000)
    folder.make_spare(spare)
    monkeypatch.setattr(os, "posix_fallocate", noting(os.posix_fallocate))
    monkeypatch.setattr(shared_memory, "free", noting(shared_memory.free))
    folder.reserve(path := folder.models / "b" / "1", 90_000)
    assert unlocked == ["free", "posix_fallocate"]
    assert path.stat().st_blocks * 512 >= 90_000


def test_moments_are_copied_only_for_a_run_that_goes_on_with_them(tmp_path, monkeypatch):
    write_values(tmp_path / "state", {}, {"learned": {"moments": {"weight": {"exp_avg": torch.ones(1000)}}}})
    copied, to = [], torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda each, *to_, **how: copied.append(len(each)) or to(each, *to_, **how))
    moments = read_values(tmp_path / "state")[1]["learned"]["moments"]
    assert copied == []
    assert (moments["weight"]["exp_avg"].sum(), copied) == (1000, [1000])


def test_a_closed_run_gives_a_paged_optimizers_memory_back(tmp_path, spec, catalog, monkeypatch):
    training, driver, manager = Bench(tmp_path, spec, catalog).build(), mock.Mock(), GlobalPageManager.get_instance()
    training.step()
    own = [state["exp_avg"] for state in training.trainer.optimizer.state.values()]
    for tensor in own:
        tensor.is_paged = True
    monkeypatch.setattr(manager, "paged_tensors", [*own, anothers := torch.ones(1)])
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    training.close()
    assert sorted(call.args[0].value for call in driver.cuMemFree_v2.call_args_list) == sorted(
        each.data_ptr() for each in own
    )
    assert (manager.paged_tensors, training.trainer.optimizer.state) == ([anothers], {})


@pytest.mark.gpu
def test_paged_moments_leave_the_gpu_with_their_run(tmp_path, spec, catalog):
    spec |= cases.case(None, optim="paged_adamw_32bit") | {"model": tiny.make_model(tmp_path / "wide", width=2048)}
    training = Bench(tmp_path, spec, catalog).build()
    training.step()
    addresses = [
        each.data_ptr() for each in training.trainer.trained_weights.updated_tensors() if hasattr(each, "is_paged")
    ]
    driver = ctypes.CDLL("libcuda.so.1")

    def allocated():
        return [driver.cuMemGetAddressRange_v2(None, None, ctypes.c_void_p(address)) == 0 for address in addresses]

    assert all(allocated()) and addresses
    training.close()
    assert not any(allocated())


@pytest.mark.parametrize("is_parked", [False, True])
@pytest.mark.parametrize("own_copy", [{"lora": None}, {"lora": cases.LORA | {"init_lora_weights": "pissa"}}])
def test_a_run_that_has_lacked_memory_shares_its_device_with_no_base_that_it_does_not_use(
    tmp_path, spec, catalog, own_copy, is_parked
):
    """Both runs name the same model, but only the other stands on the shared copy. On a GPU it runs there."""
    bench = Bench(tmp_path, spec, catalog)
    live = LiveRuns(bench.builder, bench.files, 1 << 40)
    hungry = Bench(tmp_path, spec | own_copy, catalog).task(run=RunKey("sweep", 2), needs_whole_gpu=True)
    if is_parked:
        live.put_back(hungry, live.take(hungry), "its state")
        hungry = hungry.model_copy(update={"unsaved_state": "its state"})
    live.put_back(bench.task(), live.take(bench.task()), "a state")
    bases = [base.template.tensors[0] for name, base in bench.builder.models._bases.items() if "hollow" not in name]
    (shared,) = map(weakref.ref, bases)
    del bases
    live.take(hungry).step()
    assert shared() is None


def test_a_run_that_has_lacked_memory_keeps_the_base_that_it_uses(tmp_path, spec, catalog):
    bench = Bench(tmp_path, spec, catalog)
    live = LiveRuns(bench.builder, bench.files, 1 << 40)
    first, second = live.take(bench.task()), live.take(bench.task(run=RunKey("sweep", 2), needs_whole_gpu=True))
    weights = [each.trainer.model.get_input_embeddings().weight for each in (first, second)]
    assert weights[0].data_ptr() == weights[1].data_ptr()
