import functools
import gc
import json
import os
import sys

from tunefleet_common.system.devices import find_gpus

# Set before torch loads: results are the same only at the same thread count, and the workers get one thread.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
for variable in [name for name in os.environ if name.startswith("TUNEFLEET_") or name == "MLFLOW_TRACKING_URI"]:
    del os.environ[variable]

# Plain TRL refuses a process that sees several GPUs. The fleets of the `gpu` tests get all of them.
GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
if find_gpus():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0" if GPUS is None else GPUS.partition(",")[0]

gc.disable()  # Until all is imported, which it would slow down.

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

pytest.register_assert_rewrite("support")

from support import ROOT, cases, nvml, s3, tiny  # noqa: E402
from support.fleets import Fleet  # noqa: E402
from support.installs import Environment  # noqa: E402
from support.plain import plain_trl  # noqa: E402
from support.programs import chromium  # noqa: E402
from tunefleet_common.spec.catalog import load_catalog  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests that share fleets in one process, and each other module's tests together."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("fleets" if "shared_fleet" in item.fixturenames else item.path.stem))


def pytest_collection_finish():
    gc.freeze()  # Each `train()` collects garbage, which takes half a second with all the imports in view.
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """The worker's code, where a test calls it directly, puts users' folders on the path."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def folders(tmp_path_factory, model):
    return {"model": model} | tiny.make_companions(tmp_path_factory.mktemp("companions"), model)


@pytest.fixture
def spec(model, request):
    """A small LoRA run, named after the test. Tests that read a tracker name one."""
    return {"name": request.node.name[5:95].replace("/", " "), "trainer": "sft", "model": model, **cases.case()} | {
        "trackers": []
    }


@pytest.fixture(scope="session")
def expected():
    """`plain_trl`, trained once for each configuration."""
    outcomes = {}

    def outcome(spec, device="cpu"):
        spec = {key: value for key, value in spec.items() if key not in ("name", "chunks", "trackers")}
        key = json.dumps([spec, device], sort_keys=True, default=repr)
        if key not in outcomes:
            outcomes[key] = plain_trl(spec, device)
        return outcomes[key]

    return outcome


@pytest.fixture(scope="session")
def fields(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    (cache / "fields").mkdir()
    load_catalog(cache)
    return cache / "fields"


@pytest.fixture(scope="session")
def catalog(fields):
    return load_catalog(fields.parent)


@pytest.fixture(scope="session")
def shared_fleet(tmp_path_factory, fields):
    """Fleets by their settings, which stay up for all the tests."""
    fleets = {}

    def get(workers, live=True, gpu=False):
        if (workers, live, gpu) not in fleets:
            variables = {} if live else {"TUNEFLEET_LIVE_BUDGET": "0"}
            variables |= {"CUDA_VISIBLE_DEVICES": GPUS} if gpu else {}
            fleet = fleets[workers, live, gpu] = Fleet(tmp_path_factory.mktemp("home"), fields, workers, **variables)
            if (workers, live, gpu) == (2, True, False):
                fleet.addresses = dict(line.split()[:2] for line in fleet.cli("up", "--workers", 2).stdout.splitlines())
            elif gpu:  # The other fleets and this process compute on the GPUs too.
                fleet.cli("up", "--workers", workers, "--gpus", "all")
            fleet.start()
        fleets[workers, live, gpu].wait_for_workers()  # One that has long been idle may be starting anew.
        return fleets[workers, live, gpu]

    yield get
    for fleet in fleets.values():
        fleet.close()


@pytest.fixture
def fleet(shared_fleet):
    """The usual fleet: from `tunefleet up`, with two workers and the live tier on."""
    return shared_fleet(2)


@pytest.fixture
def new_fleet(tmp_path_factory, fields):
    """Makes homes whose fleets are not up, and sees that they leave nothing behind."""
    fleets = []

    def make(workers=1, **variables):
        fleets.append(Fleet(tmp_path_factory.mktemp("home"), fields, workers, **variables))
        return fleets[-1]

    yield make
    for fleet in fleets:
        fleet.close()


@pytest.fixture(scope="session")
def light_client(tmp_path_factory):
    """A new environment outside the checkout, with only the light client and its dependencies."""
    environment = Environment(tmp_path_factory.mktemp("light client"))
    environment.uv("install", ROOT / "client")
    return environment


@pytest.fixture(scope="session")
def all_gpus():
    """CUDA_VISIBLE_DEVICES as it was before this process took one GPU."""
    return GPUS


@pytest.fixture(scope="session")
def gpu_machine(tmp_path_factory):
    """`nvml.machine`: the environment variables of a machine with stand-in GPUs, by default `nvml.CARDS`."""
    return functools.partial(nvml.machine, nvml.compile_library(tmp_path_factory.mktemp("nvml")))


@pytest.fixture(scope="module")
def s3_port(tmp_path_factory):
    with s3.serving(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It fails the test if one of our scripts raises."""
    errors, context = [], browser.new_context(viewport={"width": 1500, "height": 1100})
    context.set_default_timeout(60_000)
    page = context.new_page()
    page.on("pageerror", lambda error: "tunefleet" in page.title() and errors.append(error.stack))
    yield page
    context.close()
    assert errors == []
