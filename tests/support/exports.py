"""Uses an export as the person would who has been handed it."""

import contextlib
import re

from ruamel.yaml import YAML


def bundle_spec(folder, **changes):
    """The path of the bundle's spec, after `changes` to its top-level keys."""
    yaml, path = YAML(), folder / "bundle" / "spec.yaml"
    spec = yaml.load(path)
    spec.update({"trackers": []} | changes)
    yaml.dump(spec, path)
    return path


def card_of(folder):
    return (folder / "README.md").read_text()


def load_as_the_card_says(folder):
    """Runs the card's code from another working directory, and returns the model."""
    (code,) = re.findall(r"```python\n(.*?)```", card_of(folder), re.DOTALL)
    with contextlib.chdir("/"):
        exec(code.replace('folder = "."', f"folder = {str(folder)!r}"), names := {})
    return names["model"].eval()


def scores_on_the_card(folder):
    """For each metric of the main table, its score and its interval as they are written."""
    rows = re.findall(r"^\| (eval_\S+) \| (\S+) \| ([^|]+) \| \S+ \|$", card_of(folder), re.MULTILINE)
    return {name: (score, interval) for name, score, interval in rows}
