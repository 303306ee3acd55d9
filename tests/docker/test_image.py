"""What the image holds, and what it must not hold."""

import json
from importlib.metadata import version

import pytest

from support import image
from support.engine import docker

pytestmark = pytest.mark.docker


def run_in_image(settings, *command, user="tunefleet"):
    return docker("run", "--rm", "--network", "none", "--user", user, settings["FLEET_IMAGE"], *command)


def test_it_has_the_named_torch_and_the_optional_stores_and_trackers(image_settings):
    listed = json.loads(
        run_in_image(image_settings, "python", "-m", "pip", "list", "--format", "json", "--disable-pip-version-check")
    )
    versions = {package["name"]: package["version"] for package in listed}
    assert versions["torch"] == version("torch")
    assert versions.keys() >= {"gcsfs", "s3fs", "tensorboard", "wandb", "nvidia-ml-py"}


def test_the_builds_certificates_and_index_settings_are_not_in_it(image_settings):
    name = image_settings["FLEET_IMAGE"]
    description = docker("history", "--no-trunc", name) + docker("image", "inspect", name)
    for trace in (image.MARK, image_settings["CA_BUNDLE"], image_settings["PIP_CONF"], "PIP_CERT", "INDEX"):
        assert trace not in description
    # The libraries' code is gigabytes, and comes as it is from their wheels.
    files = "find / -xdev -type f -size -2048k ! -name '*.py' ! -name '*.pyc' ! -name '*.h' ! -name '*.js' -print0"
    search = f"echo {image.MARK} >/tmp/planted; {files} | xargs -0 grep --files-with-matches {image.MARK}; true"
    assert run_in_image(image_settings, "sh", "-c", search, user="root") == "/tmp/planted"


def test_the_build_asks_the_index_that_pip_conf_names(image_settings, tmp_path):
    """Nothing listens at that address in the build's own container. The version keeps the cache from answering."""
    pip_conf = image.write_pip_conf(tmp_path / "pip.conf", {"index-url": "http://127.0.0.1:9/our-mirror"})
    result = image.build(image_settings | {"PIP_CONF": pip_conf, "TORCH_BACKEND": "", "TORCH_VERSION": "2.11.99"})
    assert result.returncode != 0
    assert "127.0.0.1:9/our-mirror" in result.stdout


def test_the_build_refuses_a_torch_backend_that_does_not_exist(image_settings):
    result = image.build(image_settings | {"TORCH_BACKEND": "cuda12"})
    assert result.returncode != 0
    assert "invalid value 'cuda12' for '--torch-backend" in result.stdout
