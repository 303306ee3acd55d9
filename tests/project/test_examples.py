"""The examples, on the tiny model."""

import nbclient
import nbformat
import pytest

from support import ROOT
from tunefleet.submit.spec_file import load_spec

EXAMPLES = ROOT / "examples"
SPECS = sorted(EXAMPLES.rglob("*.yaml"))


@pytest.fixture(scope="module")
def trained(shared_fleet, model):
    """The fleet, once one command has trained all the examples. Some start from others."""
    shared_fleet(2).cli("run", *SPECS, "--set", f"model={model}")
    return shared_fleet(2)


@pytest.mark.parametrize("path", SPECS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_example_trains_and_ranks(trained, path):
    sweep = trained.sweep(load_spec(path).values["name"])
    assert len(sweep["runs"]) > 1
    assert all(run["state"] == "completed" and run["score"] is not None for run in sweep["runs"])


def test_the_examples_pass_their_check(fleet, model):
    shown = {
        "sums/grpo.yaml": "The reward correct gives 0",
        "brevity/dpo.yaml": "<|assistant|>⟦Thank you so very much",
        "brevity/reward.yaml": "The first row's rejected text as the model sees it",
    }
    said = fleet.cli("check", *(EXAMPLES / path for path in shown), "--set", f"model={model}").stdout
    assert [text for text in shown.values() if text not in said] == []


def test_the_notebook_runs_in_a_real_kernel(fleet, model):
    notebook = nbformat.read(EXAMPLES / "sums" / "notebook.ipynb", as_version=4)
    (setting,) = [cell for cell in notebook.cells if cell.source.startswith("MODEL =")]
    setting.source = f"MODEL = {model!r}"
    with fleet.environment():
        nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": EXAMPLES / "sums"}}).execute()
    table = notebook.cells[-2].outputs[0].data["text/plain"]
    assert table.count("completed") == 2
    assert "rewards/brevity/mean" in table
