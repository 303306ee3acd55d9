"""A model's folder and a package's function are pinned, so a change to either is never taken in silence."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from support import cases
from support.fleets import Fleet
from support.gates import gated, wait_at
from support.plain import assert_same
from tunefleet import InputError
from tunefleet_common.spec.content_pins import FolderPins, module_pin


def overwrite_weights(folder):
    weights = {name: 2 * tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


@pytest.fixture
def base(spec, tmp_path):
    spec["model"] = str(shutil.copytree(spec["model"], tmp_path / "base"))
    return tmp_path / "base"


def test_only_a_models_own_files_count_and_large_ones_are_read_once(base, tmp_path):
    reads = []
    pins = FolderPins(tmp_path / "cache", on_progress=lambda: reads.append(1))
    (base / "more.safetensors").write_bytes(bytes(2 << 20))
    pin, tokenizers = pins.pin(base), pins.pin(base, only_tokenizer=True)
    for name in ("README.md", "train.json", "notes.txt"):
        (base / name).write_text("no part of the model")
    assert (FolderPins(tmp_path / "cache", reads.clear).pin(base), reads) == (pin, [1])
    assert pins.pin(shutil.copytree(base, tmp_path / "on another host")) == pin

    before = (base / "more.safetensors").stat()
    (base / "more.safetensors").write_bytes(bytes(1 << 20) + b"x" + bytes((1 << 20) - 1))
    os.utime(base / "more.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (pins.pin(base) != pin, pins.pin(base, only_tokenizer=True)) == (True, tokenizers)
    (base / "chat_template.jinja").write_text("another")
    assert pins.pin(base, only_tokenizer=True) != tokenizers


def test_weights_in_a_subfolder_are_pinned_too(fleet, spec, base, model, tmp_path):
    shutil.copytree(model, base / "sub")
    sweep = fleet.submit(spec | {"model": {"name": str(base), "kwargs": {"subfolder": "sub"}}, "chunks": 1}).wait()
    assert sweep.evaluate(cases.EVAL)["eval_loss"][0] == sweep.runs[1].metrics["eval_loss"]
    sweep.runs[1].export(tmp_path / "before", merge=True)
    overwrite_weights(base / "sub")
    for attempt in (lambda: sweep.evaluate(cases.EVAL), lambda: sweep.runs[1].export(tmp_path / "after", merge=True)):
        with pytest.raises(InputError, match=f"{base} ha(s|ve) changed"):
            attempt()


def test_after_a_change_to_the_base_nothing_is_scored_cloned_or_merged_on_it(fleet, spec, base, tmp_path, capsys):
    sweep = fleet.submit(spec | {"chunks": 1}).wait()
    adapter = sweep.runs[1].export(tmp_path / "before")
    assert json.loads((adapter / "adapter_config.json").read_text())["revision"] is None
    original = shutil.copy(base / "model.safetensors", tmp_path)
    overwrite_weights(base)
    for attempt in (
        lambda: sweep.evaluate(cases.EVAL),
        lambda: sweep.runs[1].clone({"args.seed": 1}),
        lambda: sweep.runs[1].export(tmp_path / "merged", merge=True),
        lambda: fleet.submit(spec | {"chunks": 1}),
    ):
        with pytest.raises(InputError, match=f"{base} ha(s|ve) changed"):
            attempt()
    sweep.runs[1].export(tmp_path / "after")
    assert f"warning: the base in {base} has changed" in capsys.readouterr().err

    shutil.copy(original, base)
    assert sweep.evaluate(cases.EVAL)["eval_loss"][0] == sweep.runs[1].metrics["eval_loss"]


def test_a_run_whose_base_changes_stops_and_a_new_sweep_gets_the_new_base(fleet, spec, base, expected, tmp_path):
    keeping = fleet.submit(spec | cases.case(max_steps=10**5) | {"name": "keeps the old base loaded", "chunks": 1})
    sweep = fleet.submit(gated(spec, gate := tmp_path / "gate", step=4) | {"chunks": 4})
    wait_at(gate)
    overwrite_weights(base)
    gate.unlink()
    assert (sweep.wait().runs[1].state, sweep.runs[1].step) == ("failed", 3)
    assert f"{base} have changed since the sweep was submitted" in sweep.runs[1].error
    (run,) = fleet.train(spec | {"name": "on the new base"})["runs"]
    keeping.delete()
    assert_same(run["model"], run["history"], expected(spec))


def test_a_modules_pin_follows_what_it_imports_from_its_project(tmp_path):
    (package := tmp_path / "pinned_package").mkdir()
    files = {"__init__.py": "", "rows.py": "import json\nfrom . import helper", "helper.py": "", "other.py": ""}
    for name, text in files.items():
        (package / name).write_text(text)
    assert module_pin("pinned_package.rows") is None
    sys.path.append(str(tmp_path))
    pin = module_pin("pinned_package.rows")
    (package / "other.py").write_text("raise SystemExit")
    assert module_pin("pinned_package.rows") == pin is not None
    (package / "helper.py").write_text("raise SystemExit")
    assert module_pin("pinned_package.rows") not in (pin, None)


@pytest.fixture(scope="module")
def fleet_with_a_package(tmp_path_factory, fields):
    (package := tmp_path_factory.mktemp("project") / "mypackage").mkdir()
    (package / "__init__.py").touch()
    path = os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))
    fleet = Fleet(tmp_path_factory.mktemp("home"), fields, PYTHONPATH=path)
    yield fleet, package
    fleet.close()


def write_format(package: Path, completion):
    (package / "rows.py").write_text(f"def shape(row):\n    return {{'completion': {completion}}}\n")


def with_completions(spec, text):
    return spec | {"data": {key: [row | {"completion": text} for row in rows] for key, rows in spec["data"].items()}}


def test_an_edited_format_function_is_a_change_and_replacing_trains_with_it(fleet_with_a_package, spec, expected):
    fleet, package = fleet_with_a_package
    formatted = spec | {"data": spec["data"] | {"format": "mypackage.rows:shape"}, "chunks": 1}
    write_format(package, "1 / 0")
    assert "ZeroDivisionError" in fleet.train(formatted)["runs"][0]["error"]
    write_format(package, "' cat'")
    (run,) = fleet.train(formatted)["runs"]
    assert_same(run["model"], run["history"], expected(with_completions(spec, " cat")))

    write_format(package, "' dog dog'")
    with pytest.raises(InputError, match=r"the module mypackage\.rows has changed"):
        fleet.submit(formatted)
    with fleet.environment():
        sweep = fleet.client().submit(formatted, replace=True).wait()
    (run,) = fleet.sweep(sweep.name)["runs"]
    assert_same(run["model"], run["history"], expected(with_completions(spec, " dog dog")))


def test_a_clone_after_an_edit_uses_the_new_code_and_says_so(fleet_with_a_package, spec):
    fleet, package = fleet_with_a_package
    (package / "scores.py").write_text("def score(*_): return {'edition': 1}")
    metrics = {"function": "mypackage.scores:score", "generation": {"max_new_tokens": 1}}
    sweep = fleet.submit(spec | {"metrics": metrics, "chunks": 1}).wait()
    (package / "scores.py").write_text("def score(*_): return {'edition': 22}")
    sweep.runs[1].clone({"args.seed": 1})
    result = fleet.sweep(sweep.wait().name)
    assert [run["metrics"]["eval_edition"] for run in result["runs"]] == [1, 22]
    assert any("mypackage.scores has changed since the sweep" in warning for warning in result["warnings"])
