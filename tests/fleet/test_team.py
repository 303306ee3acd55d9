"""Priorities, `ls`, `gc` and a webhook on real fleets, through the commands."""

import json

from support.fleets import found, wait_until, write_spec
from support.gates import gated, wait_at
from support.plain import assert_same
from support.webhook import SECRET, listening
from tunefleet import choice


def with_args(spec, **args):
    return spec | {"args": spec["args"] | args}


def test_an_urgent_sweep_takes_over_at_the_next_step_and_both_stay_exact(fleet, spec, expected, tmp_path):
    spec |= {"chunks": 1}
    both = with_args(spec, seed=choice(1, 2))
    slow = fleet.submit(gated(both, slow_gate := tmp_path / "slow", step=3))
    wait_at(slow_gate, runs=2)
    urgent = fleet.submit(gated(both | {"name": "urgent"}, urgent_gate := tmp_path / "urgent", step=1))
    assert f"urgent waits behind {slow.name} (" in fleet.cli("status", "urgent").stderr
    fleet.cli("priority", "urgent", "high")
    slow_gate.unlink()
    wait_at(urgent_gate, runs=2)
    assert [run.step for run in slow.runs.values()] == [3, 3]
    assert fleet.sweep(slow.name)["waits_behind"][0] | {"owner": ""} == {
        "name": "urgent",
        "owner": "",
        "priority": "high",
    }
    urgent_gate.unlink()
    for sweep in (urgent, slow):
        for run, seed in zip(fleet.sweep(sweep.wait().name)["runs"], (1, 2), strict=True):
            assert_same(run["model"], run["history"], expected(with_args(spec, seed=seed)))
            assert run["retries"] == 0


def test_after_gc_the_winner_is_cloned_and_chained_as_before(fleet, spec, expected):
    spec = with_args(spec, max_steps=4, lr_scheduler_type="constant") | {"chunks": 1}
    spec["data"] = spec["data"] | {"limit": 21}  # No other test's sweep shares these rows' cache.
    sweep = fleet.submit(with_args(spec, learning_rate=choice(5e-3, 1e-5)) | {"select": "best", "tags": "gc"}).wait()
    before = fleet.sweep(sweep.name)
    folder = fleet.home / "store" / "sweeps" / before["id"]
    wait_until(lambda: len(found(folder, "runs/*/checkpoints/*")) == 2)
    (listed,) = map(json.loads, fleet.cli("ls", "--tag", "gc", "--since", "1d", "--json").stdout.splitlines())
    assert (listed["best_score"], listed["device_hours"] > 0) == (before["runs"][0]["score"], True)

    report = json.loads(fleet.cli("gc", sweep.name, "--keep-top", 1, "--json").stdout)
    assert (report["sweeps"][0]["freed_runs"], report["cache_bytes"] > 0) == ([2], True)
    assert found(folder, "runs/2/models/*") == found(folder, "runs/2/checkpoints/*") == []
    before["runs"][1] |= {"model": None, "models": {}, "is_freed": True}
    assert fleet.sweep(sweep.name) == before
    assert sweep.runs[1].compare(sweep.runs[2]).shared_rows == 5

    child = fleet.train(with_args(spec, max_steps=1) | {"name": "after gc", "model": {"sweep": sweep.name, "top": 2}})
    assert [run["state"] for run in child["runs"]] == ["completed", "stopped"]
    assert "`tunefleet gc` has left" in child["runs"][1]["reason"]
    clone = sweep.runs[1].clone({"args.max_steps": 6}, start="state")
    run = fleet.sweep(sweep.wait().name)["runs"][clone.id - 1]
    rows = {"train": spec["data"]["train"][:21], "eval": spec["data"]["eval"]}
    assert_same(run["model"], run["history"], expected(with_args(spec, max_steps=6) | {"data": rows}))


def test_a_client_says_once_that_the_fleet_keeps_its_workers(fleet, spec, capsys):
    sweep = fleet.submit(spec)
    sweep.set_priority("low")
    sweep.delete()
    assert capsys.readouterr().err.count("The fleet is up already") == 1


def test_a_fleet_that_ends_with_its_sweep_still_tells_the_webhook_that_dot_env_names(new_fleet, spec, tmp_path):
    fleet, path = new_fleet(NO_PROXY="127.0.0.1"), write_spec(tmp_path, spec | {"notify": "TEAM_WEBHOOK", "chunks": 1})
    with listening() as heard:
        heard.statuses.append(404)
        (tmp_path / ".env").write_text(f"TEAM_WEBHOOK={heard.address}\n")
        fleet.cli("run", path, "--workers", 1, "--priority", "low", cwd=tmp_path)
    (text,) = heard.texts
    assert "has finished" in text and "Best: run 1, with eval_loss" in text
    assert "has not been told, because it answered 404" in fleet.cli("status", spec["name"]).stderr
    heading, row = fleet.cli("ls").stdout.splitlines()
    assert heading.split() == ["sweep", "owner", "submitted", "state", "runs", "best", "device", "hours", "size"]
    assert row.startswith(spec["name"]) and " finished " in row and " eval_loss " in row
    assert not any(SECRET.encode() in path.read_bytes() for path in found(fleet.home, "**") if path.is_file())
