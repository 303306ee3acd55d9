"""`make setup` in a small project, with the real scripts, pip and uv, and a folder of empty wheels as the index."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from support import ROOT
from support.programs import program

PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "small"
version = "1"
dependencies = ["torch>=2.11,<2.15"]
optional-dependencies = {dev = []}
"""
BACKEND = """
import os, shutil
def build_editable(folder, *_):
    return os.path.basename(shutil.copy("small-1-py3-none-any.whl", folder))
"""
# uv takes a named build from PyTorch's own index, which no test can reach. This notes the name, and goes on without.
UV_MODULE = """
import os, sys
arguments = sys.argv[1:]
if "--torch-backend" in arguments:
    position = arguments.index("--torch-backend")
    with open("backends", "a") as file:
        print(arguments[position + 1], file=file)
    del arguments[position : position + 2]
os.execv(".venv/bin/uv", ["uv", *arguments])
"""


def write_wheel(folder, name, version, requires=(), files=()):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: dev"]
    metadata += [f"Requires-Dist: {each}" for each in requires]
    contents = dict(files) | {
        f"{stem}.dist-info/METADATA": "\n".join(metadata),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    record = f"{stem}.dist-info/RECORD"
    contents[record] = "".join(f"{path},,\n" for path in [*contents, record])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for member, text in contents.items():
            wheel.writestr(member, text)
    with (folder / "index.html").open("a") as index:
        index.write(f'<a href="{path.name}">{path.name}</a>')


class Clone:
    def __init__(self, folder):
        self.folder, index = folder, folder / "index"
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        shutil.copy(ROOT / "Makefile", folder)
        (folder / "pyproject.toml").write_text(PYPROJECT)
        (folder / "backend.py").write_text(BACKEND)
        write_wheel(folder, "small", "1", ["torch>=2.11,<2.15"])
        for version, cuda in (("2.11.0", "cu12"), ("2.14.7", "cu13"), ("2.15.0", "cu13")):
            write_wheel(index / "torch", "torch", version, [f"nvidia-cudnn-{cuda}"])
        for cuda in ("cu12", "cu13"):
            write_wheel(index / f"nvidia-cudnn-{cuda}", f"nvidia-cudnn-{cuda}", "1", files={"cudnn.txt": cuda})
        (folder / "pip.conf").write_text(f"[global]\nindex-url = {index.as_uri()}\n")

        subprocess.run([sys.executable, "-m", "venv", folder / ".venv"], check=True)
        (self.packages,) = folder.glob(".venv/lib/*/site-packages")
        (self.packages / "uv.py").write_text(UV_MODULE)
        (folder / ".venv/bin/uv").symlink_to(program("uv"))
        (folder / "nvidia-smi").write_text("#!/bin/sh\nexit 9\n")
        (folder / "nvidia-smi").chmod(0o755)

    def make(self, *variables):
        """The status of the part of `make setup` that installs Python packages."""
        environment = {"PATH": f"{self.folder}:{os.environ['PATH']}", "PIP_CONFIG_FILE": str(self.folder / "pip.conf")}
        environment |= {"HOME": str(self.folder), "UV_OFFLINE": "1"}
        (self.folder / "backends").write_text("")
        command = ["make", ".venv/installed", f"PYTHON={sys.executable}", *variables]
        return subprocess.run(command, cwd=self.folder, env=environment).returncode

    def installed(self):
        """torch's version, and the CUDA whose files are there."""
        (torch,) = self.packages.glob("torch-*.dist-info")
        return torch.stem.removeprefix("torch-"), (self.packages / "cudnn.txt").read_text()

    def backends_asked_for(self):
        return set((self.folder / "backends").read_text().split())


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


def test_a_named_build_of_torch_replaces_the_default_and_holds_until_another_is_named(clone):
    assert clone.make() == 0
    assert (clone.installed(), clone.backends_asked_for()) == (("2.14.7", "cu13"), {"cpu"})

    assert clone.make("TORCH_BACKEND=cu126", "TORCH_VERSION=2.11.0") == 0
    assert (clone.installed(), clone.backends_asked_for()) == (("2.11.0", "cu12"), {"cu126"})
    assert clone.make("--question") == 0

    assert clone.make("TORCH_VERSION=2.12.0") != 0
    assert clone.installed() == ("2.11.0", "cu12")

    (clone.folder / "pyproject.toml").touch()
    assert clone.make() == 0
    assert (clone.installed(), clone.backends_asked_for()) == (("2.11.0", "cu12"), {"cu126"})

    assert clone.make("TORCH_BACKEND=", "TORCH_VERSION=") == 0
    assert clone.installed() == ("2.14.7", "cu13")
