"""compose.yaml on a real engine, used from outside the containers. The tests share one fleet."""

import json
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect

from support.compose import ASK_IF_STOPPING
from support.containers import MODEL, TEST_OVERRIDES, Containers, ready_workers
from support.engine import docker
from support.fleets import wait_until, write_spec
from support.gates import gated, wait_at
from support.plain import assert_same
from support.programs import value_in
from tunefleet import choice

pytestmark = pytest.mark.docker
expect.set_options(timeout=60_000)

SERVICES = ("redis", "controller", "worker", "mlflow", "flower")
SEEDS = (1, 2)
CHUNK_STARTS = [0, 3, 6, 9]
COMPILE_INTO_TRITONS_CACHE = r"""
set -e
mkdir -p "$TRITON_CACHE_DIR/test" "$HF_HOME/test"
cd "$TRITON_CACHE_DIR/test"
printf '#include <Python.h>\n#include <omp.h>\nextern "C" int answer() { return PY_MAJOR_VERSION; }' >test.cpp
g++ -shared -fPIC -fopenmp -I"$(python -c "import sysconfig; print(sysconfig.get_path('include'))")" test.cpp
"""


@pytest.fixture(scope="module")
def started(image_settings, model, all_gates, tmp_path_factory):
    settings = image_settings | {"GATES_DIR": all_gates}
    project = Containers(tmp_path_factory.mktemp("deploy"), ["compose.yaml", TEST_OVERRIDES], model, settings)
    # Chromium resolves any name under .localhost to loopback, and MLflow does not take such a name for a local one.
    project.settings["MLFLOW_PUBLIC_URL"] = (
        f"https://mlflow.example.com,http://proxy.localhost:{project.ports['MLFLOW_PORT']}"
    )
    with project:
        project.up("--wait", "--wait-timeout", "300")
        yield project


@pytest.fixture
def project(started):
    yield started
    started.print_logs()


@pytest.fixture
def client(project):
    return project.client()


def two_runs(spec):
    args = spec["args"] | {"seed": choice(*SEEDS)}
    return spec | {"model": MODEL, "args": args, "chunks": 4, "trackers": ["mlflow"]}


def assert_exact(client, spec, expected, folder):
    """Waits for the sweep of `two_runs`, and returns the first step of each run's chunks."""
    wait_until(lambda: ready_workers(client), pause=0.5)
    sweep = client.client().sweep(spec["name"]).wait(timeout=300)
    runs = client.sweep(sweep.name)["runs"]
    for run, seed in zip(runs, SEEDS, strict=True):
        assert run["state"] == "completed", run["error"]
        model = sweep.runs[run["id"]].export(folder / f"model{seed}")
        assert_same(model, run["history"], expected(spec | {"args": spec["args"] | {"seed": seed}}))
    return [[chunk["from_step"] for chunk in run["chunks"]] for run in runs]


def mlflow(project):
    return httpx2.Client(
        base_url=f"http://127.0.0.1:{project.ports['MLFLOW_PORT']}/api/2.0/mlflow", trust_env=False, timeout=60
    )


def tracked_runs(project, name):
    """Waits until MLflow has both of the sweep's runs as finished, checks their curves, and returns them."""

    def finished():
        try:
            experiment = http.get("/experiments/get-by-name", params={"experiment_name": name}).json()["experiment"]
            query = {"experiment_ids": [experiment["experiment_id"]], "filter": "status = 'FINISHED'"}
            runs = http.post("/runs/search", json=query).json()["runs"]
        except (httpx2.TransportError, KeyError):
            return None
        return len(runs) == len(SEEDS) and [run["info"] for run in runs]

    with mlflow(project) as http:
        runs = wait_until(finished, pause=0.5)
        for run in runs:
            curve = http.get("/metrics/get-history", params={"run_id": run["run_id"], "metric_key": "loss"}).json()
            assert sorted(point["step"] for point in curve["metrics"]) == list(range(1, 13))
    return runs


def test_the_light_client_runs_a_sweep_and_exports_its_best_model_and_all_three_pages_show_it(
    project, light_client, spec, expected, page, tmp_path
):
    client = project.client(**light_client.fleet_options)
    spec |= {"name": "outside"}
    two = two_runs(spec) | {"args": spec["args"] | {"seed": {"choice": SEEDS}}}
    sweep = json.loads(client.cli("run", write_spec(tmp_path, two), "--json", "--history", cwd=tmp_path).stdout)
    assert sweep["state"] == "finished"
    client.cli("export", "outside", "--to", "best", cwd=tmp_path)
    best = min(sweep["runs"], key=lambda run: run["metrics"]["eval_loss"])
    plain = expected(spec | {"args": spec["args"] | {"seed": SEEDS[best["id"] - 1]}})
    assert_same(tmp_path / "best", best["history"], plain)
    assert assert_exact(client, spec, expected, tmp_path) == [CHUNK_STARTS] * 2
    assert not client.home.exists()
    token = client.env["TUNEFLEET_TOKEN"]

    page.goto(client.env["TUNEFLEET_URL"])
    page.get_by_label("Token").click()
    page.keyboard.type(token)
    page.keyboard.press("Enter")
    page.get_by_role("link", name="outside").click()
    expect(page.locator("tr[data-run='2']")).to_contain_text("completed")
    value_in(page, "document.querySelectorAll('.plot')[1].plot.content.lines[0]?.x.at(-1) == 12")

    flower = f"http://127.0.0.1:{project.ports['FLOWER_UI_PORT']}"
    assert httpx2.get(f"{flower}/tasks", trust_env=False).status_code == 401
    with page.context.browser.new_context(http_credentials={"username": "tunefleet", "password": token}) as context:
        tab = context.new_page()
        tab.goto(flower)
        expect(tab.get_by_role("row").filter(has_text="cpu0@fleet")).to_contain_text("Online")
        tab.goto(f"{flower}/tasks")
        expect(tab.get_by_role("row").filter(has_text="sweep outside, run 2, chunk 4 of 4")).to_be_visible()

    run = tracked_runs(project, "outside")[0]
    page.goto(f"http://proxy.localhost:{project.ports['MLFLOW_PORT']}/#/experiments/{run['experiment_id']}/runs")
    expect(page.get_by_role("link", name=run["run_name"])).to_be_visible()


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("mlflow.example.com", "https://mlflow.example.com", 200),
        ("127.0.0.1:5000", "https://mlflow.example.com", 200),
        ("localhost:5000", "http://localhost:5000", 200),
        ("other.example.com", "https://mlflow.example.com", 403),
        ("mlflow.example.com", "https://other.example.com", 403),
    ],
)
def test_mlflow_answers_its_proxy_and_a_tunnel_and_no_other_name(project, host, origin, status):
    with mlflow(project) as http:
        answer = http.post("/experiments/search", json={"max_results": 1}, headers={"Host": host, "Origin": origin})
    assert answer.status_code == status


def test_no_service_runs_as_root(project):
    for service in SERVICES:
        processes = docker("top", project.container(service), "-o", "pid,uid").splitlines()[1:]
        assert {line.split()[1] for line in processes} == {"999" if service == "redis" else "10001"}


def test_the_worker_can_compile_and_cache_what_triton_and_torch_compile_build(project):
    project.execute("worker", "sh", "-c", COMPILE_INTO_TRITONS_CACHE)
    load = "import ctypes, os; print(ctypes.CDLL(os.environ['TRITON_CACHE_DIR'] + '/test/a.out').answer())"
    assert project.execute("worker", "python", "-c", load) == "3"


def test_the_services_trust_the_ca_bundle(project, image_settings):
    trusted = project.execute("worker", "sh", "-c", 'cat "$SSL_CERT_FILE"')
    assert trusted == Path(image_settings["CA_BUNDLE"]).read_text().strip()


@pytest.mark.parametrize("service", SERVICES)
def test_a_sweep_outlives_docker_kill_of_a_service(project, client, service, spec, expected, gates, tmp_path):
    client.submit(gated(two_runs(spec), gates / "5", step=5))
    wait_at(gates / "5")
    docker("kill", project.container(service))
    docker("wait", project.container(service))
    (gates / "5").unlink()
    project.up()
    # No checkpoint is due yet, so a run whose snapshot was lost would start at 0 again.
    assert assert_exact(client, spec, expected, tmp_path) == [CHUNK_STARTS] * 2
    tracked_runs(project, spec["name"])
    wait_until(lambda: project.inspect(service, ".State.Health.Status") == "healthy", pause=0.5)


def test_down_checkpoints_each_run_at_its_next_step_and_up_goes_on(project, client, spec, expected, gates, tmp_path):
    client.submit(gated(two_runs(spec), gates / "5", step=5))
    wait_at(gates / "5")
    with project.spawn("down") as down:
        try:
            wait_until(lambda: project.execute("redis", *ASK_IF_STOPPING) == "1", pause=0.2)
        finally:
            (gates / "5").unlink()
    assert down.returncode == 0
    assert project.compose("ps", "--all", "--quiet") == ""
    project.up()
    assert assert_exact(client, spec, expected, tmp_path) == [[0, 3, 5, 6, 9], CHUNK_STARTS]
    tracked_runs(project, spec["name"])
