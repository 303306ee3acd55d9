"""Prints what the image needs: the dependencies in pyproject.toml, and those of the optional trackers."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
print(*project["dependencies"], *extras["tensorboard"], *extras["wandb"], sep="\n")
