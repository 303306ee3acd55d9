"""The time to write a large sweep's report through the controller, beside that from the store with the fleet down."""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from support.servers import TOKEN, pretend_to_train, running_controller, submit_rows
from tunefleet import choice
from tunefleet.fleet.api import Api
from tunefleet.operations.report import write_report
from tunefleet_common.protocol.messages import Row
from tunefleet_common.store.archive import Archive
from tunefleet_controller.sweeps.archiving import Archiver
from tunefleet_controller.sweeps.cleanup import StoreCleaner
from tunefleet_controller.sweeps.run_creation import RunCreator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=520)
    parser.add_argument("--points", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text("{}")
        with running_controller(folder, None) as api:
            answer = submit_rows(api, name, "large", args={"seed": choice(*range(options.runs))})
            pretend_to_train(api, lambda _: [_row(step + 1) for step in range(options.points)])
            cleaner = StoreCleaner(api.controller, RunCreator(api.controller, api.redis, folder / "cache"))
            Archiver(api.controller, api.views, cleaner)(answer.raise_for_status().json()["id"], [])
            for fleet, reader in (("up", Api(api.url, TOKEN, local=True)), ("down", Archive(api.store))):
                seconds = statistics.median(_seconds(reader, folder / "report.html") for _ in range(3))
                print(f"{options.runs} runs of {options.points} points, with the fleet {fleet}: {seconds:.1f} s")


def _seconds(reader: Api | Archive, path: Path) -> float:
    began = time.monotonic()
    write_report(reader, "large", path)
    return time.monotonic() - began


def _row(step: int) -> Row:
    return Row(step=step, at=step, values={"loss": random.random(), "grad_norm": random.random()})


if __name__ == "__main__":
    main()
