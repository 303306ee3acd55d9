"""How a spec writes a mixture, and how runs with mixtures are labelled, compared, pinned and cloned."""

import json

import pytest
from datasets import Dataset

from tunefleet.submit.spec_file import SpecSource, load_spec
from tunefleet.submit.staging import stage
from tunefleet_common.data.mixing import thinned
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import Answer
from tunefleet_common.protocol.views import label
from tunefleet_common.spec.by_content import by_content, without_parameters
from tunefleet_common.spec.cloning import clone_values, warm_faults
from tunefleet_common.spec.data_spec import HubData, Upload
from tunefleet_common.spec.params import params_of
from tunefleet_common.spec.plan import check_run, make_plan
from tunefleet_common.store import FolderStore
from tunefleet_common.store.pinning import pin_all

CHAT = [{"role": "user", "content": "Hi"}]
FILES = {
    "a.jsonl": {"text": "a"},
    "b.jsonl": {"text": "b"},
    "qa.jsonl": {"q": "Q", "a": "A"},
    "plain.jsonl": {"prompt": "Hi"},
    "chat.jsonl": {"prompt": CHAT},
}
QA = {"file": "qa.jsonl", "columns": {"prompt": "q", "completion": "a"}}


@pytest.fixture
def plan(tmp_path, catalog):
    for name, row in FILES.items():
        (tmp_path / name).write_text(json.dumps(row) + "\n")

    def planned(train, *overrides, eval=None, **changes):
        spec = {"name": "s", "trainer": "sft", "model": "org/model", "data": {"train": train, "eval": eval}}
        source = SpecSource(spec | changes, tmp_path)
        if overrides:
            (tmp_path / "spec.json").write_text(json.dumps(source.values))
            source = load_spec(tmp_path / "spec.json", overrides)
        with stage(source, catalog) as staged:
            for content in staged.uploads.values():
                content.copy_to(FolderStore(tmp_path / "store"))
            return make_plan(staged.spec, catalog)

    return planned


def entries(run):
    return [(entry.file.name, entry.repeat) for entry in run.data.train.root]


def test_an_entry_is_any_source(plan):
    rows = [{"text": "x"}]
    train = ["a.jsonl", {"file": "[ab].jsonl", "repeat": 2}, {"hub": "org/set", "split": "test", "repeat": 0.5}]
    train += [Dataset.from_list(rows), {"file": rows}, {"file": ["b.jsonl", "a.jsonl"]}]
    assert entries(plan(train).runs[0]) == [
        ("a.jsonl", 1),
        ("a.jsonl, b.jsonl", 2),
        ("org/set:test", 0.5),
        ("entry 3 of the train data", 1),
        ("entry 4 of the train data", 1),
        ("b.jsonl, a.jsonl", 1),
    ]
    assert entries(plan({"file": "a.jsonl", "repeat": 3}).runs[0]) == [("a.jsonl", 3)]


@pytest.mark.parametrize("train", [["a.jsonl", "b.jsonl"], [{"file": "main.py", "text": "print()"}]])
def test_lists_of_files_and_of_rows_stay_one_source(plan, train):
    assert isinstance(plan(train).runs[0].data.train, Upload)


def test_repeat_labels_runs_that_stay_comparable_on_eval_rows(plan):
    train = [QA, {"file": "a.jsonl", "repeat": {"choice": [0, 1, 2.5]}}]
    made = plan(train, eval=0.1)
    assert params_of(made.runs) == [{"data.train.1.repeat": repeat} for repeat in (0, 1, 2.5)]
    assert label(params_of(made.runs)[2]) == "repeat=2.5"
    assert made.warnings == []
    assert len({run.data_key for run in made.runs}) == 3
    assert "differ in the repeat of an entry of data.train, so their loss" in plan(train).warnings[0]
    assert "other rows" in plan([QA, {"file": {"choice": ["a.jsonl", "b.jsonl"]}}], eval=0.1).warnings[0]
    # Submitting again finds the run that left `repeat` out, and takes another `repeat` for the same data.
    (before,) = plan([QA, "a.jsonl"], eval=0.1).values
    assert json.dumps(by_content(before), sort_keys=True) == json.dumps(by_content(made.values[1]), sort_keys=True)
    assert without_parameters(before) == without_parameters(made.values[2])


def test_set_configs_and_clones_change_one_entry(plan, catalog):
    assert entries(plan(["a.jsonl", "b.jsonl"], "data.train.1.repeat=2").runs[0]) == [("a.jsonl", 1), ("b.jsonl", 2)]
    configs = [{"data": {"train": {0: {"repeat": 3}}}}, {"data": {"train": {1: "b.jsonl"}}}]
    parent, other = plan([QA, "a.jsonl"], configs=configs).runs
    assert (entries(parent), entries(other)) == ([("qa.jsonl", 3), ("a.jsonl", 1)], [("qa.jsonl", 1), ("b.jsonl", 1)])
    clone = check_run("sft", clone_values(parent, {"data.train.1.repeat": 4}), catalog, [])
    assert entries(clone) == [("qa.jsonl", 3), ("a.jsonl", 4)]
    assert clone.data.train.root[0].columns == QA["columns"]
    assert not list(warm_faults(parent, clone, "weights"))
    assert "changes the batches" in str(next(warm_faults(parent, clone, "state")))


def test_each_entrys_hub_data_and_format_are_pinned(plan, tmp_path):
    runs = plan([{"hub": "org/set"}, {"file": "a.jsonl", "format": "package.module:name"}]).runs
    (run,) = pin_all(runs, FolderStore(tmp_path / "store"), lambda lookup: Answer(revision=f"of {lookup.name}"), {})
    assert run.data.train.root[0].file == HubData(hub="org/set", revision="of org/set")
    assert run.data.train.root[1].format.source == "of package.module"
    with pytest.raises(InputError, match=r"a\.jsonl has not been uploaded"):
        pin_all(runs, FolderStore(tmp_path / "empty"), lambda _: Answer(), {})


@pytest.mark.parametrize(
    ("train", "changes", "message"),
    [
        ([{"file": "a.jsonl", "repeats": 2}], {}, "data.train.0.repeats: unknown key. Did you mean 'repeat'"),
        ([{"path": "a.jsonl", "repeat": 2}], {}, "data.train.0.file: this is required"),
        ([{"file": "a.jsonl", "repeat": -1}], {}, "data.train.0.repeat: expected greater than or equal to 0"),
        ([{"file": "a.jsonl", "repeat": 1001}], {}, "data.train.0.repeat: expected less than or equal to 1000"),
        ([{"file": "a.jsonl", "repeat": True}], {}, "data.train.0.repeat: expected a valid number"),
        ([{"file": "a.jsonl", "repeat": float("nan")}], {}, "data.train.0.repeat: nan is not a finite number"),
        ([{"file": "a.jsonl", "repeat": 0}], {}, "needs an entry whose repeat is above 0"),
        ([{"file": "a.jsonl"}] * 101, {}, "at most 100 entries"),
        (["a.jsonl", {"file": "c.jsonl"}], {}, r"data.train.1: .*c\.jsonl"),
        (["a.jsonl", {"file": "qa.jsonl"}], {}, "data.train.1: .*qa.jsonl, row 1: SFT needs.* in the file's entry"),
        ("a.jsonl", {"eval": [{"file": "b.jsonl", "repeat": 2}]}, "data.eval.0.repeat: eval rows are never repeated"),
        (
            "a.jsonl",
            {"configs": [{"data": {"train": {0: {"repeat": 2}}}}]},
            "data.train: this is not a list of entries",
        ),
        (
            [{"file": "chat.jsonl"}, "plain.jsonl"],
            {"trainer": "grpo", "rewards": "package.module:name"},
            "chat.jsonl has chats and plain.jsonl has plain text.* Set chat: true in the entry of plain.jsonl",
        ),
    ],
)
def test_a_mistake_in_a_mixture_is_named(plan, train, changes, message):
    with pytest.raises(InputError, match=message):
        plan(train, **changes)


def test_a_limit_keeps_the_proportions_and_a_row_of_each_file():
    assert thinned([200, 100], 30) == [20, 10]
    assert thinned([2, 2, 2], 4) == [2, 1, 1]
    assert thinned([1000, 0, 1], 10) == [9, 0, 1]
    assert thinned([5, 5], 20) == [5, 5]
