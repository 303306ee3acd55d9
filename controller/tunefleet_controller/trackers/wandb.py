"""Weights & Biases: a group per sweep, and in it one W&B run per run."""

import math
import os
from pathlib import Path
from typing import Any

from tunefleet_common.protocol.messages import Row
from tunefleet_common.spec.strict import digest
from tunefleet_common.system.files import remove
from tunefleet_controller.trackers.base import RunMissing, TrackedRun

# The process that logs is the controller, whose output, machine and code say nothing of the run.
_SETTINGS = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "silent": True,
    "symlink": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandbTracker:
    """Logs runs to W&B, which sends in the background and tells which steps it has only when a run is opened.

    A run that is not open therefore counts as missing, and is fed from its start. Online, W&B reports the steps that it
    already has. Offline, W&B cannot resume a run, so the run's new folder replaces the old folder.
    """

    title = "Weights & Biases"

    def __init__(self, home: Path) -> None:
        self._folder = Path(os.environ.get("WANDB_DIR") or home)
        self._open: dict[str, Any] = {}
        self._next_steps: dict[str, int] = {}

    def start(self, run: TrackedRun) -> str:
        import wandb

        if (handle := digest(str(run.key))) not in self._open:
            self._folder.mkdir(parents=True, exist_ok=True)
            if os.environ.get("WANDB_MODE") in ("offline", "dryrun"):
                for folder in self._folder.glob(f"wandb/offline-run-*-{handle}"):
                    remove(folder)
            opened = self._open[handle] = wandb.init(
                project=os.environ.get("WANDB_PROJECT") or "tunefleet",
                group=run.sweep.name,
                # A later sweep may have the same name, and so the same group. W&B takes 64 characters here.
                job_type=run.sweep.id[-64:],
                name=run.name,
                id=handle,
                config=run.params,
                dir=self._folder,
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(**_SETTINGS),
            )
            self._next_steps[handle] = opened.step
        return handle

    def log(self, handle: str, rows: list[Row]) -> None:
        run = self._run(handle)
        for row in rows:
            if row.step >= self._next_steps[handle]:
                values = {name: math.nan if value is None else value for name, value in row.curves.items()}
                run.log(values, step=row.step, commit=True)
                self._next_steps[handle] = row.step + 1

    def set_state(self, handle: str, state: str, outcome: str) -> None:
        run = self._run(handle)
        if state != "running":
            run.summary["outcome"] = f"{state}: {outcome}"
            del self._open[handle], self._next_steps[handle]
            run.finish(exit_code=int(state in ("failed", "diverged")))

    def _run(self, handle: str) -> Any:
        if handle not in self._open:
            raise RunMissing
        return self._open[handle]
