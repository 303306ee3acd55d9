"""Random faults among sweeps of every kind, each run of which must still end as under plain TRL.

The sweeps get random priorities. Each sweep that has ended is checked, and then goes through `gc` during a fault.
"""

import contextlib
import itertools
import os
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil

from support import cases, tiny
from support.fleets import wait_until
from support.gates import at_each_step
from support.plain import assert_same
from tunefleet import FleetError, choice

SEEDS = (1, 2)
RATES = (1e-4, 1e-3, 5e-3)
_OF_THE_SWEEP = ("prune", "budget", "is_without_users_code")


def three_trainers(model):
    """By kind, a spec without choices."""
    specs = {
        "sft": cases.case(max_steps=40, gradient_accumulation_steps=2, logging_steps=3),
        "dpo": cases.dpo_case(lora=None, max_steps=40),
        "grpo": cases.grpo_case(max_steps=40, beta=0.1, steps_per_generation=3, per_device_train_batch_size=2),
    }
    return {trainer: {"trainer": trainer, "model": model} | spec for trainer, spec in specs.items()}


def all_kinds(folders):
    on_two = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "max_steps": 15}
    in_rounds = cases.case(data={"eval": tiny.rows(40, seed=1)}, max_steps=24)
    own_class = cases.own_classes(folders)["state of its own"]
    specs = {
        "DDP": ("dpo", cases.dpo_case(**on_two) | {"devices_per_run": 2}),
        "kto": ("kto", cases.kto_case(max_steps=30)),
        "auto": ("sft", in_rounds | {"prune": "auto"}),
        "rloo": ("rloo", cases.grpo_case(max_steps=20, steps_per_generation=2)),
        "early tasks": ("sft", cases.case(max_steps=60) | {"is_without_users_code": True}),
        "FSDP2": ("sft", cases.case(lora=None, fsdp=True, **on_two) | {"devices_per_run": 2}),
        "reward": ("reward", cases.reward_case(max_steps=30)),
        "a budget of steps": ("sft", in_rounds | {"budget": {"steps": 45}}),
        "distillation": ("distillation", cases.distillation_case(folders, max_steps=20)),
        "a class": ("sft", own_class | {"args": own_class["args"] | {"max_steps": 30}}),
        "a budget of time": ("sft", in_rounds | {"prune": "auto", "budget": {"hours": 2}}),
    }
    more = {kind: {"trainer": trainer, "model": folders["model"]} | spec for kind, (trainer, spec) in specs.items()}
    return three_trainers(folders["model"]) | more


def _has_rounds(spec):
    return "prune" in spec or "budget" in spec


def _varied(spec):
    return ("learning_rate", RATES) if _has_rounds(spec) else ("seed", SEEDS)


def runs_of(spec):
    """The spec of each of the sweep's runs, for plain TRL."""
    key, values = _varied(spec)
    alone = {name: value for name, value in spec.items() if name not in _OF_THE_SWEEP}
    return [alone | {"args": spec["args"] | {key: value}} for value in values]


@dataclass
class Outcome:
    recoveries: dict = field(default_factory=lambda: defaultdict(list))
    """For each kind of fault, the seconds until both workers had taken a step again."""
    runs_by_kind: Counter = field(default_factory=Counter)
    runs_freed: int = 0
    runs_given_up: int = 0
    """How often faults hit one run so many times in a row that it failed, as it should, and had to be resumed."""
    steps: int = 0
    """Of the runs that note their steps, as are `steps_repeated`."""
    steps_repeated: int = 0

    @property
    def runs(self):
        return self.runs_by_kind.total()


def _noting_steps(path):
    def note(args, step):
        time.sleep(0.02)  # So that most faults come within a chunk, as they would with a real model.
        with path.open("a") as file:
            file.write(f"{time.time()} {os.getpid()} {args.process_index}\n")

    return at_each_step(note)


class _Chaos:
    def __init__(self, fleet, kinds, expected, seed):
        self._fleet, self._kinds, self._expected, self._seed = fleet, kinds, expected, seed
        self._chance, self._next_kind = random.Random(seed), itertools.cycle(kinds)
        self._steps = fleet.home / f"steps-{seed}.txt"
        self._steps.touch()
        self._kind_of, self._resumed, self._checked, self._to_collect = {}, set(), {}, []
        self.outcome = Outcome()

    def _noted_steps(self):
        return [line.split() for line in self._steps.read_text().split("\n")[:-1]]

    def _submit(self, kind):
        self._kind_of[name := f"chaos {self._seed}.{len(self._kind_of)}"] = kind
        spec = dict(self._kinds[kind])
        key, values = _varied(spec)
        spec |= {"name": name, "chunks": 5, "args": spec["args"] | {key: choice(*values)}}
        spec |= {"cadence": {"checkpoint": {"steps": 12}}, "priority": self._chance.choice(["low", "normal", "high"])}
        if not spec.pop("is_without_users_code", False):
            spec["trainer_kwargs"] = _noting_steps(self._steps)
        self._fleet.submit(spec)

    def keep_busy(self):
        active = sum(sweep["state"] != "finished" for sweep in self._fleet.status()["sweeps"])
        for kind in itertools.islice(self._next_kind, max(0, 3 - active)):
            self._submit(kind)

    def trains_again(self, since):
        """When the later of the two workers took its first step after `since`, or False."""
        self.keep_busy()
        pids = self._fleet.wait_until_whole()
        first = {int(pid): float(at) for at, pid, _ in reversed(self._noted_steps()[-2000:]) if float(at) > since}
        return pids <= first.keys() and max(first[pid] for pid in pids)

    def inject(self, fault):
        """Returns the seconds until the fleet has recovered."""
        time.sleep(self._chance.uniform(0, 1.5))
        self.keep_busy()
        began = time.time()
        with ThreadPoolExecutor(1) as beside:
            collecting = beside.submit(self.collect, self._fleet.client())
            wait_until(lambda: self._strikes(fault), seconds=300)
            self._fleet.wait_until_whole()
            since = time.time()
            recovered_at = wait_until(lambda: self.trains_again(since), seconds=300)
        with contextlib.suppress(FleetError):  # The same sweeps are collected again during the next fault.
            collecting.result()
        self.outcome.recoveries[fault].append(recovered_at - began)
        return recovered_at - began

    def _strikes(self, fault):
        """False if the fault has found nothing to hit, and must be tried again."""
        try:
            fault(self._fleet, lambda: None)
        except psutil.NoSuchProcess:  # The process has ended by itself, as a group's ranks do.
            return False
        except AssertionError:
            if any(sweep["state"] != "finished" for sweep in self._fleet.status()["sweeps"]):
                raise
            self.keep_busy()  # All sweeps have ended while the fault waited for a task.
            return False
        return True

    def collect(self, client):
        if names := list(self._to_collect):
            client.gc(names, keep_top=1)
            del self._to_collect[: len(names)]

    def check_ended_sweeps(self):
        """Returns whether every sweep has been checked."""
        for brief in self._fleet.status()["sweeps"]:
            if brief["state"] == "finished" and brief["name"] in self._kind_of.keys() - self._checked.keys():
                self._check(self._fleet.sweep(brief["name"]))
        return self._checked.keys() == self._kind_of.keys()

    def _check(self, sweep):
        """The runs that a round has set aside are first trained to their end, so that they can be compared too."""
        name, spec = sweep["name"], self._kinds[self._kind_of[sweep["name"]]]
        if given_up := [run for run in sweep["runs"] if (run["error"] or "").startswith("Gave up after")]:
            self.outcome.runs_given_up += len(given_up)
            self._fleet.client().sweep(name).resume()
            return
        if _has_rounds(spec) and name not in self._resumed:
            assert {run["state"] for run in sweep["runs"]} == {"completed", "pruned"}, sweep
            assert sum(run["step"] for run in sweep["runs"]) <= spec.get("budget", {}).get("steps", 1000), sweep
            self._resumed.add(name)
            for run in [run for run in sweep["runs"] if run["state"] == "pruned"]:
                self._fleet.client().sweep(name).runs[run["id"]].resume()
            return
        for run, alone in zip(sweep["runs"], runs_of(spec), strict=True):
            assert (run["state"], run["error"]) == ("completed", None), (name, run["error"])
            self._assert_exact(run, alone)
        self._checked[name] = sweep
        self._to_collect.append(name)

    def _assert_exact(self, run, alone):
        history = [{key: row[key] for key in row if not key.startswith("partial_")} for row in run["history"]]
        assert_same(run["model"], history, self._expected(alone))

    def finish(self):
        """After `gc`, each sweep has all its results, and its winner's model."""
        wait_until(self.check_ended_sweeps, seconds=600, pause=0.5)
        self.collect(self._fleet.client())
        for name, before in self._checked.items():
            sweep, kind = self._fleet.sweep(name), self._kind_of[name]
            for run, earlier, alone in zip(sweep["runs"], before["runs"], runs_of(self._kinds[kind]), strict=True):
                assert all(run[key] == earlier[key] for key in ("state", "step", "rank", "score", "history")), name
                assert run["is_freed"] == (run["id"] != sweep["best"]), name
                if not run["is_freed"]:
                    self._assert_exact(run, alone)
                self.outcome.runs_by_kind[kind] += 1
                self.outcome.runs_freed += run["is_freed"]
                self.outcome.steps += 0 if "is_without_users_code" in self._kinds[kind] else run["step"]
            self._fleet.assert_tracked_once(sweep)
            self._fleet.assert_tidy(sweep)
        self.outcome.steps_repeated = sum(rank == "0" for *_, rank in self._noted_steps()) - self.outcome.steps
        return self.outcome


def run(fleet, kinds, expected, faults, seed, say=lambda line: None):
    """Injects `faults`, each a moment after the fleet has recovered from the last. Raises if anything was lost."""
    chaos = _Chaos(fleet, kinds, expected, seed)
    wait_until(lambda: chaos.trains_again(0))
    for number, fault in enumerate(faults, 1):
        say(f"{number:>4} {fault.__name__} {chaos.inject(fault):.1f} s")
        chaos.check_ended_sweeps()
    return chaos.finish()
