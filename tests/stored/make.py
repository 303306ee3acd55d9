"""Stores a small home in the present formats, for later releases to open. Run it once for each new format:

PYTHONPATH=tests .venv/bin/python tests/stored/make.py tests/stored/format-N.tar.gz
"""

import contextlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

from support import hub, tiny
from support.fleets import Fleet, wait_until
from support.stored import COLLECTED, FROM_A_BUNDLE, IN_ROUNDS, OWN_CLASS, SHARDED, SPECS, hub_variables

FUNCTIONS = """
import os
import time

from transformers import TrainerCallback
from trl import RewardTrainer


class Fading(RewardTrainer):
    def __init__(self, rate, **arguments):
        super().__init__(**arguments)
        self.rate, self.scale = rate, 1.0

    def compute_loss(self, *arguments, **keywords):
        if not self.model.training:
            return super().compute_loss(*arguments, **keywords)
        self.scale *= self.rate
        return self.scale * super().compute_loss(*arguments, **keywords)


class Slow(TrainerCallback):
    def on_step_end(self, *_, **__):
        time.sleep(float(os.environ.get("STEP_SECONDS", 0)))


def slow(model, tokenizer):
    return {"callbacks": [Slow()]}


def distinct_letters(completions, **kwargs):
    return [float(len(set(completion))) for completion in completions]
"""


def main(archive):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        root = Path(scratch)
        Path("functions.py").write_text(FUNCTIONS)
        with hub.serving({"team/tiny": Path(tiny.make_model(root / "model"))}) as url:
            variables = {"STEP_SECONDS": "0.5", "TUNEFLEET_USER": "owner"} | hub_variables(url, root)
            fleet = Fleet(root / "home", None, workers=2, **variables)
            names = [*SPECS, SHARDED["name"], OWN_CLASS["name"]]
            with contextlib.closing(fleet.start()):
                fleet.submit(SPECS["finished"]).wait().runs[1].clone({"args.max_steps": 6}, start="state").sweep.wait()
                fleet.client().gc(fleet.submit(COLLECTED).wait(), keep_top=1)
                bundled = fleet.client().sweep(COLLECTED["name"]).best().export("bundled", bundle=True, with_data=True)
                fleet.cli("run", bundled / "bundle/spec.yaml", "--set", f"name={FROM_A_BUNDLE}")
                fleet.submit(IN_ROUNDS | {"trainer_kwargs": "functions.py:slow"})
                wait_until(lambda: fleet.sweep(IN_ROUNDS["name"])["runs"][2]["step"] >= 6)
                fleet.client().sweep(IN_ROUNDS["name"]).stop()
                for name in ("sft", "dpo", "grpo"):
                    rewards = {"rewards": "functions.py:distinct_letters"} if name == "grpo" else {}
                    fleet.submit(SPECS[name] | rewards | {"trainer_kwargs": "functions.py:slow"})
                for spec in (SHARDED, OWN_CLASS):
                    fleet.submit(spec | {"trainer_kwargs": "functions.py:slow"})
                wait_until(lambda: all(fleet.sweep(name)["runs"][0]["step"] >= 2 for name in names))
                fleet.client().sweep("dpo").stop()
            views = {name: fleet.sweep(name) for name in [*names, IN_ROUNDS["name"], COLLECTED["name"], FROM_A_BUNDLE]}
        states = [view["runs"][0]["state"] for view in views.values()]
        assert states == [
            "completed",
            "waiting",
            "stopped",
            "waiting",
            "waiting",
            "waiting",
            "pruned",
            "completed",
            "completed",
        ]
        Path("views.json").write_text(json.dumps(views).replace(str(fleet.home), "HOME"))
        with tarfile.open(archive, "w:gz") as tar:
            for name in ("views.json", "model", "home/redis", "home/store"):
                tar.add(name)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
