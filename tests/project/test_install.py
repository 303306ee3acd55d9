"""Both builds with all their dependencies, installed in each way that the manual names. `make test-install` runs it."""

import json
import shutil
from importlib.metadata import version

import pandas
import pytest

from support import ROOT
from support.engine import output_of
from support.fleets import Fleet, write_spec
from support.installs import Environment, build
from support.plain import assert_same
from support.programs import program

pytestmark = pytest.mark.install

LIGHT = ["tunefleet", "tunefleet_common"]
WHOLE = [*LIGHT, "tunefleet_controller", "tunefleet_dashboard", "tunefleet_gpuworker"]


@pytest.fixture(scope="module")
def git_url():
    """The last commit, without the changes that are not in it yet."""
    return f"git+file://{ROOT}@{output_of('git', 'rev-parse', 'HEAD', cwd=ROOT)}"


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "environment", with_pip=True)
    shutil.rmtree(tmp_path / "environment")


def with_the_tests_torch():
    """uv's options for the torch of .venv, so that runs can be compared with plain TRL's bit for bit."""
    number, _, backend = version("torch").partition("+")
    return [f"torch=={number}", *(["--torch-backend", backend] if backend else [])]


def assert_is_light(environment):
    assert environment.own_packages() == LIGHT
    home = Fleet(environment.folder / "home", None, shm=environment.folder, **environment.fleet_options)
    assert "this is the light client" in home.cli("up", expect=2, cwd=environment.folder).stderr


@pytest.mark.parametrize("source", ["folder", "git"])
def test_pip_installs_the_light_client_in_less_than_400_mb(environment, git_url, source):
    before = environment.size()
    environment.pip("install", ROOT / "client" if source == "folder" else f"{git_url}#subdirectory=client")
    print(f"pip added {(environment.size() - before) / 1e6:.0f} MB to {before / 1e6:.0f} MB.")
    assert environment.size() < 400e6
    assert_is_light(environment)


def test_with_its_extra_the_light_client_reads_parquet(environment, tmp_path):
    environment.uv("install", f"{ROOT / 'client'}[parquet]")
    pandas.DataFrame([{"text": "red cat"}]).to_parquet(tmp_path / "rows.parquet")
    assert json.loads(environment.run("-m", "tunefleet", "data", tmp_path / "rows.parquet")) == {"text": "red cat"}


@pytest.mark.parametrize("platform", ["x86_64-pc-windows-msvc", "aarch64-apple-darwin"])
def test_the_light_clients_dependencies_have_wheels_for_laptops(environment, platform):
    pins = environment.uv(
        "compile",
        ROOT / "client/pyproject.toml",
        "--all-extras",
        "--python-platform",
        platform,
        "--only-binary",
        ":all:",
    )
    assert "\npyarrow==" in pins


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_whole_package_trains_and_exports(environment, git_url, source, new_fleet, spec, expected, tmp_path):
    if source == "wheel":
        package = build(Environment(tmp_path / "builder"), ROOT, "wheel", tmp_path / "dist")
    else:
        package = git_url
    environment.uv("install", package, *with_the_tests_torch())
    (environment.folder / "bin/redis-server").symlink_to(program("redis-server", "valkey-server"))
    fleet = new_fleet(**environment.fleet_options)
    sweep = fleet.cli("run", write_spec(tmp_path, spec), "--workers", 1, "--json", "--history", cwd=tmp_path)
    fleet.cli("export", spec["name"], "--to", "best", cwd=tmp_path)
    assert_same(tmp_path / "best", json.loads(sweep.stdout)["runs"][0]["history"], expected(spec))


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_each_build_replaces_the_other(environment, installer):
    install = getattr(environment, installer)
    install("install", ROOT / "client")
    assert_is_light(environment)
    # pip would take many minutes over the libraries, which are not what is tested.
    environment.uv("install", "--requirements", ROOT / "pyproject.toml", *with_the_tests_torch())
    install("install", ROOT)
    assert environment.own_packages() == WHOLE
    environment.run("-c", "import tunefleet_controller.api.app")
    install("install", ROOT / "client")
    assert_is_light(environment)
    install("uninstall", "tunefleet", *["--yes"] * (installer == "pip"))
    assert environment.own_packages() == []
