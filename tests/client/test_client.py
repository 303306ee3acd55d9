"""The Python client."""

import json
import subprocess
import sys

import pandas
import pytest
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import cases
from support.plain import read_weights
from tunefleet import Client, FleetError, InputError, NotFoundError, choice
from tunefleet.fleet.local_record import running_fleet


@pytest.fixture(scope="module")
def sweep(shared_fleet, model):
    spec = {
        "name": "from Python? 100% [bold]",
        "trainer": "sft",
        "model": model,
        "data": {"train": pandas.DataFrame(cases.TRAIN), "eval": 0.2},
        "lora": choice(LoraConfig(r=2, target_modules=["q_proj"]), None),
        "args": cases.ARGS,
        "chunks": 2,
    }
    return shared_fleet(2).submit(spec).wait()


def test_results_and_history_are_data_frames(sweep):
    results, history = sweep.results(), sweep.history()
    assert list(results["run"]) == [2, 1]
    assert list(results["state"]) == ["completed"] * 2
    assert results["eval_loss"].is_monotonic_increasing
    assert not history.duplicated(["run", "step"]).any()
    assert history[history["run"] == 2]["eval_loss"].iloc[-1] == results["eval_loss"][0]


def test_runs_are_found_by_id(sweep, fleet):
    again = fleet.client().sweep(sweep.name)
    assert (again.state, list(again.runs), again.best().id) == ("finished", [1, 2], 2)
    assert again.runs[1].params == {"lora.r": 2, "lora.target_modules": ["q_proj"]}
    assert "'loss'" in again.runs[1].logs()
    with pytest.raises(NotFoundError, match=r"no run 0\. Its runs are: 1, 2"):
        again.runs[0]
    with pytest.raises(NotFoundError, match="Did you mean 'from Python"):
        fleet.client().sweep("from Python 100% [bold]")


def test_exported_models_load_with_plain_libraries(sweep, tmp_path):
    adapter, full = (sweep.runs[id].export(tmp_path / str(id)) for id in (1, 2))
    assert AutoPeftModelForCausalLM.from_pretrained(adapter).peft_config["default"].r == 2
    loaded = AutoModelForCausalLM.from_pretrained(full)
    assert loaded.model.norm.weight.equal(read_weights(full)["model.norm.weight"])
    assert AutoTokenizer.from_pretrained(adapter).chat_template
    assert json.loads((full / "tunefleet.json").read_text())["args"] == cases.ARGS


def test_an_export_overwrites_nothing(sweep, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        sweep.best().export(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_client_needs_only_the_url_and_the_token(sweep, fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFLEET_HOME", str(tmp_path))
    url = running_fleet(fleet.home).url
    with Client(url, (fleet.home / "token").read_text()) as client:
        assert client.sweep(sweep.name).best().id == 2
    with pytest.raises(InputError, match="refused the token"):
        Client(url, "wrong").sweep(sweep.name)
    with pytest.raises(FleetError, match="Cannot reach the controller"):
        Client("http://127.0.0.1:1", "any").sweep(sweep.name)


def test_a_client_ends_the_fleet_that_it_started_once_that_is_idle(new_fleet, spec, capsys):
    fleet = new_fleet()
    with fleet.environment(), Client(workers=1) as client:
        sweep = client.submit(spec)
        client.close()
        assert "The fleet stays up" in (said := capsys.readouterr().err)
        assert "Started a local fleet on CPU (1 thread)" in said
        sweep.wait()
    fleet.assert_nothing_left()
    assert sweep.runs[1].state == "completed"
    assert len(sweep.history()) == 13


@pytest.mark.parametrize("code", ["from tunefleet import *", "import tunefleet.cli.commands"])
def test_importing_the_client_loads_no_heavy_library(code):
    heavy = {"torch", "transformers", "datasets", "pandas", "pyarrow", "mlflow", "celery", "numpy"}
    listing = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert heavy.isdisjoint(listing.split())


def test_help_loads_only_the_grammar():
    code = "import sys, tunefleet.cli.arguments; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"pydantic", "httpx2", "tunefleet.cli.commands"}.isdisjoint(modules)
