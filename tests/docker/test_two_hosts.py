"""compose.hosts.yaml and compose.worker.yaml on a real engine. Each host is a project with a network of its own."""

import contextlib
import secrets
import shutil

import pytest

from support import s3
from support.containers import MODEL, TEST_OVERRIDES, Containers, ready_workers
from support.engine import docker, output_of
from support.fleets import wait_until
from support.gates import gated, wait_at
from support.held import Held
from support.hosts import make_certificate
from support.plain import assert_same

pytestmark = pytest.mark.docker


class HostsInContainers:
    """Redis and the S3 server listen on the gateway of a network that is made for them, as on a machine's address."""

    def __init__(self, stack, folder, model, settings):
        network = docker("network", "create", f"tunefleet-test-{secrets.token_hex(4)}")
        stack.callback(docker, "network", "rm", network)
        address = docker("network", "inspect", "--format", "{{(index .IPAM.Config 0).Gateway}}", network)
        (folder / "s3").mkdir()
        s3_port = stack.enter_context(s3.serving(folder / "s3", address))
        self.store = f"s3://{s3.BUCKET}/fleet"
        settings = settings | s3.variables(s3_port, address)
        settings |= {"REDIS_ADDRESS": address, "REDIS_PASSWORD": secrets.token_hex(32)}
        settings |= {"TUNEFLEET_STORE": self.store, "TUNEFLEET_LEASE_SECONDS": 12}

        tls = folder / "centre" / "tls"
        make_certificate(tls.parent, address)
        output_of("chmod", "a+rX", tls, tls / "redis.crt")
        # The manual's `sudo chown`.
        docker("run", "--rm", "--volume", f"{tls}:/tls", settings["BASE_IMAGE"], "chown", "999", "/tls/redis.key")
        self.centre = Containers(tls.parent, ["compose.yaml", "compose.hosts.yaml"], model, settings)
        stack.enter_context(self.centre).up("--wait", "controller")
        self.client = self.centre.client()

        self.hosts = {}
        for name in ("a", "b"):
            host = Containers(folder / name, ["compose.worker.yaml", TEST_OVERRIDES], model, settings)
            shutil.copytree(tls, host.folder / "tls", ignore=shutil.ignore_patterns("*.key"))
            self.hosts[name] = stack.enter_context(host)
            host.up()

    def worker_of(self, name):
        """The name of the host's worker, from its log."""
        log = self.hosts[name].compose("logs", "worker")
        return log.partition("Started ")[2].partition(" ")[0]

    def wait_for(self, *names):
        wait_until(lambda: ready_workers(self.client) == set(map(self.worker_of, names)), seconds=300, pause=1)
        return list(map(self.worker_of, names))


@pytest.fixture(scope="module")
def started(image_settings, model, all_gates, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        settings = image_settings | {"GATES_DIR": all_gates}
        yield HostsInContainers(stack, tmp_path_factory.mktemp("hosts"), model, settings)


@pytest.fixture
def hosts(started):
    yield started
    for project in (started.centre, *started.hosts.values()):
        project.print_logs()


def test_a_cut_off_hosts_run_goes_on_elsewhere_and_a_run_moves_to_it_when_it_is_back(hosts, spec, expected, gates):
    a, b = hosts.wait_for("a", "b")
    host_ids = {host.execute("worker", "sh", "-c", "cat /dev/shm/*/id") for host in hosts.hosts.values()}
    assert len(host_ids) == 2, "the hosts share their shared memory"
    held = Held(hosts, spec, gates, model=MODEL)
    line = (f"{hosts.hosts['b'].name}_default", hosts.hosts["b"].container("worker"))
    docker("network", "disconnect", *line)
    hosts.wait_for("a")
    held.wait_until_stranded()
    held.let_past(7)
    held.wait_at(11, runs=1)
    docker("network", "connect", *line)
    held.wait_at(11, runs=2)
    held.let_past(11)
    chunks = held.assert_exact(hosts.client, expected)
    assert sorted([run[:-1] for run in chunks], key=len) == [[(0, a), (3, a), (6, a)], [(0, b), (3, b), (4, a), (6, a)]]
    assert sorted(run[-1] for run in chunks) == sorted([(9, a), (9, b)])
    for host in hosts.hosts.values():
        wait_until(lambda host=host: host.inspect("worker", ".State.Health.Status") == "healthy", pause=1)


def test_a_hosts_snapshots_outlive_a_crash_of_its_worker(hosts, spec, expected, gates, tmp_path):
    hosts.hosts["b"].compose("stop")
    hosts.wait_for("a")
    sweep = hosts.client.submit(gated(spec | {"model": MODEL, "chunks": 4}, gates / "5", step=5))
    wait_at(gates / "5")
    hosts.hosts["a"].crash("worker")
    (gates / "5").unlink()
    model = sweep.wait(timeout=300).runs[1].export(tmp_path / "model")
    (run,) = hosts.client.sweep(sweep.name)["runs"]
    assert_same(model, run["history"], expected(spec))
    # No checkpoint is due yet, so without its snapshot the run would start at 0 again.
    assert [chunk["from_step"] for chunk in run["chunks"]] == [0, 3, 6, 9]
