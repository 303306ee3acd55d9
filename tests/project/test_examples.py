"""The examples, on the tiny model."""

import json

import nbclient
import nbformat
import pytest

from support import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.yaml")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_example_trains_and_ranks(fleet, model, path):
    sweep = json.loads(fleet.cli("run", path, "--set", f"model={model}", "--json").stdout)
    assert len(sweep["runs"]) > 1
    assert all(run["state"] == "completed" and run["score"] is not None for run in sweep["runs"])


@pytest.mark.parametrize(
    ("path", "shown"),
    [("sums/grpo.yaml", "The reward correct gives 0"), ("brevity/dpo.yaml", "<|assistant|>⟦Thank you so very much")],
)
def test_an_example_passes_its_check(fleet, model, path, shown):
    assert shown in fleet.cli("check", EXAMPLES / path, "--set", f"model={model}").stdout


def test_the_notebook_runs_in_a_real_kernel(fleet, model):
    notebook = nbformat.read(EXAMPLES / "sums" / "notebook.ipynb", as_version=4)
    (setting,) = [cell for cell in notebook.cells if cell.source.startswith("MODEL =")]
    setting.source = f"MODEL = {model!r}"
    with fleet.environment():
        nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": EXAMPLES / "sums"}}).execute()
    table = notebook.cells[-2].outputs[0].data["text/plain"]
    assert table.count("completed") == 2
    assert "rewards/brevity/mean" in table
