"""Virtual environments outside the checkout, into which tests install tunefleet as users do."""

import os
import sysconfig
import tomllib
import venv

from support import ROOT
from support.engine import output_of

_OWN_VARIABLES = {"PYTHONPATH": None, "PYTHONDONTWRITEBYTECODE": None}
"""An environment must see nothing of the checkout. With bytecode, only its first command compiles the libraries."""


class Environment:
    def __init__(self, folder, with_pip=False):
        venv.create(folder, symlinks=True, with_pip=with_pip)
        self.folder, self.python = folder, folder / "bin" / "python"
        (self.site_packages,) = folder.glob("lib/*/site-packages")
        self.variables = {name: value for name, value in os.environ.items() if name not in _OWN_VARIABLES}
        self.fleet_options = {"program": folder / "bin" / "tunefleet"} | _OWN_VARIABLES
        """With these, a `Fleet` runs this environment's commands."""

    def run(self, *arguments, cwd=None):
        return output_of(self.python, *arguments, env=self.variables, cwd=cwd or self.folder)

    def uv(self, *arguments):
        """`uv pip`, which this environment borrows from the tests' own, together with pip for its settings."""
        variables = self.variables | {"PYTHONPATH": sysconfig.get_path("purelib")}
        return output_of(ROOT / "scripts/uv-pip", self.python, *arguments, env=variables, cwd=self.folder)

    def pip(self, *arguments):
        return self.run("-m", "pip", *arguments)

    def own_packages(self):
        return sorted(path.name for path in self.site_packages.glob("tunefleet*") if path.suffix != ".dist-info")

    def size(self):
        """The bytes of all that is installed."""
        return sum(path.stat().st_size for path in self.site_packages.rglob("*") if path.is_file())


def build(builder, project, kind, folder):
    """Builds a `wheel` or an `sdist` with the project's own back end, which it installs into `builder`."""
    builder.uv("install", *tomllib.loads((project / "pyproject.toml").read_text())["build-system"]["requires"])
    builder.run("-m", "hatchling", "build", "--target", kind, "--directory", folder, cwd=project)
    (built,) = folder.iterdir()
    return built
