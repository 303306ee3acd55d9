"""The time to fetch and print a large sweep's ranking with its ties, beside the same without them."""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy

from support.judged_sweeps import finish, predictions_of, submit_runs
from support.servers import TOKEN, running_controller
from tunefleet.display.tables import print_ranking
from tunefleet.fleet.api import Api


class MadeUpRuns(dict):
    """Makes each run's predictions when they are asked for, and keeps none."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __missing__(self, run: int) -> object:
        return predictions_of(numpy.random.default_rng(run).normal(2 + run / 2000, 0.3, self.rows).tolist())


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        work()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        Path(name, "config.json").write_text("{}")
        with running_controller(Path(name), None) as api:
            submit_runs(api, name, "large", options.runs)
            finish(api, MadeUpRuns(options.rows))
            seconds = seconds_of(lambda: api.views.ties.mark(api.views.named("large"), 600))
            print(
                f"{options.runs} runs of {options.rows:,} rows: reading and judging all of them takes {seconds:.1f} s"
            )
            reader = Api(api.url, TOKEN, local=True)
            assert all(run.interval for run in reader.sweep("large").runs)
            for title, work in (
                ("fetching", lambda: reader.sweep("large")),
                ("fetching and printing", lambda: print_ranking(reader.sweep("large"))),
            ):
                without, with_ties = [], []
                for _ in range(options.repeats):
                    with mock.patch.object(api.views.ties, "mark"):
                        without.append(seconds_of(work))
                    with_ties.append(seconds_of(work))
                before, after = statistics.median(without) * 1000, statistics.median(with_ties) * 1000
                print(f"  {title}: {after:.1f} ms, and {before:.1f} ms without ties: {after / before:.2f} times")


if __name__ == "__main__":
    main()
