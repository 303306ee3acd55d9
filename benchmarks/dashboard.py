"""The time from opening the dashboard until it has drawn a large sweep, beside that for a tiny one."""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from support.programs import chromium, value_in
from support.servers import TOKEN, pretend_to_train, running_controller, submit_rows
from tunefleet import choice
from tunefleet_common.protocol import login_tickets
from tunefleet_common.protocol.messages import Row

DRAWN = """(runs) => document.querySelectorAll("tbody tr").length === runs
    && charts.every((chart) => chart.plot.content.lines.length === runs)"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--points", type=int, default=5000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        Path(folder, "config.json").write_text("{}")
        with running_controller(Path(folder), None) as api:
            for runs, points in ((2, 20), (options.runs, options.points)):
                submit_rows(api, folder, str(runs), args={"seed": choice(*range(runs))}).raise_for_status()
                pretend_to_train(api, lambda run, points=points: [_row(run.run, step + 1) for step in range(points)])
                times = []
                for _ in range(5):
                    with browser.new_context(viewport={"width": 1600, "height": 1000}) as nothing_cached:
                        page, began = nothing_cached.new_page(), time.monotonic()
                        page.goto(f"{login_tickets.login_link(api.url, TOKEN)}&sweep={runs}", wait_until="commit")
                        value_in(page, f"({DRAWN})({runs})")
                        page.evaluate("new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)))")
                        times.append(time.monotonic() - began)
                print(f"{runs} runs of {points:,} points: {statistics.median(times):.2f} s, at most {max(times):.2f} s")


def _row(run: int, step: int) -> Row:
    return Row(
        step=step, at=step, values={"loss": run / 100 + step**-0.3 + random.random() / 9, "grad_norm": random.random()}
    )


if __name__ == "__main__":
    main()
