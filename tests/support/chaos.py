"""Random faults in SFT, DPO and GRPO sweeps, each run of which must still end as under plain TRL."""

import itertools
import os
import random
import time
from collections import defaultdict
from dataclasses import dataclass

from support import cases
from support.fleets import wait_until
from support.gates import at_each_step
from support.plain import assert_same
from tunefleet import choice

SEEDS = (1, 2)
CONFIGS = {
    "sft": cases.case(max_steps=40, gradient_accumulation_steps=2, logging_steps=3),
    "dpo": cases.dpo_case(lora=None, max_steps=40),
    "grpo": cases.grpo_case(max_steps=40, beta=0.1, steps_per_generation=3, per_device_train_batch_size=2),
}


@dataclass
class Outcome:
    recoveries: dict
    """For each kind of fault, the seconds until both workers had taken a step again."""
    runs: int
    steps: int
    steps_repeated: int


def _noting_steps(path):
    def note(args, step):
        time.sleep(0.02)  # So that most faults come within a chunk, as they would with a real model.
        with path.open("a") as file:
            file.write(f"{time.time()} {os.getpid()}\n")

    return at_each_step(note)


def _first_steps(path, since):
    lines = [line.split() for line in path.read_text().split("\n")[:-1]]
    return {int(pid): float(at) for at, pid in reversed(lines) if float(at) > since}


def run(fleet, model, expected, faults, seed, say=lambda line: None):
    """Injects `faults`, each a moment after the fleet has recovered from the last. Raises if anything was lost."""
    chance, steps, recoveries = random.Random(seed), fleet.home / f"steps-{seed}.txt", defaultdict(list)
    steps.touch()
    names, trainers = {}, itertools.cycle(CONFIGS)

    def keep_busy():
        active = sum(sweep["state"] != "finished" for sweep in fleet.status()["sweeps"])
        for trainer in itertools.islice(trainers, max(0, 3 - active)):
            names[name := f"chaos {seed}.{len(names)}"] = trainer
            spec = {"name": name, "trainer": trainer, "model": model, **CONFIGS[trainer], "chunks": 5}
            spec["args"] = spec["args"] | {"seed": choice(*SEEDS)}
            fleet.submit(spec | {"trainer_kwargs": _noting_steps(steps), "cadence": {"checkpoint": {"steps": 12}}})

    def training_again(since):
        keep_busy()
        pids, first = fleet.wait_until_whole(), _first_steps(steps, since)
        return pids <= first.keys() and max(first[pid] for pid in pids)

    wait_until(lambda: training_again(0))
    for number, fault in enumerate(faults, 1):
        time.sleep(chance.uniform(0, 1.5))
        keep_busy()
        began = time.time()
        fault(fleet, lambda: None)
        fleet.wait_until_whole()
        recoveries[fault].append(wait_until(lambda since=time.time(): training_again(since)) - began)  # noqa: B008
        say(f"{number:>4} {fault.__name__} {recoveries[fault][-1]:.1f} s")

    sweeps = [fleet.sweep(fleet.client().sweep(name).wait(timeout=600).name) for name in names]
    for sweep in sweeps:
        config = CONFIGS[names[sweep["name"]]]
        for each, run_seed in zip(sweep["runs"], SEEDS, strict=True):
            assert (each["state"], each["error"]) == ("completed", None), (sweep["name"], each["error"])
            alone = {"trainer": names[sweep["name"]], "model": model, **config}
            assert_same(each["model"], each["history"], expected(alone | {"args": config["args"] | {"seed": run_seed}}))
        fleet.assert_tracked_once(sweep)
        fleet.assert_tidy(sweep)
    needed = sum(each["step"] for sweep in sweeps for each in sweep["runs"])
    return Outcome(recoveries, len(sweeps) * len(SEEDS), needed, len(steps.read_text().splitlines()) - needed)
