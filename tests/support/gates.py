"""Holds runs at a step, so that a test can act at a known moment."""

import time

from support.fleets import wait_until


def at_each_step(action):
    """A `trainer_kwargs` that calls `action(args, step)` at the end of each step."""

    def more(*_):
        from transformers import TrainerCallback

        class Hook(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                action(args, state.global_step)

        return {"callbacks": [Hook()]}

    return more


def gated(spec, gate, step, others=()):
    """The spec, whose runs wait at the end of `step` for as long as the file `gate` exists. `others` are by step."""
    gates = {step: gate} | dict(others)

    def hold(args, at):
        if at in gates and gates[at].exists():
            gates[at].with_suffix(f".reached{args.seed}").touch()
            while gates[at].exists():
                gates[at].with_suffix(".waiting").write_bytes(bytes(1 << 17))  # To the watchdog, this is a download.
                time.sleep(0.02)

    for each in gates.values():
        each.touch()
    return spec | {"trainer_kwargs": at_each_step(hold)}


def wait_at(gate, runs=1):
    """Waits until runs with so many different seeds have come to the gate."""
    wait_until(lambda: len(list(gate.parent.glob(f"{gate.name}.reached*"))) >= runs)
