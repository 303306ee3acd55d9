"""A sweep on several hosts that is held at known steps, so that a test can take a host away."""

import json

from support.fleets import wait_until
from support.gates import gated, wait_at
from support.plain import assert_same
from tunefleet import choice
from tunefleet_common.store import RemoteStore, layout

SEEDS = (1, 2)


class Held:
    """Two runs, whose chunks end at the steps 3, 6, 9 and 12. Both have checkpoints. Each host holds one at 7."""

    def __init__(self, hosts, spec, folder, **overrides):
        """`overrides` are keys of the spec that differ for the fleet, such as the model's path in a container."""
        self.spec, self.folder, self.store = spec, folder, RemoteStore(hosts.store, folder)
        spec = gated(spec | overrides, folder / "5", 5, {step: folder / str(step) for step in (7, 11)})
        more = {"chunks": 4, "cadence": {"checkpoint": {"steps": 4}}, "args": spec["args"] | {"seed": choice(*SEEDS)}}
        self.id = hosts.client.sweep(hosts.client.submit(spec | more).name)["id"]
        wait_until(lambda: self.stored_steps().count(4) == len(hosts.hosts), pause=0.2)
        self.let_past(5)
        wait_at(folder / "7", runs=len(hosts.hosts))
        wait_until(lambda: all(self.stored_steps()), pause=0.2)

    def stored_saves(self):
        records = json.loads(self.store.find(layout.records(self.id)) or '{"runs": []}')
        return [run["saves"] for run in records["runs"]]

    def stored_steps(self):
        return [saves["checkpoint"] and saves["checkpoint"]["step"] for saves in self.stored_saves()]

    def wait_until_stranded(self):
        """Waits until a silent host's run may go elsewhere. The host can count as alive for longer than its worker."""
        wait_until(lambda: any(saves["is_stranded"] for saves in self.stored_saves()), pause=0.2)

    def wait_at(self, step, runs):
        wait_at(self.folder / str(step), runs)

    def let_past(self, *steps):
        for step in steps:
            (self.folder / str(step)).unlink()

    def assert_exact(self, fleet, expected):
        """Returns each run's chunks, as their first steps and their workers."""
        sweep = fleet.client().sweep(self.spec["name"]).wait(timeout=300)
        runs = fleet.sweep(sweep.name)["runs"]
        for run, seed in zip(runs, SEEDS, strict=True):
            assert (run["state"], run["model"].startswith(f"{self.store.url}/")) == ("completed", True)
            model = sweep.runs[run["id"]].export(self.folder / f"model{seed}")
            assert_same(model, run["history"], expected(self.spec | {"args": self.spec["args"] | {"seed": seed}}))
        return [[(chunk["from_step"], chunk["worker"]) for chunk in run["chunks"]] for run in runs]
