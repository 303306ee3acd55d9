"""A handle, an order or a repeated request changes only what its user meant."""

import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import RedisError

from support import cases
from support.fleets import Fleet, wait_until
from support.servers import TOKEN, running_controller, submit_rows
from tunefleet import Client, InputError, NotFoundError, choice
from tunefleet.fleet.api import Api
from tunefleet_common.protocol.messages import Heartbeat, Progress, WorkerInfo
from tunefleet_controller.__main__ import _listen


@pytest.fixture(scope="module")
def api(tmp_path_factory, fields):
    with running_controller(tmp_path_factory.mktemp("api"), fields) as api:
        yield api


def states(api, name):
    return [run["state"] for run in api.http.get(f"/sweeps/{name}").json()["runs"]]


def test_a_handle_stays_with_its_sweep_when_that_is_replaced(api, spec):
    client = Client(api.url, TOKEN)
    old = client.submit(spec)
    old_run = old.runs[1]
    new = client.submit(spec | {"args": spec["args"] | {"seed": choice(1, 2)}}, replace=True)
    assert (len(old.runs), old.name, old_run.state) == (1, f"{spec['name']}.1", "stopped")
    old_run.clone({"args.seed": 3})
    old.delete()
    assert [run.state for run in new.runs.values()] == ["waiting", "waiting"]
    with pytest.raises(NotFoundError, match="has been deleted"):
        old.stop()


def test_a_clone_whose_answer_was_a_503_is_made_once(api, model, monkeypatch):
    submit_rows(api, model, "in doubt").raise_for_status()
    commit, failures = api.controller.redis_records.commit, [RedisError("The answer to the commit was lost.")]

    def commit_without_an_answer(fleet, changes, commands, tasks, added, position):
        commit(fleet, changes, commands, tasks, added, position)
        if added.runs and failures:
            raise failures.pop()

    monkeypatch.setattr(api.controller.redis_records, "commit", commit_without_an_answer)
    assert Api(api.url, TOKEN).clone("in doubt", 1, {}, "fresh").id == 2
    assert (failures, len(states(api, "in doubt"))) == ([], 2)


def test_repeats_of_a_request_change_nothing_even_after_later_orders(api, model):
    def post(path, key, **body):
        return api.http.post(path, json=body, headers={"Idempotency-Key": key}).raise_for_status()

    first = submit_rows(api, model, "repeated")
    with ThreadPoolExecutor(4) as pool:
        clones = list(pool.map(lambda _: post("/sweeps/repeated/runs/1/clone", "a").json()["id"], range(4)))
    post("/sweeps/repeated/stop", "b")
    post("/sweeps/repeated/resume", "c")
    post("/sweeps/repeated/stop", "b")
    assert (clones, states(api, "repeated")) == ([2] * 4, ["waiting", "waiting"])

    replacing = {"content": first.request.content.replace(b'"user"', b'"replace":true,"user"')}
    replacing["headers"] = {"Idempotency-Key": "d", "Content-Type": "application/json"}
    ids = {api.http.post("/sweeps", **replacing).json()["id"] for _ in range(2)}
    assert (len(ids - {first.json()["id"]}), api.http.get("/sweeps/repeated.2").status_code) == (1, 404)
    post("/sweeps/repeated/delete", "e")
    submit_rows(api, model, "repeated").raise_for_status()
    post("/sweeps/repeated/delete", "e")
    assert states(api, "repeated") == ["waiting"]


@pytest.mark.parametrize(("undo_stop", "first"), [(True, "stopped"), (False, "waiting")])
def test_undoing_a_stop_of_the_whole_sweep_leaves_the_runs_that_were_stopped_by_id(api, model, undo_stop, first):
    submit_rows(api, model, name := f"undo {undo_stop}", args={"seed": {"choice": [1, 2]}}).raise_for_status()
    for verb, body in (("stop", {"runs": [1]}), ("stop", {}), ("resume", {"undo_stop": undo_stop})):
        api.http.post(f"/sweeps/{name}/{verb}", json=body).raise_for_status()
    assert states(api, name) == [first, "waiting"]


def test_deleting_someone_elses_sweep_names_its_owner(api, model, tmp_path):
    submit_rows(api, model, "theirs").raise_for_status()
    guest = Fleet(tmp_path, None, shm=tmp_path, TUNEFLEET_URL=api.url, TUNEFLEET_TOKEN=TOKEN, TUNEFLEET_USER="guest")
    assert "The sweep theirs belongs to owner" in guest.cli("delete", "theirs", expect=2).stderr
    assert "the sweep theirs belongs to owner" in guest.cli("delete", "theirs", "--yes").stderr


def test_the_apis_connections_do_not_wait_to_fill_a_packet():
    with _listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_evaluate_takes_the_runs_of_its_own_sweep_and_exports_are_readable_as_other_files(fleet, spec, tmp_path):
    sweep, other = (fleet.submit(spec | {"name": name, "chunks": 1}).wait() for name in ("scored", "not scored"))
    assert list(sweep.evaluate(cases.EVAL, runs=[sweep.best()])["run"]) == [1]
    with pytest.raises(InputError, match="is not a run of 'scored'"):
        sweep.evaluate(cases.EVAL, runs=[other.best()])
    (tmp_path / "any file").touch()
    for merge in (False, True):
        folder = sweep.best().export(tmp_path / str(merge), merge=merge)
        assert len({stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "any file", *folder.iterdir())}) == 1


def test_a_clone_whose_parent_is_deleted_while_it_waits_says_so(tmp_path, fields, model):
    with running_controller(tmp_path, fields) as api, ThreadPoolExecutor(1) as pool:
        submit_rows(api, model, "parent").raise_for_status()
        info = WorkerInfo(id="w", name="here.cpu0", host="h", device="CPU", session="s")
        api.controller.apply([Heartbeat(worker=info, pid=1)])
        with api.controller.reading() as fleet:
            lease = fleet.workers["w"].lease
        api.controller.apply([Progress(lease=lease.id, step=3, total_steps=9, rows=[])])
        cloning = pool.submit(Api(api.url, TOKEN).clone, "parent", 1, {}, "weights")
        wait_until(lambda: lease.interrupted)
        api.http.post("/sweeps/parent/delete", json={"runs": [1]}).raise_for_status()
        with pytest.raises(NotFoundError, match="Run 1 has been deleted meanwhile"):
            cloning.result()
