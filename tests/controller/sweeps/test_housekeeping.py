"""`ls` and `gc` on a controller whose runs are played, with files in its store."""

import time
from datetime import date, timedelta
from types import SimpleNamespace

import pytest
from rich.text import Text

from support.made_up_views import made_up_run, made_up_sweep
from support.played import PlayedSweep
from support.servers import TOKEN, submit_rows
from tunefleet import Client, InputError, NotFoundError, choice
from tunefleet.cli import housekeeping
from tunefleet_common.protocol import broker
from tunefleet_common.protocol import messages as m
from tunefleet_common.store import data_cache, layout
from tunefleet_controller.scheduler.events import RoundPlanned, Stop
from tunefleet_controller.sweeps.garbage import winners

CHECKPOINT, MODEL = 3000, 1000
"""Their sizes."""
WORKER = m.WorkerInfo(id="w", name="here.cpu0", host="h", device="CPU", session="s")
DAY = 86_400


@pytest.fixture
def client(api, monkeypatch):
    monkeypatch.setenv("TUNEFLEET_USER", "owner")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return Client(api.url, TOKEN)


def finish_chunk(api, step=4, days_ago=0):
    """As a worker, takes the next run to `step` of 4. A run's loss is its id. Returns False if no run waits."""
    api.controller.apply([m.Heartbeat(worker=WORKER, pid=1)])
    with api.controller.reading() as fleet:
        if (lease := fleet.workers["w"].lease) is None:
            return False
    run, at = lease.run, time.time() - days_ago * DAY
    model, checkpoint = layout.model(run, step, lease.id), layout.checkpoint(run, lease.id)
    if step == 4 or lease.only_model:
        api.store.write(f"{model}/adapter_model.safetensors", bytes(MODEL - 29))
        api.store.write(f"{model}/tunefleet.json", b'{"model": {"dtype": "auto"}} ')
    if lease.only_model:
        api.controller.apply([m.ModelWritten(lease=lease.id, step=step, location=model), m.ChunkDone(lease=lease.id)])
        return True
    api.store.write(checkpoint, bytes(CHECKPOINT))
    state = m.Saved(id=lease.id, step=step, host=None, location=checkpoint, bytes=CHECKPOINT, checksum="")
    span = m.ChunkSpan(worker=WORKER.name, from_step=0, to_step=step, first_step_at=at - 1, last_step_at=at)
    rows = [m.Row(step=step, at=at, values={"loss": run.run})]
    done = m.ChunkDone(lease=lease.id, state=state, span=span, model=model if step == 4 else None)
    api.controller.apply([m.Progress(lease=lease.id, step=step, total_steps=4, rows=rows), done])
    return True


def finish_all(api, **options):
    while finish_chunk(api, **options):
        pass
    api.controller.apply([m.Left(worker="w")])


@pytest.fixture
def submit(api, model, client):
    def submit(name="sweep", runs=5, model=model, **spec):
        spec = {"objective": {"loss": "min"}, "args": {"learning_rate": choice(*range(1, runs + 1))}} | spec
        submit_rows(api, model, name, **spec).raise_for_status()
        return client.sweep(name)

    return submit


def with_files(api, sweep):
    files = api.store.files(f"{layout.sweep(sweep._id)}/runs")
    return sorted({int(name.partition("/")[0]) for name in files if "/models/" in name or "/checkpoints/" in name})


def test_gc_frees_what_it_said_it_would_and_keeps_all_results(api, client, submit):
    sweep = submit()
    finish_all(api)
    results, history = sweep.results(), sweep.history()
    planned = client.gc(dry_run=True)
    assert with_files(api, sweep) == [1, 2, 3, 4, 5]
    (freed,) = client.gc().sweeps
    assert planned.sweeps == [freed]
    assert (freed.freed_runs, freed.kept_runs, freed.bytes) == ([4, 5], [1, 2, 3], 2 * (CHECKPOINT + MODEL))
    assert with_files(api, sweep) == [1, 2, 3]
    assert client.gc().bytes == 0
    assert client.gc(sweep, keep_top=1).sweeps[0].freed_runs == [2, 3]
    assert with_files(api, sweep) == [1]
    assert sweep.results().equals(results) and sweep.history().equals(history)


def test_a_freed_run_says_so_and_its_clone_keeps_its_own_state(api, client, submit, tmp_path):
    sweep = submit(runs=2)
    finish_all(api)
    clone = sweep.runs[2].clone({"args.max_steps": 8}, start="state")
    api.controller.apply([Stop(sweep._id)])
    finish_all(api)
    (freed,) = client.gc(keep_top=1).sweeps
    assert (freed.freed_runs, freed.bytes) == ([2], MODEL)  # The clone has a link to the checkpoint.
    assert with_files(api, sweep) == [1, clone.id]
    lost = sweep.runs[2]
    for refused in (
        lambda: lost.export(tmp_path / "lost"),
        lambda: lost.export(tmp_path / "lost", step="best"),
        lambda: lost.clone(start="weights"),
        lambda: sweep.evaluate([{"text": "a"}], [2]),
        lost.resume,
    ):
        with pytest.raises(InputError, match="`tunefleet gc` has freed"):
            refused()
    assert lost.clone({"args.seed": 2}).state == "waiting"


def test_a_run_that_was_stopped_by_its_id_has_lost_and_one_that_stopped_with_its_sweep_has_not(api, client, submit):
    sweep = submit(runs=3)
    for _ in range(3):
        finish_chunk(api, step=2)
    api.controller.apply([Stop(sweep._id, [2]), Stop(sweep._id), m.Left(worker="w")])
    finish_all(api, step=2)
    assert client.gc(keep_top=1).sweeps[0].freed_runs == [2]
    sweep.resume()
    assert [(run.state, run.step) for run in sweep.runs.values()] == [("waiting", 2), ("stopped", 2), ("waiting", 2)]


def test_gc_leaves_sweeps_that_train_are_new_are_awaited_or_are_another_users(api, client, submit, monkeypatch):
    submit("old")
    finish_all(api, days_ago=10)
    submit("new"), submit("parent")
    finish_all(api, days_ago=1)
    submit("child", model={"sweep": "parent", "top": 5}, runs=1).stop()
    submit("training")
    outcomes = {each.name: each.skipped or each.freed_runs for each in client.gc(older_than="7d").sweeps}
    assert outcomes == {
        "old": [4, 5],
        "new": "it is not that old",
        "parent": "child has yet to take models from it",
        "child": "it is not that old",
        "training": "it is still training",
    }
    monkeypatch.setenv("TUNEFLEET_USER", "guest")
    assert Client(api.url, TOKEN).gc(keep_top=1).sweeps == []
    assert Client(api.url, TOKEN).gc("new").sweeps[0].freed_runs == [4, 5]


def test_a_freed_configuration_that_wins_later_is_exported_by_a_seed_that_has_a_model(api, client, submit):
    sweep = submit(runs=3)
    finish_all(api)
    client.gc(keep_top=1)
    sweep.runs[1].delete()
    assert "Run 2 has become the best, but cannot be exported" in sweep._view().notices[0]
    api.http.post("/sweeps/sweep/confirm", json={"top": 2, "seeds": 2}).raise_for_status()
    finish_all(api)
    assert (sweep.best().id, sweep.best().parent, sweep._view().run(4).mean) == (4, 2, 3)
    assert client.gc(keep_top=1).sweeps[0].kept_runs == [4]


def test_gc_keeps_the_runs_that_a_stopped_sweeps_rounds_may_bring_back(api, client, submit):
    sweep = submit(runs=3, prune="auto")
    api.controller.apply([RoundPlanned(sweep._id, 0.5, [1, 2, 3], {})])
    finish_all(api, step=2)
    api.controller.apply([RoundPlanned(sweep._id, 1, [1], {2: "it lags", 3: "it lags"})])
    finish_all(api)
    sweep.stop()
    assert client.gc(keep_top=1).sweeps[0].kept_runs == [1, 2, 3]
    sweep.resume()
    api.controller.apply([RoundPlanned(sweep._id, 1, [], {})])
    assert client.gc(keep_top=1).sweeps[0].kept_runs == [1]


def test_in_a_terminal_gc_asks_and_frees_no_more_than_it_has_shown(api, client, submit, monkeypatch):
    sweep = submit(runs=2)
    finish_all(api)

    def answer():
        sweep.runs[1].clone({"args.seed": 2})
        finish_all(api)
        return answers.pop(0)

    answers = ["n", "y"]
    monkeypatch.setenv("TUNEFLEET_URL", api.url)
    monkeypatch.setenv("TUNEFLEET_TOKEN", TOKEN)
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True, readline=answer))
    with pytest.raises(InputError, match="Nothing was deleted"):
        housekeeping.gc([], 1, None, dry_run=False, yes=False, json=False)
    assert with_files(api, sweep) == [1, 2, 3]
    housekeeping.gc([], 1, None, dry_run=False, yes=False, json=False)
    assert with_files(api, sweep) == [1, 4]


def test_gc_names_another_owner_before_it_asks(api, client, submit, monkeypatch, capsys):
    sweep = submit(runs=2)
    finish_all(api)
    for name, value in {"URL": api.url, "TOKEN": TOKEN, "USER": "guest"}.items():
        monkeypatch.setenv(f"TUNEFLEET_{name}", value)
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True, readline=lambda: "n"))
    with pytest.raises(InputError, match="Nothing was deleted"):
        housekeeping.gc([sweep.name], 1, None, dry_run=False, yes=False, json=False)
    assert f"the sweep {sweep.name} belongs to" in capsys.readouterr().err


def test_tokenized_data_stays_for_as_long_as_any_sweep_may_need_it(api, client, submit):
    done = submit("done", runs=1)
    finish_all(api)
    (key,) = api.redis.smembers(broker.data_key(done._id))
    (folder := api.home / "cache" / data_cache.FOLDER / f"{key}-2").mkdir(parents=True)
    (folder / "train.arrow").write_bytes(bytes(500))
    other = submit("same data", runs=1)
    assert (client.gc().cache_bytes, folder.exists()) == (0, True)
    finish_all(api)
    done.runs[1].clone({"args.seed": 2})
    assert (client.gc(other).cache_bytes, folder.exists()) == (0, True)
    finish_all(api)
    assert (client.gc(dry_run=True).cache_bytes, folder.exists()) == (500, True)
    assert (client.gc().cache_bytes, folder.exists()) == (500, False)


def test_by_default_no_run_has_lost_that_is_tied_or_leads_or_is_a_winners_seed():
    runs = [made_up_run(id, {}, score=id) for id in range(1, 9)]
    runs[1].configuration = runs[7].configuration = 2
    runs[7].score = 2
    runs[5].tied = True
    runs[6].state, runs[6].score = "stopped", 0.5
    sweep = made_up_sweep(runs)
    assert winners(sweep, None) == {1, 2, 8, 3, 6, 7}
    assert winners(sweep, 2) == {1, 2, 8}


def test_ls_gives_each_sweeps_costs_and_filters(api, client, submit):
    first = submit("first", runs=2, tags=["pilot", "légal <b>"], priority="low")
    finish_all(api)
    submit("second", tags="pilot")
    listed = client.ls()
    assert list(listed.name) == ["second", "first"]
    row = listed.iloc[1]
    assert (row.owner, row.state, row.priority, row.runs) == ("owner", "finished", "low", 2)
    assert (row.metric, row.best, row.best_score) == ("loss", 1, 1)
    assert row.bytes == sum(api.store.files(layout.sweep(first._id)).values()) > 2 * (CHECKPOINT + MODEL)
    assert row.device_hours > 0 == listed.device_hours[0]
    assert list(client.ls(tags="pilot", since="1h", owner="owner").name) == ["second", "first"]
    assert list(client.ls(tags=["pilot", "légal <b>"], since=timedelta(days=1)).name) == ["first"]
    assert client.ls(owner="guest").empty and client.ls(since=date.today() + timedelta(days=2)).empty


def test_the_table_of_ls_fits_a_narrow_terminal_and_shows_failures(api, model, submit, monkeypatch, capsys):
    submit("support-tickets-llama", runs=1, tags=["pilot"])
    finish_all(api)
    broken = PlayedSweep(api, model)
    broken.report(1, m.ChunkFailed, cause="exception", message="it broke")
    for name, value in {
        "TUNEFLEET_URL": api.url,
        "TUNEFLEET_TOKEN": TOKEN,
        "TTY_COMPATIBLE": "1",
        "COLUMNS": "80",
    }.items():
        monkeypatch.setenv(name, value)
    housekeeping.ls(None, None, [], json=False)
    heading, *rows = Text.from_ansi(capsys.readouterr().out).plain.splitlines()
    assert heading.split() == ["sweep", "owner", "submitted", "state", "best", "hours", "size"]
    assert [(name, state, best) for name, _, _, state, best, *_ in map(str.split, rows)] == [
        ("played", "failed", "-"),
        ("support-tickets-llama", "finished", "1.0000"),
    ]
    assert max(map(len, rows)) <= 80
    housekeeping.ls(None, None, ["Pilot"], json=False)
    assert capsys.readouterr().err == "No sweep matches. Did you mean 'pilot'?\n"


def test_a_changed_priority_outlasts_a_spec_that_names_none(submit):
    sweep = submit(priority="low", tags=["a"])
    sweep.set_priority("high")
    assert (submit(tags=["b"]).priority, sweep.tags) == ("high", ["b"])
    assert submit(priority="normal").priority == "normal"


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda client: client.ls(since="last week"), InputError, "Give an age such as"),
        (lambda client: client.ls(since="7"), InputError, "Give an age such as"),
        (lambda client: client.gc(older_than="2999-01-01"), InputError, "in the future"),
        (lambda client: client.gc(keep_top=0), InputError, "1 or more"),
        (lambda client: client.gc(["sweep", "swep"], keep_top=1), NotFoundError, "Did you mean 'sweep'"),
        (lambda client: client.sweep("sweep").set_priority("urgent"), InputError, "Give low, normal or high"),
    ],
)
def test_bad_input_is_refused_and_frees_nothing(api, client, submit, call, error, cause):
    sweep = submit(runs=2)
    finish_all(api)
    with pytest.raises(error, match=cause):
        call(client)
    assert with_files(api, sweep) == [1, 2]


@pytest.mark.parametrize("tags", [["a, b"], [2026], [""], {"a": "b"}, choice("a", "b"), list(map(str, range(51)))])
def test_tags_that_could_not_be_searched_for_are_refused(api, model, tags):
    answer = submit_rows(api, model, "tagged", tags=tags)
    assert (answer.status_code, answer.json()["faults"][0]["path"]) == (400, ["tags"])
