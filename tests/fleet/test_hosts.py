"""Two hosts that share only a Redis, with a password and TLS, and an S3 server. Each test leaves less of them."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from kombu.exceptions import OperationalError
from redis import RedisError

from support import cases
from support.fleets import found, wait_until
from support.held import SEEDS, Held
from support.hosts import PASSWORD, Hosts
from support.plain import assert_same, read_weights
from tunefleet import InputError, choice
from tunefleet_common.protocol import broker
from tunefleet_common.store import RemoteStore, layout


@pytest.fixture(scope="module")
def hosts(s3_port):
    with contextlib.ExitStack() as stack:
        # A socket's path must stay under 108 bytes.
        hosts = Hosts(stack, Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))), s3_port)
        hosts.add("a")
        hosts.add("b")
        hosts.wait_for("a", "b")
        yield hosts


def test_redis_needs_the_password_and_its_certificate_is_verified(hosts):
    place, trust = f"127.0.0.1:{hosts.centre.ports['redis']}/0", f"?ssl_ca_certs={hosts.centre.volume('tls')}/redis.crt"
    for url, complaint in (
        (f"rediss://:{PASSWORD}@{place}", "certificate verify failed"),
        (f"rediss://{place}{trust}", "(?i)auth"),
    ):
        with pytest.raises(InputError, match=r"refuses the login|certificate is not trusted"):
            broker.ping(broker.connect(url))
        with pytest.raises((OperationalError, RedisError), match=complaint):
            broker.celery_app(url).connection().ensure_connection(max_retries=0)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://127.0.0.1/0?ssl_ca_certs=/dev/null", "is not a Redis URL"),
        ("redis://:secret/x@127.0.0.1", "percent-encode"),
        ("rediss://:secret@127.0.0.1/0?ssl_ca_certs=/absent", "/absent, which cannot be read"),
    ],
)
def test_a_redis_url_that_cannot_work_is_refused_without_showing_its_password(url, message):
    with pytest.raises(InputError, match=message) as refusal:
        broker.connect(url)
    assert "secret" not in str(refusal.value)


def test_a_host_with_another_store_is_refused(hosts):
    host = hosts.hosts["a"]
    command = ["env", f"TUNEFLEET_STORE={hosts.store}-other", "tunefleet", "worker"]
    _, said = (process := host.execute("worker", command, stderr=-1, text=True)).communicate(timeout=120)
    assert (process.returncode, "is not this fleet's store" in said) == (2, True)


def test_a_cut_off_hosts_run_goes_on_elsewhere_and_a_run_moves_to_it_when_it_is_back(hosts, spec, expected, tmp_path):
    held, (a, b) = Held(hosts, spec, tmp_path), hosts.workers().values()
    hosts.lines["b"].whole.clear()
    hosts.wait_for("a")
    held.wait_until_stranded()
    held.let_past(7)
    held.wait_at(11, runs=1)
    hosts.lines["b"].whole.set()
    held.wait_at(11, runs=2)
    held.let_past(11)
    chunks = held.assert_exact(hosts.client, expected)
    assert sorted([run[:-1] for run in chunks], key=len) == [[(0, a), (3, a), (6, a)], [(0, b), (3, b), (4, a), (6, a)]]
    assert sorted(run[-1] for run in chunks) == sorted([(9, a), (9, b)])

    def logs():
        return [run.logs() for run in hosts.client.client().sweep(spec["name"]).runs.values()]

    wait_until(
        lambda: all(
            log.count("'grad_norm'") >= 12 and "'train_loss'" in log.rpartition("'grad_norm'")[2] for log in logs()
        )
    )


def test_a_chain_is_trained_evaluated_and_deleted_through_the_store(hosts, spec, expected, tmp_path):
    first = hosts.client.submit(spec | {"name": "first"})
    second = spec | {"name": "second", "model": {"sweep": "first"}, "args": spec["args"] | {"seed": choice(*SEEDS)}}
    sweep, start = hosts.client.submit(second).wait(timeout=300), first.best().export(tmp_path / "first")
    run, exported = hosts.client.sweep("second")["runs"][1], sweep.runs[2].export(tmp_path / "second")
    alone = spec | {"model": {"name": spec["model"], "adapter": str(start)}, "args": spec["args"] | {"seed": 2}}
    assert_same(exported, run["history"], expected(alone))
    assert read_weights(exported / "base")
    assert sweep.evaluate(cases.EVAL, [2]).eval_loss[0] == run["metrics"]["eval_loss"]
    ids = [hosts.client.sweep(each.name)["id"] for each in (first, sweep)]
    for each in (first, sweep):
        each.delete()
    assert [RemoteStore(hosts.store, tmp_path).files(layout.sweep(id)) for id in ids] == [{}, {}]
    caches = [host.volume("home") / "cache/stores" for host in hosts.hosts.values()]
    wait_until(lambda: not [path for cache in caches for id in ids for path in found(cache, f"*/sweeps/{id}")])


def test_a_sweep_goes_on_from_the_store_when_redis_loses_its_data(hosts, spec, expected, tmp_path):
    hosts.wait_for("a", "b")
    held, before = Held(hosts, spec, tmp_path), hosts.client.status()["sweeps"]
    hosts.empty_redis()
    held.let_past(7, 11)
    hosts.wait_for("a", "b")
    for run in held.assert_exact(hosts.client, expected):
        assert [step for step, _ in run][-3:] == [4, 6, 9]
    assert hosts.client.status()["sweeps"] == [sweep | {"state": "finished"} for sweep in before]


def test_a_host_that_is_killed_for_good_loses_no_run_and_is_not_healthy(hosts, spec, expected, tmp_path):
    a, b = hosts.wait_for("a", "b").values()
    held = Held(hosts, spec, tmp_path)
    hosts.hosts["b"].wait_for_health("worker")
    (dead := hosts.hosts.pop("b")).kill()
    held.let_past(7, 11)
    assert sorted(held.assert_exact(hosts.client, expected), key=len) == [
        [(0, a), (3, a), (6, a), (9, a)],
        [(0, b), (3, b), (4, a), (6, a), (9, a)],
    ]
    hosts.hosts["a"].wait_for_health("worker")
    assert not dead.passes_health_check("worker"), "the other host, whose machine has the same name, answered for it"


def test_a_new_fleet_lists_the_stores_sweeps_and_goes_on_once_the_old_one_is_gone(
    hosts, new_fleet, spec, expected, tmp_path
):
    held, fleet = Held(hosts, spec, tmp_path), new_fleet(TUNEFLEET_STORE=hosts.store)
    names = {sweep["name"] for sweep in hosts.client.status()["sweeps"]}
    assert "Another fleet is using the store" in fleet.cli("up", expect=1).stderr
    for project in (hosts.centre, *hosts.hosts.values()):
        project.kill()
    held.let_past(7, 11)
    with fleet.environment():
        assert {sweep["name"] for sweep in fleet.status()["sweeps"]} == names
        for run in held.assert_exact(fleet.start(), expected):
            assert [step for step, _ in run].count(0) == 1
    assert {sweep["name"] for sweep in fleet.status()["sweeps"] if sweep["state"] == "finished"} == names
