"""The worker's training path without a fleet around it, for tests that reach into a snapshot."""

from tunefleet.specfile import load_spec
from tunefleet.staging import stage
from tunefleet_common.spec import make_plan
from tunefleet_common.store import FolderStore
from tunefleet_gpuworker.builder import Builder
from tunefleet_gpuworker.export import write_model
from tunefleet_gpuworker.snapshot import read_state, write_state


def run_config(store, spec, catalog):
    """The configuration of a spec's first run, with its uploads in the store."""
    with stage(load_spec(spec), catalog) as staged:
        for content in staged.uploads.values():
            content.copy_to(store)
    return make_plan(staged.spec, catalog).runs[0]


def train_rebuilding(folder, spec, catalog, at=None, tamper=lambda state: state):
    """Trains, and starts anew from a snapshot file after each step in `at`, by default all. Returns model, history."""
    store = FolderStore(folder / "store")
    config, builder = run_config(store, spec, catalog), Builder(store, folder / "cache")
    training, rows = builder.build(config, None), []
    while not training.over:
        training.advance()
        if not training.over and (at is None or training.step in at):
            rows += training.take_rows()
            write_state(training.capture(), folder / "state")
            training.close()
            training = builder.build(config, tamper(read_state(folder / "state")))
    training.finish()
    training.evaluate()
    write_model(training.trainer, config, folder / "model")
    return folder / "model", [{"step": row.step, **row.values} for row in rows + training.take_rows()]
