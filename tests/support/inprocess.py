"""The worker's training path without a fleet around it, for tests that reach into a snapshot."""

import os

from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet_common.protocol.messages import ChunkTask, RunKey
from tunefleet_common.spec.plan import make_plan
from tunefleet_common.spec.policies import Cadence
from tunefleet_common.store import FolderStore
from tunefleet_gpuworker.host.shared_memory import HostFolder
from tunefleet_gpuworker.models.export import write_model
from tunefleet_gpuworker.run.builder import Builder
from tunefleet_gpuworker.state.snapshot_files import StateFiles, read_values, write_values
from tunefleet_gpuworker.state.training_state import TrainingState


def write_state(state, path):
    write_values(path, state.weights, state.to_values())


def read_state(path):
    return TrainingState.from_values(*read_values(path))


def run_config(store, spec, catalog):
    """The configuration of a spec's first run, with its uploads in the store."""
    with stage(load_spec(spec), catalog) as staged:
        for content in staged.uploads.values():
            content.copy_to(store)
    return make_plan(staged.spec, catalog).runs[0]


class Bench:
    """A spec's first run, and the parts of a worker that build it and keep its states."""

    def __init__(self, folder, spec, catalog):
        self.store, self.host = FolderStore(folder / "store"), HostFolder(folder / "shm", None)
        self.config = run_config(self.store, spec, catalog)
        self.builder = Builder(self.store, folder / "cache", self.host)
        self.files = StateFiles(self.host, "host", self.store)

    def build(self, saved=None):
        return self.builder.build(self.config, saved)

    def task(self, **changes):
        nothing = dict.fromkeys(("state", "weights", "baseline")) | dict.fromkeys(("rungs", "evict"), ())
        flags = dict.fromkeys(("judged_at_evaluations", "only_model", "needs_whole_gpu"), False)
        first = {"lease": "lease", "turn": 1, "purpose": "train", "run": RunKey("sweep", 1), "chunks": 1}
        return ChunkTask(**first | nothing | flags | {"config": self.config, "cadence": Cadence()} | changes)


def patching_workers(folder, code):
    """The variables for a fleet whose Celery workers run `code` as they start."""
    (folder / "patch").mkdir(parents=True)
    text = f"import sys\nif 'tunefleet_gpuworker.process.celery_worker' in sys.orig_argv:\n    exec({code!r})\n"
    (folder / "patch" / "sitecustomize.py").write_text(text)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "patch"), os.environ.get("PYTHONPATH")]))}


def train_rebuilding(folder, spec, catalog, at=None, tamper=lambda state: state):
    """Trains, and starts anew from a snapshot file after each step in `at`, by default all. Returns model, history."""
    store = FolderStore(folder / "store")
    config, builder = run_config(store, spec, catalog), Builder(store, folder / "cache")
    training, rows = builder.build(config, None), []
    while not training.is_over:
        training.step()
        training.require_finite()
        if not training.is_over and (at is None or training.global_step in at):
            rows += training.take_rows()
            write_state(training.capture(), folder / "state")
            training.close()
            training = builder.build(config, tamper(read_state(folder / "state")))
    training.finish()
    training.evaluate()
    write_model(training.trainer, config, training.pins, folder / "model")
    return folder / "model", [{"step": row.step, **row.values} for row in rows + training.take_rows()]
