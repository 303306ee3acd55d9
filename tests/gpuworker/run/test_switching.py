"""What makes a switch cheap: files that are used again, and builds that leave out what another has done."""

import contextlib
import glob
import os
import time
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file
from trl import SFTTrainer

from support import cases
from support.fleets import found, wait_until
from support.gates import at_each_step
from support.inprocess import Bench, read_state, write_state
from tunefleet import choice
from tunefleet_gpuworker.host.shared_memory import HostFolder, free
from tunefleet_gpuworker.models.shared_weights import ModelTemplate
from tunefleet_gpuworker.state.memory_maps import Mappings
from tunefleet_gpuworker.state.snapshot_files import read_values, write_values


def test_snapshots_take_the_files_of_those_that_no_longer_count(shared_fleet, spec, tmp_path):
    fleet, seen = shared_fleet(1), tmp_path / "inodes"

    def note(args, step, shm=fleet.shm):
        """Waits for the janitor, until each run has at most the snapshot that counts."""
        while len(paths := glob.glob(f"{shm}/*/snapshots/*/*")) > 2:  # noqa: PTH207
            time.sleep(0.01)
        with seen.open("a") as file, contextlib.suppress(FileNotFoundError):
            print(*(Path(path).stat().st_ino for path in paths), file=file)

    spec["args"] |= {"seed": choice(1, 2), "max_steps": 10}
    runs = fleet.train(spec | {"chunks": 10, "trainer_kwargs": at_each_step(note)})["runs"]
    assert [run["state"] for run in runs] == ["completed"] * 2
    assert 2 <= len(set(seen.read_text().split())) <= 10  # Of 20 snapshots.
    wait_until(lambda: not found(fleet.shm, "*/spares/*"))


@pytest.mark.parametrize("size", [10, 5000, 90_000])
def test_a_spare_is_taken_at_any_size_and_counts_towards_the_budget(tmp_path, size):
    folder, mappings = HostFolder(tmp_path, 100_000), Mappings()
    first, second, third = (folder.snapshots / name / "1" for name in "abc")
    for path in (first, second):
        folder.reserve(path, 20_000, mappings)
    mappings.open(second)[:3] = b"old"
    inode = second.stat().st_ino
    for path in (first, second):
        folder.make_spare(path)
    folder.reserve(third, size, mappings)
    mappings.open(third)[:] = b"n" * size
    assert (third.stat().st_ino, third.read_bytes()) == (inode, b"n" * size)
    assert len(list(folder.spares.iterdir())) == (size < 80_000)
    free(third)
    assert mappings.size == 0
    mappings.keep_only(folder.inodes())
    assert not any(str(third) in os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())


def test_tensors_of_any_layout_come_back_from_a_snapshot(tmp_path):
    large = torch.arange(300_000.0)
    values = {"strided": large.view(500, -1).T, "large": large, "empty": large[:0], "byte": torch.tensor(True)}
    write_values(tmp_path / "state", values, {"half": large[1:4].bfloat16(), 1: {"map": (2, None)}})
    weights, rest = read_values(tmp_path / "state")
    torch.testing.assert_close(weights, values, rtol=0, atol=0)
    assert (rest["half"].tolist(), rest[1]) == ([1, 2, 3], {"map": (2, None)})


def test_a_snapshot_is_a_safetensors_file(tmp_path):
    write_values(tmp_path / "state", {"a": torch.arange(3.0), "b": torch.tensor([True])}, {})
    assert {name: each.tolist() for name, each in load_file(tmp_path / "state").items()} == {
        "weights/a": [0, 1, 2],
        "weights/b": [True],
    }


def test_a_hollow_model_shares_what_is_frozen_and_keeps_the_alignment_of_the_rest():
    model = torch.nn.Linear(4, 4)
    model.weight = torch.nn.Parameter(torch.zeros(19)[3:].view(4, 4))
    model.bias.requires_grad_(False)
    template = ModelTemplate.hollow(model)
    models = [model, template.build(), template.build()]
    assert {each.weight.data_ptr() % 64 for each in models} == {12}
    assert [len({getattr(each, name).data_ptr() for each in models}) for name in ("weight", "bias")] == [3, 1]


@pytest.mark.parametrize("lora", [cases.LORA, None], ids=["lora", "full"])
def test_a_rebuilt_run_loads_no_weights(shared_fleet, spec, lora):
    log = shared_fleet(2, live=False).submit(spec | {"lora": lora, "chunks": 6}).wait().logs()
    assert log.count("Loading weights") <= 2  # Once on each worker.


def test_a_rebuilt_run_neither_tokenizes_nor_adapts_again(tmp_path, spec, catalog):
    bench = Bench(tmp_path, spec | {"lora": cases.LORA}, catalog)
    run = bench.task().run

    def rebuilt(training):
        training.step()
        write_state(training.capture(), tmp_path / "state")
        training.close()
        return bench.builder.build(bench.config, read_state(tmp_path / "state"), run=run)

    training = rebuilt(bench.builder.build(bench.config, None, run=run))
    with (
        mock.patch.object(peft, "get_peft_model", wraps=peft.get_peft_model) as adapt,
        mock.patch.object(SFTTrainer, "_prepare_dataset", autospec=True, wraps=SFTTrainer._prepare_dataset) as tokenize,
    ):
        rebuilt(training).close()
    assert (adapt.call_count, tokenize.call_count) == (0, 0)
