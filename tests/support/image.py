"""Builds the real Dockerfile through compose, as a user behind a proxy does."""

import configparser
import os
import ssl
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from support.base_images import base_images
from support.compose import DEPLOY
from support.engine import compose_environment, output_of
from support.programs import program

MARK = "tunefleet-build-time-only"
"""A comment in the pip.conf and the CA bundle that the build is given, by which a test would find a copy of either."""


def build_settings(folder):
    """The settings for an image with this machine's package index, certificates and torch."""
    torch_version, _, torch_backend = version("torch").partition("+")
    return base_images() | {
        "FLEET_IMAGE": "tunefleet-test",
        "TORCH_BACKEND": torch_backend,
        "TORCH_VERSION": torch_version,
        "CA_BUNDLE": _write_ca_bundle(folder / "ca.crt"),
        "PIP_CONF": write_pip_conf(folder / "pip.conf", _index_settings()),
    }


def build(settings):
    command = [program("docker-compose"), "--file", DEPLOY / "compose.yaml", "--env-file", os.devnull, "build"]
    environment = compose_environment() | settings
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def write_pip_conf(path, settings):
    parser = configparser.RawConfigParser()
    parser["global"] = settings
    with path.open("w") as file:
        file.write(f"# {MARK}\n")
        parser.write(file)
    return str(path)


def _index_settings():
    """This machine's pip settings that also hold in a container. The environment's are listed first, and win."""
    settings = {}
    for line in output_of(sys.executable, "-m", "pip", "config", "list").splitlines():
        key, _, value = line.partition("=")
        name = key.rpartition(".")[2]
        if name in ("index-url", "extra-index-url", "trusted-host", "proxy"):
            settings.setdefault(name, value.strip("'").replace("\\n", " "))
    return settings


def _write_ca_bundle(path):
    bundle = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
    path.write_text(f"# {MARK}\n{Path(bundle).read_text()}")
    path.chmod(0o644)
    return str(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        result = build(build_settings(Path(temporary)))
    if result.returncode:
        sys.exit(result.stdout)
