"""The time from opening the dashboard until it has drawn a large sweep, beside that for a tiny one."""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from playwright.sync_api import Browser

from support.programs import chromium, value_in
from support.servers import SHA256, TOKEN, pretend_to_train, running_controller, submit_rows
from tunefleet import choice
from tunefleet_common.protocol import login_tickets
from tunefleet_common.protocol.messages import Row
from tunefleet_common.protocol.predictions import Predictions, RowStatistics

DRAWN = """(runs) => document.querySelectorAll("#ranking tbody tr").length === runs
    && charts.every((chart) => chart.plot.content.lines.length === runs)"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--points", type=int, default=5000)
    parser.add_argument("--eval-rows", type=int, default=1000)
    options = parser.parse_args()
    cases = (2, 20, 0), (options.runs, options.points, 0), (options.runs, options.points, options.eval_rows)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        Path(folder, "config.json").write_text("{}")
        with running_controller(Path(folder), None) as api:
            for number, (runs, points, eval_rows) in enumerate(cases):
                _make_sweep(api, folder, str(number), runs, points, eval_rows)
                times = [_time_to_draw(browser, api.url, str(number), runs) for _ in range(5)]
                intervals = f", with intervals from {eval_rows:,} eval rows" if eval_rows else ""
                print(
                    f"{runs} runs of {points:,} points{intervals}: {statistics.median(times):.2f} s, "
                    f"at most {max(times):.2f} s"
                )


def _make_sweep(api: SimpleNamespace, model: str, name: str, runs: int, points: int, eval_rows: int) -> None:
    data = {split: {"upload": SHA256, "name": "rows"} for split in ["train", "eval"][: 2 if eval_rows else 1]}
    rates = choice(*(1e-5 * (run + 1) for run in range(runs)))
    submit_rows(api, model, name, data=data, args={"learning_rate": rates}).raise_for_status()

    def rows_of(run: int) -> list[Row]:
        rows = [_row(run, step + 1) for step in range(points)]
        if eval_rows:
            rows[-1].values["eval_loss"] = 1 + run / 1000
        return rows

    predictions_of = (lambda key: _predictions(key.run, points, eval_rows)) if eval_rows else None
    pretend_to_train(api, lambda key: rows_of(key.run), predictions_of=predictions_of)
    # A whole controller works out a sweep's ties when the sweep ends. This one does so when it is first asked.
    while api.http.get(f"/sweeps/{name}").json().get("intervals_pending"):
        time.sleep(0.2)


def _time_to_draw(browser: Browser, url: str, name: str, runs: int) -> float:
    with browser.new_context(viewport={"width": 1600, "height": 1000}) as nothing_cached:
        page, began = nothing_cached.new_page(), time.monotonic()
        page.goto(f"{login_tickets.login_link(url, TOKEN)}&sweep={name}", wait_until="commit")
        value_in(page, f"({DRAWN})({runs})")
        page.evaluate("new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)))")
        return time.monotonic() - began


def _row(run: int, step: int) -> Row:
    return Row(
        step=step, at=step, values={"loss": run / 100 + step**-0.3 + random.random() / 9, "grad_norm": random.random()}
    )


def _predictions(run: int, step: int, rows: int) -> Predictions:
    losses = RowStatistics(values=[[random.gauss(1 + run / 1000, 0.2), 1] for _ in range(rows)])
    texts = [f"Row {row}" for row in range(rows)]
    return Predictions(
        step=step, rows_key="rows", prompts=texts, references=list(texts), statistics={"eval_loss_per_token": losses}
    )


if __name__ == "__main__":
    main()
