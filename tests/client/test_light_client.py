"""The light client in an environment of its own, under a likeness of Windows, with a fleet that it reaches by URL."""

import gzip
import json
import ntpath
import os
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest

from support import ROOT
from support.cases import EVAL, TRAIN
from support.engine import output_of
from support.exports import scores_on_the_card
from support.fleets import Fleet, write_spec
from support.plain import assert_same
from tunefleet.fleet.local_record import running_fleet
from tunefleet.submit import plain_values

LIKE_WINDOWS = {
    "PYTHONPATH": str(ROOT / "tests/support/like_windows"),
    "USERNAME": "ada",
    # The default encoding of files is not UTF-8.
    "LC_ALL": "C",
    "PYTHONCOERCECLOCALE": "0",
    "PYTHONUTF8": "0",
    "PYTHONIOENCODING": "cp1252",
}
FORMAT = """
from helpers.wording import unchanged
def format_row(row):  # Łódź
    return unchanged(row)
"""
PYTHON_CLIENT = """
import json, sys
import pandas
from tunefleet import Client, choice
from helpers.wording import unchanged

spec = json.loads(sys.argv[1])
spec["data"] |= {"train": pandas.DataFrame(spec["data"]["train"]), "format": lambda row: unchanged(row)}
spec["args"] |= {"max_steps": 1, "learning_rate": choice(1e-3, 1e-2, 1e-1), "weight_decay": choice(0, 0.1, 0.2)}
with Client() as client:
    sweep = client.submit(spec).wait()
    best, other = (sweep.runs[number] for number in (sweep.best().id, sweep.best().id % 9 + 1))
    found = {
        "states": list(sweep.results().state),
        "has history": not sweep.history().empty,
        "predictions": len(best.predictions()),
        "parameters": sorted(sweep.importance().parameter),
        "is the best ahead": best.compare(other).difference <= 0,
        "has weights": (best.export("model") / "adapter_model.safetensors").exists(),
    }
print(json.dumps(found))
"""


@pytest.fixture
def laptop(light_client, tmp_path, monkeypatch):
    """Makes the light client's home, for the given fleet or for none. Commands run in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/__init__.py").touch()
    (tmp_path / "helpers/wording.py").write_text("def unchanged(row):\n    return row\n")
    (tmp_path / "shaping.py").write_text(FORMAT)

    def make(fleet=None):
        variables = light_client.fleet_options | LIKE_WINDOWS | {"PATH": "/nowhere", "NO_PROXY": "127.0.0.1"}
        if fleet:
            variables["TUNEFLEET_URL"] = running_fleet(fleet.home).url
            variables["TUNEFLEET_TOKEN"] = (fleet.home / "token").read_text()
        return Fleet(tmp_path / "home", None, shm=tmp_path / "no shm", **variables)

    return make


def test_it_has_no_torch_and_takes_less_than_400_mb(light_client):
    assert light_client.own_packages() == ["tunefleet", "tunefleet_common"]
    assert not (light_client.site_packages / "torch").exists()
    assert light_client.size() < 400e6


def test_each_module_can_be_imported_but_those_behind_the_guard(laptop, light_client):
    folder = light_client.site_packages
    files = folder.glob("tunefleet/**/[!_]*.py")
    modules = {".".join(path.relative_to(folder).with_suffix("").parts) for path in files}
    guarded = {"tunefleet.fleet.local_daemon", "tunefleet.doctor.redis_server"}
    assert modules > guarded
    output_of(light_client.python, "-c", f"import {', '.join(modules - guarded)}", env=laptop().env)


def test_each_command_works_with_a_remote_fleet(laptop, fleet, spec, expected, tmp_path):
    client, name = laptop(fleet), "Łódź"
    two = {"name": name, "args": spec["args"] | {"seed": {"choice": [1, 2]}}}
    path = write_spec(tmp_path, spec | two | {"data": spec["data"] | {"format": "shaping.py:format_row"}})
    assert "would take" in client.cli("estimate", path).stdout
    sweep = json.loads(client.cli("run", path, "--json", "--history").stdout)
    assert (sweep["name"], sweep["state"]) == (name, "finished")
    reference = f".{sweep['id']}"  # Unlike Windows, this locale cannot pass the name as an argument.

    client.cli("export", reference, 1, "--to", "first", "--bundle", "--with-data")
    assert " to " in scores_on_the_card(tmp_path / "first")["eval_loss_per_token"][1]
    assert [path.read_text() for path in tmp_path.glob("first/bundle/code/*/shaping.py")] == [FORMAT]
    plain = expected(spec | {"args": spec["args"] | {"seed": 1}})
    assert_same(tmp_path / "first", sweep["runs"][0]["history"], plain)
    assert "needs the whole package" in client.cli("export", reference, "--merge", "--to", "merged", expect=2).stderr
    assert json.loads(client.cli("compare", f"{reference}:1", f"{reference}:2", "--json").stdout)["interval"]
    evaluate = ["evaluate", reference, 1, "--data", "eval.jsonl", "--predictions"]
    assert "`pip install pyarrow`" in client.cli(*evaluate, "rows.parquet", expect=2).stderr
    client.cli(*evaluate, "rows.csv")
    assert len(pandas.read_csv("rows.csv")) == len(EVAL)
    client.cli("report", reference, "--to", "report.html")
    assert "<title>" in Path("report.html").read_text()
    assert "loss" in client.cli("logs", reference, 1).stdout

    assert client.cli("submit", path).stdout == f"{name}\n"
    assert client.cli("clone", reference, 1, "--set", "args.learning_rate=1e-4").stdout == "3\n"
    client.cli("stop", reference)
    client.cli("resume", reference)
    assert client.cli("wait", reference).stdout.count("completed") >= 3
    confirmed = json.loads(client.cli("confirm", reference, "--top", 1, "--seeds", 3, "--json").stdout)
    assert len(confirmed["runs"]) > 3
    assert name in client.cli("status").stdout
    assert name in [json.loads(line)["name"] for line in client.cli("ls", "--json").stdout.splitlines()]
    client.cli("priority", reference, "low")
    assert "Freed " in client.cli("gc", reference, "--keep-top", 1).stdout
    client.cli("delete", reference, "--yes")
    assert name not in [each["name"] for each in fleet.status()["sweeps"]]

    assert "takes the token, and has 2 workers.\n0 problems, 0 warnings" in client.cli("doctor").stdout
    assert list(tmp_path.rglob(".partial-*")) == []


def test_the_python_client_works_with_a_remote_fleet(laptop, light_client, fleet, spec):
    said = output_of(light_client.python, "-c", PYTHON_CLIENT, json.dumps(spec | {"chunks": 1}), env=laptop(fleet).env)
    assert json.loads(said.splitlines()[-1]) == {
        "states": ["completed"] * 9,
        "has history": True,
        "predictions": len(EVAL),
        "parameters": ["args.learning_rate", "args.weight_decay"],
        "is the best ahead": True,
        "has weights": True,
    }


def test_a_trainer_class_must_name_its_base(laptop, fleet, spec, tmp_path):
    (tmp_path / "own.py").write_text("from trl import SFTTrainer\nclass Own(SFTTrainer): ...\n")
    client, path = laptop(fleet), write_spec(tmp_path, spec | {"trainer": "own.py:Own"})
    assert "{class: file.py:MyTrainer, base: sft}" in client.cli("run", path, expect=2).stderr
    write_spec(tmp_path, spec | {"trainer": {"class": "own.py:Own", "base": "sft"}})
    assert json.loads(client.cli("run", path, "--json").stdout)["runs"][0]["state"] == "completed"


def test_it_reads_each_kind_of_data_file(laptop):
    rows = [TRAIN[0] | {"prompt": "Łódź"}, TRAIN[1]]
    frame = pandas.DataFrame(rows)
    frame.to_csv("rows.csv", index=False)
    frame.to_csv("rows.tsv", index=False, sep="\t", encoding="utf-16", lineterminator="\r\n")
    frame.to_json("rows.json", orient="records", force_ascii=False)
    frame.to_parquet("more.parquet")
    frame.to_excel("rows.xlsx", index=False)
    Path("rows.jsonl.gz").write_bytes(gzip.compress(frame.to_json(orient="records", lines=True).encode()))
    Path("lines.txt").write_text("Łódź\n")
    client = laptop()
    assert list(map(json.loads, client.cli("data", "rows.*").stdout.splitlines())) == rows * 5
    assert "`pip install pyarrow`" in client.cli("data", "more.parquet", expect=2).stderr
    assert json.loads(client.cli("data", "lines.txt").stdout) == {"text": "Łódź"}


@pytest.mark.parametrize(
    ("command", "other_way"),
    [
        ("run sweep.yaml", "set TUNEFLEET_URL"),
        ("status", "set TUNEFLEET_URL"),
        ("up", "set TUNEFLEET_URL"),
        ("down", "set TUNEFLEET_URL"),
        ("check sweep.yaml", "tunefleet estimate"),
        ("controller", ""),
        ("worker", ""),
        ("selftest", ""),
    ],
)
def test_a_command_that_needs_more_says_what_to_install(laptop, spec, tmp_path, command, other_way):
    write_spec(tmp_path, spec)
    client = laptop()
    said = client.cli(*command.split(), expect=2).stderr
    assert "needs the whole package, and this is the light client" in said
    assert "`pip install .`" in said and other_way in said
    assert not client.home.exists()


def test_the_doctor_asks_for_a_fleets_address(laptop):
    said = " ".join(laptop().cli("doctor", expect=1).stdout.split())
    assert "This is the light client" in said and "ok Libraries All" in said
    assert "problem Controller TUNEFLEET_URL is not set" in said and said.endswith("1 problem, 0 warnings")


def test_a_path_on_the_workers_stays_as_it_is_on_windows(monkeypatch, tmp_path):
    monkeypatch.setattr(plain_values, "os", SimpleNamespace(path=ntpath, PathLike=os.PathLike, fspath=os.fspath))
    spec = {"model": {"name": "/models/tiny/", "tokenizer": Path("/models/words")}}
    assert plain_values.make_plain(spec, tmp_path) == {"model": {"name": "/models/tiny", "tokenizer": "/models/words"}}
