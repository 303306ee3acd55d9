import tempfile
from pathlib import Path

import pytest

from support import image
from support.engine import docker


@pytest.fixture(scope="session")
def image_settings(tmp_path_factory):
    """Builds the image, and gives the settings with which compose finds it."""
    docker("info")
    settings = image.build_settings(tmp_path_factory.mktemp("build"))
    result = image.build(settings)
    assert result.returncode == 0, result.stdout
    return settings


@pytest.fixture(scope="session")
def all_gates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gates")
    folder.chmod(0o755)
    return folder


@pytest.fixture
def gates(all_gates):
    """A test's own folder, which the workers' containers have at the same path and can write to."""
    folder = Path(tempfile.mkdtemp(dir=all_gates))
    folder.chmod(0o777)
    yield folder
    for gate in folder.glob("[0-9]*"):  # A test that failed must not hold the next test's worker.
        gate.unlink(missing_ok=True)
