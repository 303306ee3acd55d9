"""Prints what the image needs: the dependencies in pyproject.toml, and those of the optional stores and trackers."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
print(
    *project["dependencies"],
    *(each for name in ("gcs", "s3", "tensorboard", "wandb") for each in extras[name]),
    sep="\n",
)
