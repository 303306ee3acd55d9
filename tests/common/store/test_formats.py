"""What an earlier release stored opens and goes on. What a later one stored is refused, and left as it is."""

import contextlib
import json
import subprocess
import tarfile
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from support import ALL_CASES, ROOT, functions, hub
from support.exports import bundle_spec, scores_on_the_card
from support.fleets import Fleet, free_port, wait_until
from support.plain import read_weights
from support.stored import COLLECTED, FROM_A_BUNDLE, IN_ROUNDS, OWN_CLASS, SHARDED, SPECS, hub_variables
from tunefleet.fleet.local_control import redis_server
from tunefleet_common.protocol import broker
from tunefleet_common.store import formats, layout
from tunefleet_controller.persistence.redis_records import RUN
from tunefleet_gpuworker.state.snapshot_files import read_values
from tunefleet_gpuworker.tasks.failures import cause_of

HOMES = sorted((ROOT / "tests/stored").glob("format-*.tar.gz"))


def holds(now, then):
    """Whether all that was there still is. A later release may add keys."""
    if isinstance(then, dict):
        return all(holds(now[key], value) for key, value in then.items())
    return len(now) == len(then) and all(map(holds, now, then)) if isinstance(then, list) else now == then


def test_there_is_a_stored_home_for_each_format():
    latest = max(formats.RECORDS, formats.STORE, formats.SNAPSHOT)
    assert [path.name for path in HOMES] == [f"format-{number}.tar.gz" for number in range(1, latest + 1)]


@pytest.mark.parametrize("archive", HOMES, ids=lambda path: path.name)
def test_a_stored_home_opens_whole_and_goes_on(archive, tmp_path, fields, expected):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    stored = json.loads((tmp_path / "views.json").read_text().replace("HOME", str(tmp_path / "home")))
    # Format 4 has the same snapshots as format 3, whose home shows that these sweeps go on.
    left_out = [] if ALL_CASES or archive.name != "format-4.tar.gz" else [SHARDED, IN_ROUNDS, OWN_CLASS]
    going_on = stored.keys() - {spec["name"] for spec in left_out}
    has_group = SHARDED["name"] in going_on
    with hub.serving({"team/tiny": tmp_path / "model"}) as url:
        fleet = Fleet(tmp_path / "home", fields, 1 + has_group, TUNEFLEET_USER="owner", **hub_variables(url, tmp_path))
        with contextlib.closing(fleet):
            assert all(holds(fleet.sweep(name), view) for name, view in stored.items())
            listed = fleet.client().ls(since="2026-01-01").set_index("name")
            assert listed.index.sort_values().tolist() == sorted(stored)
            assert (listed.device_hours > 0).all() and (listed.bytes > 0).all()
            exported = fleet.client().sweep("finished").runs[1].export(tmp_path / "out", bundle=True, with_data=True)
            assert scores_on_the_card(exported)["eval_loss"][0] == f"{stored['finished']['runs'][0]['score']:.4f}"
            client = fleet.start().client()
            for name in stored.keys() & {"finished", COLLECTED["name"], FROM_A_BUNDLE}:
                assert holds(fleet.sweep(name), stored[name])
            assert (fleet.home / "store" / layout.FORMAT).read_text() == f"{formats.STORE}\n"
            again = fleet.train(bundle_spec(exported, name="from its bundle", chunks=1))["runs"][0]
            torch.testing.assert_close(read_weights(again["model"]), read_weights(exported), rtol=0, atol=1e-5)
            client.sweep("dpo").resume()
            assert len(fleet.submit(SPECS["finished"]).runs) == 2
            for name in SPECS:
                run, before = fleet.sweep(client.sweep(name).wait(timeout=300).name)["runs"][0], stored[name]["runs"][0]
                assert (run["state"], run["retries"]) == ("completed", 0)
                assert holds(run["history"][: len(before["history"])], before["history"])
                assert holds(run["chunks"][: len(before["chunks"])], before["chunks"])
                assert [chunk["from_step"] for chunk in run["chunks"]].count(0) == 1
                rewards = {"rewards": [functions.distinct_letters]} if name == "grpo" else {}
                plain = expected(SPECS[name] | rewards | {"model": str(tmp_path / "model")})
                # The first steps were taken on whatever processor stored the home, so the last bits may differ.
                torch.testing.assert_close(read_weights(run["model"]), plain.weights, rtol=0, atol=1e-5)
            (collected,) = client.gc("finished", keep_top=1, older_than="1s").sweeps
            assert len(collected.freed_runs) == len(collected.kept_runs) == 1
            if has_group:
                again = fleet.train(SHARDED | {"name": "from its start"})["runs"][0]
                run = fleet.sweep(client.sweep(SHARDED["name"]).wait(timeout=300).name)["runs"][0]
                assert [chunk["from_step"] for chunk in run["chunks"]].count(0) == 1
                torch.testing.assert_close(read_weights(run["model"]), read_weights(again["model"]), rtol=0, atol=1e-5)
            if IN_ROUNDS["name"] in going_on:
                (sweep := client.sweep(IN_ROUNDS["name"])).resume()
                runs = fleet.sweep(sweep.wait(timeout=300).name)["runs"]
                assert [run["state"] for run in runs] == ["pruned", "pruned", "completed"]
                assert sweep.runs[1].export(tmp_path / "set aside").is_dir()
            if OWN_CLASS["name"] in going_on:
                sweep = client.sweep(OWN_CLASS["name"])
                sweep.runs[1].clone({"args.run_name": "from its start"}, start="fresh")
                run, again = fleet.sweep(sweep.wait(timeout=300).name)["runs"]
                assert [chunk["from_step"] for chunk in run["chunks"]].count(0) == 1
                torch.testing.assert_close(read_weights(run["model"]), read_weights(again["model"]), rtol=0, atol=1e-5)


def leaves(record):
    groups = ("saves", "failures", "progress", "pruning")
    values = [value for name, value in record.items() if name not in groups]
    return Counter(map(json.dumps, values + [value for group in groups for value in record.get(group, {}).values()]))


def test_each_field_of_a_format_1_run_is_carried_over():
    with tarfile.open(HOMES[0]) as tar:
        name = next(name for name in tar.getnames() if name.endswith("/records.json"))
        record = json.load(tar.extractfile(name))["runs"][0]
    counts = [field for field, value in record.items() if type(value) is int]
    record |= {field: 1000 + number for number, field in enumerate(counts)}
    record |= {"alone": True, "spared": True, "outgrown": 7, "strikes": {"crash": 2}, "rungs": {"0.25": 1.5}}
    record |= {field: True for field, value in record.items() if value is False}
    migrated = json.loads(RUN.dump_json(run := RUN.validate_json(json.dumps(record))))
    assert RUN.validate_json(json.dumps(migrated)) == run
    for added in ("logged", "parts"):  # Format 1 has no such fields.
        del migrated["saves"]["checkpoint"][added]
    assert leaves(record) - leaves(migrated) == Counter()
    assert (run.failures.since_commit, run.pruning.rung_scores) == ({"crash": 2}, {0.25: 1.5})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", ["status", "up", "controller", "worker"])
def test_a_newer_store_is_refused_and_untouched(new_fleet, command):
    fleet = new_fleet(TUNEFLEET_REDIS_URL="unix:///nowhere")
    (store := fleet.home / "store").mkdir()
    (store / layout.FORMAT).write_text(f"{formats.STORE + 1}\n")
    before = contents(store)
    assert "written by a newer release" in fleet.cli(command, expect=2).stderr
    assert contents(store) == before


def test_newer_records_are_refused_and_untouched(new_fleet, tmp_path):
    fleet = new_fleet(TUNEFLEET_REDIS_URL=f"unix://{(socket := tmp_path / 's')}")
    with subprocess.Popen([redis_server(), "--port", "0", "--unixsocket", socket, "--save", ""]) as server:
        try:
            wait_until(socket.exists)
            redis = broker.connect(fleet.env["TUNEFLEET_REDIS_URL"], patient=True)
            redis.set(formats.RECORDS_KEY, formats.RECORDS + 1)
            assert "written by a newer release" in fleet.cli("up", expect=1).stderr
            for command in (["controller", "--port", free_port()], ["worker"]):
                assert "written by a newer release" in fleet.cli(*command, expect=2).stderr
            assert (redis.keys(), redis.get(formats.RECORDS_KEY)) == ([formats.RECORDS_KEY], str(formats.RECORDS + 1))
        finally:
            server.terminate()


def test_a_newer_snapshot_fails_its_run_and_is_not_taken_for_a_damaged_one(tmp_path):
    save_file({}, tmp_path / "state", {"tunefleet": str(formats.SNAPSHOT + 1)})
    with pytest.raises(formats.NewerFormat, match="Upgrade tunefleet") as refusal:
        read_values(tmp_path / "state")
    assert cause_of(refusal.value) == "exception"
