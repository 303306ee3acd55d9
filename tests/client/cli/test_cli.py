"""The commands, as a user types them."""

import json
import os
import pty
import re
import signal
import subprocess

import pytest

from support import cases
from support.fleets import wait_until, write_spec
from support.plain import assert_same, read_weights
from tunefleet import choice


def test_run_starts_a_fleet_ranks_and_leaves_nothing_but_results(new_fleet, spec, tmp_path):
    fleet, spec["name"] = new_fleet(), "menu"
    spec["args"]["learning_rate"] = choice(1e-4, 1e-2)
    (tmp_path / "tunefleet_common.py").write_text("raise SystemExit('shadowed')")
    result = fleet.cli("run", write_spec(tmp_path, spec), "--workers", 2, cwd=tmp_path)
    fleet.assert_nothing_left()
    *table, best = result.stdout.splitlines()
    assert [line.split()[:3] for line in table[2:]] == [
        ["1", "2", "learning_rate=0.01"],
        ["2", "1", "learning_rate=0.0001"],
    ]
    assert table[1].split()[-3:] == ["tok/s", "TFLOP/s", "memory"]
    assert re.search(r" [\d,]+ +[\d.e-]+ +[\d.,]+ [MG]iB$", table[2].rstrip())
    assert "menu run 2 (learning_rate=0.01): step 12/12" in result.stderr
    assert not re.search("\x1b|Tokenizing|Loading weights|Warning", result.stdout + result.stderr)

    status = json.loads(fleet.cli("status", "--json").stdout)
    sweep = json.loads(fleet.cli("wait", "menu", "--json", "--history").stdout)
    brief = {"id": sweep["id"], "name": "menu", "state": "finished", "owner": sweep["owner"]}
    brief |= {"priority": "normal", "runs": 2, "failed_runs": 0, "waits_behind": []}
    assert status == {"workers": [], "sweeps": [brief]}
    assert (sweep["best"], best) == (2, f"Best model (run 2): {sweep['runs'][1]['model']}")
    assert [len(sweep["runs"][0][key]) for key in ("history", "chunks")] == [13, 8]
    assert "history" not in json.loads(fleet.cli("status", "menu", "--json").stdout)["runs"][0]
    assert "Tokenizing" in fleet.cli("logs", "menu").stdout
    assert re.search(r"Dashboard: http://127.0.0.1:\d+/#login=\S+&sweep=menu", result.stderr)
    fleet.cli("report", "menu", "--to", tmp_path / "menu.html")
    held = json.loads(re.search('application/json">(.*?)</script>', (tmp_path / "menu.html").read_text())[1])
    assert held["curves"]["loss"][0]["values"] == [row["loss"] for row in sweep["runs"][0]["history"][1:]]
    assert held["runs"]["2"]["config"]["args"]["learning_rate"] == 1e-2
    assert "is not an HTML page" in fleet.cli("report", "menu", "--to", tmp_path / "train.jsonl", expect=2).stderr
    fleet.cli("export", "menu", "--to", tmp_path / "best")
    exported, stored = read_weights(tmp_path / "best"), read_weights(sweep["runs"][1]["model"])
    assert all(exported[name].equal(stored[name]) for name in stored)
    fleet.assert_nothing_left()


SLOW = """
import os, time, transformers
class Slow(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        time.sleep(float(os.environ["STEP_SECONDS"]))
def slow(*_):
    return {"callbacks": [Slow()]}
"""


def test_ctrl_c_and_down_checkpoint_and_the_sweep_goes_on_exactly(new_fleet, spec, tmp_path, expected):
    fleet, spec["name"] = new_fleet(), "long"
    spec["args"] |= {"num_train_epochs": 20, "logging_steps": 7}
    (tmp_path / "slow.py").write_text(SLOW)
    path, fleet.env["STEP_SECONDS"] = (
        write_spec(tmp_path, spec | {"chunks": 2, "trainer_kwargs": "slow.py:slow"}),
        "0.3",
    )

    def step():
        return fleet.sweep("long")["runs"][0]["step"] if fleet.status()["sweeps"] else 0

    running = fleet.spawn("run", path, "--workers", 1)
    wait_until(lambda: (fleet.home / "fleet.json").exists() and step() > 1)
    running.send_signal(signal.SIGINT)
    assert "Checkpointing and stopping" in running.communicate()[1]
    assert running.returncode == 130
    fleet.assert_nothing_left()
    stops = [step()]
    assert "`tunefleet up` resumes training" in fleet.cli("wait", "long", expect=1).stderr

    addresses = fleet.cli("up", "--workers", 1).stdout
    wait_until(lambda: step() > stops[0])
    fleet.cli("down")
    fleet.assert_nothing_left()
    stops.append(step())
    for name in ("Dashboard", "API", "MLflow", "Flower"):
        assert re.search(rf"{name} +http://127.0.0.1:\d+", addresses)
    assert re.search(r"Worker +\S+.cpu0 on CPU", addresses)

    fleet.env["STEP_SECONDS"] = "0"
    (run,) = json.loads(fleet.cli("run", path, "--json", "--history", "--workers", 1).stdout)["runs"]
    assert 1 < stops[0] < stops[1] < 120
    assert [chunk["to_step"] for chunk in run["chunks"]] == sorted({*stops, 60, 120})
    assert run["retries"] == 0
    assert_same(run["model"], run["history"], expected(spec))


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_status_can_be_watched(fleet, spec, options):
    with fleet.spawn("status", "--watch", *options) as watching:
        try:
            watching.stdout.readline()
            name = fleet.submit(spec | {"name": f"watched{len(options)}"}).wait().name
            wait_until(lambda: re.search(rf'{name}(\s+|","state":")finished', watching.stdout.readline()), pause=0)
        finally:
            watching.send_signal(signal.SIGINT)
        assert (watching.wait(60), "Traceback" in watching.stderr.read()) == (130, False)


def test_a_second_up_prints_the_addresses_again(fleet):
    again = fleet.cli("up")
    assert ("up already" in again.stderr, fleet.addresses["Flower"] in again.stdout) == (True, True)


def test_a_run_that_raises_fails_alone(fleet, spec, tmp_path):
    spec |= {"name": "one-bad", "lora": cases.LORA | {"target_modules": choice(["no_such_proj"], ["q_proj"])}}
    result = fleet.cli("run", write_spec(tmp_path, spec), "--json", expect=1)
    bad, good = json.loads(result.stdout)["runs"]
    assert (bad["state"], bad["retries"], good["state"]) == ("failed", 0, "completed")
    assert "no_such_proj" in bad["error"]
    assert "tunefleet logs one-bad 1" in result.stderr
    assert re.search(r"^one-bad +1 failed ", fleet.cli("status").stdout, re.MULTILINE)
    assert "Traceback" in fleet.cli("logs", "one-bad", 1).stdout
    assert "Traceback" not in fleet.cli("logs", "one-bad", 2).stdout
    assert "is failed, so it has no model" in fleet.cli("export", "one-bad", 1, "--to", tmp_path / "o", expect=2).stderr


def test_submit_returns_and_ctrl_c_only_detaches_from_a_fleet_that_was_up(fleet, spec, tmp_path):
    spec["args"]["num_train_epochs"] = 15
    path = write_spec(tmp_path, spec | {"name": "detached"})
    running = fleet.spawn("run", path)
    wait_until(lambda: "Submitted" in running.stderr.readline())
    running.send_signal(signal.SIGINT)
    assert running.wait() == 130
    assert fleet.cli("submit", path).stdout == "detached\n"
    assert json.loads(fleet.cli("wait", "detached", "--json").stdout)["runs"][0]["state"] == "completed"


def test_a_terminal_gets_a_live_table(fleet, spec, tmp_path):
    spec["args"] |= {"num_train_epochs": 15, "learning_rate": choice(1e-3, 1e-2)}
    ours, theirs = pty.openpty()
    path, environment = write_spec(tmp_path, spec), fleet.env | {"TERM": "xterm", "COLUMNS": "120"}
    running = fleet.spawn("run", path, stderr=theirs, stdout=subprocess.DEVNULL, env=environment)
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError, match="Input/output"):  # How a terminal says that its program has ended.
        while True:
            screen += os.read(ours, 65536)
    os.close(ours)
    assert running.wait() == 0
    for shown in ("progress", r"\d+/90", "[▁▂▃▄▅▆▇█]{8}", "eval_loss", "tok/s", r"about \dm\d\ds left"):
        assert re.search(shown, screen.decode())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("args.learning_rte=1", "Did you mean 'learning_rate'?"),
        ("args.max_steps=many", "expected a whole number"),
        ("data.train=trian.jsonl", "Did you mean 'train.jsonl'?"),
        ("data.columns.prompt=question", "The columns are: completion, prompt"),
        ("data.train=empty.csv", "empty.csv has no rows"),
        ("model=./no-model", "the workers see no folder"),
        ("model=.", "has no config.json"),
        ("model=not a name!", "cannot be had from the Hugging Face Hub"),
        ("args.max_length=2", "leaves no train row with anything to learn from"),
        ("chunks", "expected KEY=VALUE"),
    ],
)
def test_bad_input_exits_with_2_and_says_why(fleet, spec, tmp_path, override, message):
    (tmp_path / "empty.csv").write_text("prompt,completion\n")
    assert message in fleet.cli("run", write_spec(tmp_path, spec), "--set", override, expect=2).stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["run", "gone.yaml"], {}, "gone.yaml: No such file"),
        (["status", "nothing"], {}, "There is no sweep named 'nothing'"),
        (["up", "--gpus", "3"], {}, "There is no GPU '3'"),
        (["status"], {"TUNEFLEET_LIVE_BUDGET": "lots"}, "TUNEFLEET_LIVE_BUDGET=lots"),
        (["status"], {"TUNEFLEET_URL": "http://127.0.0.1:1"}, "There is no token"),
        (["controller"], {}, "TUNEFLEET_REDIS_URL is not set"),
        (["worker"], {"TUNEFLEET_REDIS_URL": "localhost"}, "not a Redis URL"),
    ],
)
def test_a_wrong_command_starts_nothing(new_fleet, arguments, variables, message):
    fleet = new_fleet()
    fleet.env, clean = fleet.env | variables, fleet.env
    assert message in fleet.cli(*arguments, expect=2).stderr
    fleet.env = clean
    fleet.assert_nothing_left()
