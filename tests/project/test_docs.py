"""The manual's examples, run as they are written but on the tiny model, and its reference beside the code."""

import itertools
import re
import shlex
import shutil

import pytest
import torch
import typer

import tunefleet
from support import ROOT
from support.fleets import wait_until
from support.plain import read_weights, reset_libraries
from tunefleet.cli import app
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet_common.spec.config import ModelSpec, RunConfig
from tunefleet_common.spec.data_spec import DataSpec
from tunefleet_common.spec.sweep_settings import SweepSettings
from tunefleet_common.system.settings import Settings

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW = """
import os, time, transformers
class Slow(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        time.sleep(state.global_step > 4 and os.path.exists({flag!r}))
def slow(*_):
    return {{"callbacks": [Slow()]}}
"""


def blocks(page, language, model="some/model"):
    text = (ROOT / page).read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", model)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(page):
    lines = [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]
    return [words[1:] for words in lines if words[:1] == ["tunefleet"]]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for example in ("orders", "brevity"):
        shutil.copytree(
            ROOT / "examples" / example, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.yaml")
        )
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_readme(fleet, model, folder):
    (folder / "cafe.yaml").write_text(*blocks("README.md", "yaml", model))
    for command in commands("README.md"):
        fleet.cli(*command)
    with fleet.environment():
        exec(*blocks("README.md", "python"), names := {})
    lowest = min(fleet.sweep("cafe")["runs"], key=lambda run: run["metrics"]["eval_loss"])
    expected = read_weights(names["sweep"].runs[lowest["id"]].export("lowest"))
    assert expected
    for exported in ("best", "winner"):
        torch.testing.assert_close(read_weights(exported), expected, rtol=0, atol=0)


def test_the_guide(fleet, model, folder, capsys):
    """The tiny model is slowed down until it has been steered. The fleet is shared, so it stays up."""
    (flag := folder / "slow").touch()
    (folder / "slow.py").write_text(SLOW.format(flag=str(flag)))
    (folder / "menu.yaml").write_text(blocks("docs/guide.md", "yaml", model)[0])
    said = {}
    for command in itertools.takewhile(lambda command: command != ["down"], commands("docs/guide.md")):
        if command[0] == "status":
            wait_until(lambda: all(run["step"] for run in fleet.sweep("menu")["runs"]))
        elif command[0] == "wait":
            flag.unlink()
        said[command[0]] = fleet.cli(
            *command, *["--set", "trainer_kwargs=slow.py:slow"] * (command[0] == "submit")
        ).stdout
    runs = fleet.sweep("menu")["runs"]
    assert [run["state"] for run in runs] == ["stopped", "completed", "completed", "completed"]
    assert (runs[3]["parent"], runs[3]["start"], runs[3]["params"]) == (3, "state", {"args.learning_rate": 1e-3})
    assert re.search(r"all +3 +24 .* [MG]iB .*\nmenu would take about \dm\d\ds on 2 workers", said["estimate"])
    heading, *rows = said["evaluate"].splitlines()
    assert (heading.split()[3:], len(rows)) == (["eval_loss", "eval_mean_token_accuracy"], 3)
    exec(*blocks("docs/guide.md", "python"))
    assert capsys.readouterr().out.endswith("\n")


def test_the_guide_to_baselines(fleet, model, folder):
    """The café's orders stand in for the E2E data."""
    (folder / "devset.csv").write_text((folder / "orders.csv").read_text().replace("order,ticket", "mr,ref", 1))
    (folder / "e2e.yaml").write_text(blocks("docs/guide.md", "yaml", model)[1])
    ran, compared, _ = (fleet.cli(*command) for command in commands("docs/guide.md")[-3:])
    assert "baseline=3-shot" in ran.stdout and "3-shot prompting (run 4)" in ran.stderr
    assert "eval_bleu" in compared.stdout
    assert "3-shot" in (folder / "e2e.html").read_text()


def test_the_sweep_of_prompts(fleet, model, folder):
    (folder / "wording.py").write_text(*blocks("docs/baselines.md", "python"))
    (folder / "wording.yaml").write_text(blocks("docs/baselines.md", "yaml", model)[1])
    sweep = fleet.submit("wording.yaml").wait()
    assert sweep.best().predictions().prediction.notna().sum() == 160
    assert sweep.runs[2].predictions().prompt[0].startswith("Write a poem")


def test_the_chain(fleet, model, folder):
    for name, text in zip(("sft", "dpo"), blocks("docs/chains.md", "yaml", model), strict=True):
        (folder / f"{name}.yaml").write_text(text)
    for command in commands("docs/chains.md"):
        fleet.cli(*command)
    parents, runs = fleet.sweep("sft")["runs"], fleet.sweep("dpo")["runs"]
    assert [run["state"] for run in runs] == ["completed"] * 2
    best_first = [run["id"] for run in sorted(parents, key=lambda run: run["metrics"]["eval_loss"])]
    assert [run["starts_from"]["run"] for run in runs] == best_first[:2]
    winner = min(runs, key=lambda run: run["rank"])
    fleet.cli("export", "sft", str(winner["starts_from"]["run"]), "--to", "parent")
    # Four steps at a learning rate of 1e-4 move no weight further than this.
    torch.testing.assert_close(read_weights("tuned"), read_weights("parent"), rtol=0, atol=5e-4)
    assert read_weights("tuned")


def test_the_trainers_page(fleet, model, folder):
    loading, own_class = blocks("docs/trainers.md", "python")
    (folder / "confident.py").write_text(own_class)
    (folder / "confident.yaml").write_text(*blocks("docs/trainers.md", "yaml", model))
    results = fleet.submit("confident.yaml").wait().results()
    assert (list(results.state), results.eval_loss.nunique()) == (["completed"] * 2, 2)
    scorer = load_spec(ROOT / "examples/brevity/reward.yaml").values | {"name": "documented scorer", "model": model}
    fleet.submit(scorer).wait().best().export("scorer")
    exec(loading, names := {})
    assert isinstance(names["score"], float)


def test_the_script_and_the_spec_of_the_migration_page_train_the_same_adapter(fleet, model, folder):
    (folder / "tickets.yaml").write_text(*blocks("docs/migrating.md", "yaml", model))
    sweep = fleet.submit("tickets.yaml")
    reset_libraries()
    exec(blocks("docs/migrating.md", "python", model)[0].replace("bf16=False", "bf16=False, use_cpu=True"), {})
    ours, theirs = read_weights(sweep.wait().runs[1].export("best")), read_weights("adapter")
    assert theirs and all(ours[name].equal(theirs[name]) for name in theirs)


@pytest.mark.parametrize("page", ["docs/spec.md", "docs/search.md", "docs/functions.md", "docs/team.md"])
def test_a_part_of_a_spec_fits_into_a_whole_one(page, folder, catalog):
    whole = {"trainer": "sft", "model": "some/model", "data": {"train": "pairs.jsonl", "eval": 0.1}}
    whole["data"]["columns"] = {"completion": "chosen"}
    parts = blocks(page, "yaml")
    assert parts
    (folder / "rewards.py").write_text("def correct(): ...\ndef brevity(): ...\n")
    for part in parts:
        (folder / "part.yaml").write_text(part)
        with stage(load_spec(whole | load_spec("part.yaml").values), catalog) as staged:
            assert staged.spec.keys() > whole.keys()


def test_each_public_name_is_in_the_reference():
    manual = {path.stem: path.read_text() for path in PAGES}
    names = [f"TUNEFLEET_{name.upper()}" for name in Settings.model_fields] + tunefleet.__all__
    for kind in (tunefleet.Client, tunefleet.Sweep, tunefleet.Run):
        names += [f".{name}" for name in vars(kind) if not name.startswith("_")]
    assert [name for name in names if name not in manual["reference"]] == []
    for name, command in typer.main.get_command(app).commands.items():
        (row,) = re.findall(rf"^\| `{name}[ `].*", manual["reference"], re.MULTILINE)
        options = {option for each in command.params for option in each.opts if option.startswith("--")}
        assert [option for option in options - {"--history"} if option not in row] == []
    for page, kinds in (("spec", (SweepSettings, RunConfig, ModelSpec)), ("data", (DataSpec,))):
        assert [key for kind in kinds for key in kind.model_fields if f"`{key}`" not in manual[page]] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_each_module_that_a_page_names_exists(page):
    modules = [
        f"/{path.relative_to(ROOT)}"
        for pattern in ("*/tunefleet*", "tests")
        for path in ROOT.glob(f"{pattern}/**/*.py")
    ]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / page).read_text())
    assert named
    assert [name for name in named if not any(module.endswith(f"/{name}") for module in modules)] == []
