"""Kernels from the Hub: shared models load in every process, and a run keeps the kernels that it began with."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from kernels import LocalLayerRepository, use_kernel_mapping
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import cases
from support.faults import kill
from support.fleets import Fleet, wait_until
from support.gates import gated, wait_at
from support.inprocess import Bench, patching_workers
from support.kernel_hub import FIRST, MAP_ON_THE_CPU, REPOSITORY, SECOND, UNBUILT, KernelHub
from support.plain import assert_same, plain_trl
from tunefleet import choice
from tunefleet_common.system.devices import find_gpus
from tunefleet_gpuworker.state.pins import Pins


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return KernelHub(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="module")
def kernel_fleet(tmp_path_factory, fields, hub):
    folder = tmp_path_factory.mktemp("fleet")
    with hub.serving() as url:
        variables = {"HF_ENDPOINT": url, "HF_HOME": str(folder / "hf"), "NO_PROXY": "127.0.0.1"}
        fleet = Fleet(folder / "home", fields, 2, **variables, **patching_workers(folder, MAP_ON_THE_CPU))
        fleet.cache = folder / "hf"
        with closing(fleet):
            yield fleet.start()


@pytest.fixture
def fleet(kernel_fleet, hub):
    """With new training processes, an empty cache, and a Hub that gives the first commit."""
    hub.latest, hub.refuses = FIRST, lambda path: False
    shutil.rmtree(kernel_fleet.cache, ignore_errors=True)
    replace_processes(kernel_fleet)
    return kernel_fleet


def replace_processes(fleet):
    old = {worker["pid"] for worker in fleet.wait_for_workers()}
    kill(list(map(psutil.Process, old)))
    wait_until(lambda: old.isdisjoint(worker["pid"] for worker in fleet.wait_for_workers()))


def plain_with(spec, hub, commit):
    """Plain TRL takes the kernel from its folder."""
    mapping = {"RMSNorm": {"cpu": LocalLayerRepository(hub.folder / commit, layer_name="Norm")}} if commit else {}
    with use_kernel_mapping(mapping):
        return plain_trl(spec)


def assert_used(run, spec, hub, commit):
    assert run["error"] is None
    assert_same(run["model"], run["history"], plain_with(spec, hub, commit))


def test_each_commit_of_the_stand_in_has_arithmetic_of_its_own(hub, spec):
    assert len({plain_with(spec, hub, commit).logs[1]["loss"] for commit in (FIRST, SECOND, None)}) == 3


@pytest.mark.parametrize("kind", ["quantized", "merged", "factory with attention"])
def test_a_shared_model_with_kernels_loads_in_a_second_process(fleet, hub, spec, folders, tmp_path, monkeypatch, kind):
    def with_hub_attention(name):
        model = AutoModelForCausalLM.from_pretrained(name, attn_implementation=REPOSITORY)
        return model, AutoTokenizer.from_pretrained(name)

    spec["model"] = {
        "quantized": {"name": folders["model"], "quantization": "nf4"},
        "merged": {"name": folders["model"], "adapter": folders["adapter"]},
        "factory with attention": {"factory": with_hub_attention, "kwargs": {"name": folders["model"]}},
    }[kind]
    sweep = fleet.submit(spec | {"args": spec["args"] | {"seed": choice(1, 2)}, "chunks": 1}).wait()
    runs = fleet.sweep(sweep.name)["runs"]
    assert len({run["chunks"][0]["worker"] for run in runs}) == 2
    assert sweep.logs().count("Loading weights") == 1
    monkeypatch.setenv("LOCAL_KERNELS", f"{REPOSITORY}={hub.folder / FIRST}")
    for seed, run in enumerate(runs, 1):
        assert_used(run, spec | {"args": spec["args"] | {"seed": seed}}, hub, FIRST)


def half_trained(fleet, spec, tmp_path):
    """A sweep that is stopped half way, after which the training processes are new."""
    sweep = fleet.submit(gated(spec, gate := tmp_path / "gate", step=6) | {"chunks": 3})
    wait_at(gate)
    wait_until(lambda: fleet.sweep(sweep.name)["runs"][0]["chunks"])
    with ThreadPoolExecutor() as pool:  # A stop returns only once the run has left its worker.
        pool.submit(sweep.stop)
        try:
            wait_until(lambda: sweep.runs[1].state == "stopped")
        finally:
            gate.unlink()
    assert sweep.wait().runs[1].step < 12
    replace_processes(fleet)
    return sweep


def finished(fleet, sweep):
    return fleet.sweep(sweep.wait(timeout=200).name)["runs"][0]


def test_while_the_hub_is_down_old_and_new_runs_take_the_kernel_from_the_cache(fleet, hub, spec, tmp_path):
    sweep = half_trained(fleet, spec, tmp_path)
    hub.refuses, requests = lambda path: True, hub.requests
    sweep.resume()
    assert_used(finished(fleet, sweep), spec, hub, FIRST)
    assert hub.requests == requests
    replace_processes(fleet)
    assert_used(finished(fleet, fleet.submit(spec | {"name": "new in an outage"})), spec, hub, FIRST)


def test_a_run_keeps_its_commit_in_a_process_that_has_loaded_a_later_one(fleet, hub, spec, tmp_path):
    sweep = half_trained(fleet, spec, tmp_path)
    hub.latest = SECOND
    later = fleet.train(spec | {"name": "later", "args": spec["args"] | {"seed": choice(42, 1)}, "chunks": 1})["runs"]
    assert_used(later[0], spec, hub, SECOND)
    sweep.resume()
    run = finished(fleet, sweep)
    assert run["retries"] == 0
    assert_used(run, spec, hub, FIRST)


def test_a_run_whose_kernel_cannot_be_had_waits_and_says_so(fleet, hub, spec, tmp_path):
    sweep = half_trained(fleet, spec, tmp_path)
    hub.latest, hub.refuses = SECOND, lambda path: FIRST in path
    shutil.rmtree(fleet.cache)
    sweep.resume()
    assert f"commit {FIRST[:12]} of the kernel {REPOSITORY}@v1" in wait_until(lambda: fleet.sweep(sweep.name)["paused"])
    hub.refuses = lambda path: False
    run = finished(fleet, sweep)
    assert run["retries"] == 0
    assert_used(run, spec, hub, FIRST)


@pytest.mark.parametrize("missing", ["/", "__init__.py"], ids=["the Hub is down", "the download breaks off"])
def test_a_new_run_waits_for_its_kernel_and_does_not_do_without(fleet, hub, spec, missing):
    hub.refuses = lambda path: missing in path
    sweep = fleet.submit(spec)
    assert "USE_HUB_KERNELS=0" in wait_until(lambda: fleet.sweep(sweep.name)["paused"])
    hub.refuses = lambda path: False
    assert_used(finished(fleet, sweep), spec, hub, FIRST)


def test_offline_a_run_waits_for_a_kernel_that_is_half_downloaded(fleet, hub, spec, fields, tmp_path):
    assert_used(finished(fleet, fleet.submit(spec)), spec, hub, FIRST)
    (code,) = fleet.cache.glob(f"hub/kernels--*/snapshots/{FIRST}/build/*/__init__.py")
    code.rename(tmp_path / "code")
    variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(fleet.cache), **patching_workers(tmp_path, MAP_ON_THE_CPU)}
    with closing(Fleet(tmp_path / "home", fields, **variables)) as offline:
        sweep = offline.start().submit(spec)
        assert "only some of its files" in wait_until(lambda: offline.sweep(sweep.name)["paused"])
        (tmp_path / "code").rename(code)
        assert_used(finished(offline, sweep), spec, hub, FIRST)


def test_a_run_that_began_without_a_build_goes_on_without_when_there_is_one(fleet, hub, spec, tmp_path):
    hub.latest = UNBUILT
    sweep = half_trained(fleet, spec, tmp_path)
    hub.latest = FIRST
    sweep.resume()
    assert_used(finished(fleet, sweep), spec, hub, None)


def test_a_kernel_that_does_not_exist_fails_the_run(fleet, spec, model):
    (run,) = fleet.train(spec | {"model": {"name": model, "kwargs": {"attn_implementation": "nobody/nothing"}}})["runs"]
    assert (run["state"], "nobody/nothing" in run["error"]) == ("failed", True)


@pytest.mark.parametrize("swaps_layers", [True, False])
def test_a_run_keeps_the_setting_that_it_began_with(tmp_path, spec, catalog, monkeypatch, swaps_layers):
    monkeypatch.setenv("USE_HUB_KERNELS", str(int(not swaps_layers)))
    bench = Bench(tmp_path, spec, catalog)
    for pinned in (not swaps_layers, swaps_layers):
        trainer, _ = bench.builder.trainer(bench.config, Pins("float32", False, 1, pinned))
        assert trainer.model.get_base_model().use_kernels == pinned


@pytest.mark.gpu
def test_qlora_with_the_hubs_own_kernels_goes_on_in_a_second_process(shared_fleet, spec, model, expected, tmp_path):
    fleet = shared_fleet(min(2, len(find_gpus())), gpu=True)
    spec |= cases.with_model(cases.case(full_determinism=True), name=model, quantization="nf4")
    sweep = half_trained(fleet, spec, tmp_path)
    sweep.resume()
    run = finished(fleet, sweep)
    assert_same(run["model"], run["history"], expected(spec, "cuda"))
