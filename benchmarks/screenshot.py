"""Takes the README's picture of the dashboard: the demo's sweep, with two runs stopped and one cloned."""

import argparse
import contextlib
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from support import ROOT
from support.fleets import Fleet, wait_until
from support.programs import chromium
from tunefleet import Sweep, choice

DEMO = ROOT / "examples" / "orders"


def _spec() -> dict:
    """The demo, with more learning rates and steps, so that there is something to stop and to clone."""
    spec = YAML(typ="safe").load(DEMO / "sweep.yaml")
    spec["data"]["train"] = str(DEMO / spec["data"]["train"])
    spec["args"] |= {"learning_rate": choice(5e-5, 3e-4, 2e-3), "max_steps": 32}
    return spec | {"chunks": 8, "tags": ["demo"]}


def _wait_for_step(sweep: Sweep, step: int) -> None:
    wait_until(lambda: all(run.step >= step for run in sweep.runs.values() if run.state != "stopped"), 900, pause=0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, default=ROOT / "docs" / "dashboard.png")
    options = parser.parse_args()

    with (
        tempfile.TemporaryDirectory(prefix="tunefleet-screenshot-") as home,
        contextlib.closing(Fleet(home, None, workers=2, TUNEFLEET_USER="demo")) as fleet,
        chromium() as browser,
    ):
        addresses = dict(line.split()[:2] for line in fleet.cli("up", "--workers", 2).stdout.splitlines())
        sweep = fleet.submit(_spec())
        _wait_for_step(sweep, 9)
        ranked = sorted(sweep.runs.values(), key=lambda run: run.metrics["eval_loss"])
        for run in ranked[-2:]:
            run.stop()
        ranked[0].clone({"args.learning_rate": 6e-4}, start="state")
        _wait_for_step(sweep, 24)

        page = browser.new_page(viewport={"width": 1500, "height": 985})
        page.goto(addresses["Dashboard"])
        page.get_by_text("state clone of").first.wait_for()
        page.wait_for_timeout(1000)  # The charts are drawn after the table.
        page.screenshot(path=options.to)


if __name__ == "__main__":
    main()
