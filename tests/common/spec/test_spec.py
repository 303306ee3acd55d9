"""Specs: how they are read, the runs that they make, and what is said about wrong ones."""

import json

import numpy
import pytest
import torch
from peft import LoraConfig

from tunefleet import InputError, choice
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet.submit.submission import explaining
from tunefleet_common.spec.catalog import PACKAGED, catalog_name, load_catalog
from tunefleet_common.spec.params import params_of
from tunefleet_common.spec.plan import make_plan

HEAD = "trainer: sft\nmodel: some/model\ndata:\n  train: rows.csv\n"


@pytest.fixture
def plan(tmp_path, catalog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("prompt,completion\na,b\nc,d\n")

    def make(spec, *overrides, file="menu.yaml"):
        if isinstance(spec, str | bytes):
            (tmp_path / file).write_bytes(spec.encode() if isinstance(spec, str) else spec)
        source = load_spec(spec if isinstance(spec, dict) else file, overrides)
        with explaining(source), stage(source, catalog) as staged:
            return make_plan(json.loads(json.dumps(staged.spec)), catalog)

    return make


def params(plan):
    return params_of(plan.runs)


def test_the_defaults(plan):
    made = plan(HEAD)
    assert (made.settings.name, made.settings.chunks, made.objective, made.warnings) == ("menu", 8, {"loss": "min"}, [])
    assert [(run.lora, run.args, run.data.chat) for run in made.runs] == [(None, {}, False)]
    assert plan(HEAD + "  eval: 0.1\n").objective == {"eval_loss": "min"}


def test_configs_multiply_with_choices(plan):
    made = plan(
        HEAD + "lora: {target_modules: [q_proj, v_proj]}\nargs: {learning_rate: {choice: [1e-4, 1e-3]}}\n"
        "configs:\n- lora: {r: 8}\n- {lora: null, args: {learning_rate: 1e-5}}\n"
    )
    lora = {"lora.target_modules": ["q_proj", "v_proj"], "lora.r": 8}
    assert params(made) == [
        lora | {"args.learning_rate": 1e-4},
        lora | {"args.learning_rate": 1e-3},
        {"lora": None, "args.learning_rate": 1e-5},
    ]


def test_a_choice_may_hold_blocks_with_further_choices(plan):
    made = plan(HEAD + "lora: {choice: [null, {r: {choice: [2, 4]}}]}\n")
    assert [run.lora for run in made.runs] == [None, {"r": 2}, {"r": 4}]


def test_a_models_short_form_merges_with_the_long_one(plan):
    made = plan(HEAD + "configs: [{model: {dtype: bfloat16}}, {model: other/model}]\n")
    assert params(made) == [{"model": "some/model", "model.dtype": "bfloat16"}, {"model": "other/model"}]
    assert "differ in model" in made.warnings[0]


def test_a_revision_labels_a_run_only_where_the_name_does_not(plan):
    made = plan(HEAD + "configs: [{model: {revision: a}}, {model: {revision: b}}]\n")
    assert params(made) == [{"model.revision": "a"}, {"model.revision": "b"}]
    made = plan(HEAD + "configs: [{model: {revision: a}}, {model: {name: other/model, revision: b}}]\n")
    assert params(made) == [{"model": "some/model"}, {"model": "other/model"}]


def test_yaml_is_read_as_1_2(plan):
    (run,) = plan(HEAD + "name: 2026-01-31\nargs: {learning_rate: 1e-4, eval_strategy: no}\n").runs
    assert run.args == {"learning_rate": 0.0001, "eval_strategy": "no"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spec_reads_the_same_however_it_was_saved(plan, encoding):
    text = HEAD + "name: Café crème à emporter\n"
    assert plan(text.replace("\n", "\r\n").encode(encoding)) == plan(text)


def test_a_json_spec_may_be_indented_with_tabs(plan):
    text = json.dumps({"trainer": "sft", "model": "some/model", "data": {"train": "rows.csv"}}, indent="\t")
    assert plan(text, file="menu.json") == plan(HEAD)


def test_set_wins_over_choices_and_configs(plan):
    text = HEAD + "args: {seed: {choice: [1, 2]}}\nconfigs: [{lora: {r: 2}, args: {seed: 3}}, {lora: {r: 4}}]\n"
    made = plan(text, "args.seed=9", "args.learning_rate=1e-3", "model.dtype=float16")
    assert [run.args for run in made.runs] == [{"seed": 9, "learning_rate": 0.001}] * 2
    assert {(run.model.name, run.model.dtype) for run in made.runs} == {("some/model", "float16")}


def test_paths_are_relative_to_the_spec(plan, tmp_path):
    (tmp_path / "sub" / "weights").mkdir(parents=True)
    (run,) = plan("{trainer: sft, model: weights, data: {train: ../rows.csv}}", file="sub/a.yaml").runs
    assert run.model.name == str(tmp_path / "sub" / "weights")


def test_python_values_become_plain_ones(plan):
    spec = {
        "trainer": "sft",
        "model": {"name": "some/model", "dtype": torch.bfloat16},
        "data": {"train": [{"text": "a"}]},
        "lora": choice(LoraConfig(r=2, target_modules=["v_proj", "q_proj"], task_type="CAUSAL_LM"), None),
        "args": {"learning_rate": numpy.float64(0.5), "seed": numpy.int64(1)},
    }
    made = plan(spec)
    assert made.runs[0].lora == {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    assert (made.runs[1].model.dtype, made.runs[1].args) == ("bfloat16", {"learning_rate": 0.5, "seed": 1})
    assert made.settings.name == plan(spec).settings.name != plan(spec | {"chunks": 2}).settings.name


def test_a_default_that_is_written_out_changes_nothing(plan):
    short = "trainer: sft\nmodel: some/model\ndata: {train: {hub: a/b}}\n"
    long = "trainer: sft\nmodel: {name: some/model, dtype: null, kwargs: {}}\n"
    assert plan(long + "data: {train: {hub: a/b, split: train}, chat: false, columns: {}, limit: null}\n") == plan(
        short
    )


def test_what_is_not_used_is_warned_of(plan):
    made = plan(HEAD + "args: {output_dir: out, seed: {choice: [1, 1]}}\n")
    assert len(made.runs) == 1
    assert ["repeat" in made.warnings[0], "output_dir" in made.warnings[1]] == [True, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("chunk: 4", "menu.yaml, line 5: chunk: unknown key. Did you mean 'chunks'?"),
        ("args:\n  learning_rte: 1", "line 6: args.learning_rte: unknown key. Did you mean 'learning_rate'?"),
        ("configs:\n- {}\n- lora:\n    lora_alfa: 1", "line 8: lora.lora_alfa: unknown key. Did you mean 'lora_alpha'"),
        ("args: {lr: 1}", "Did you mean 'learning_rate'?"),
        ("args: {batch_size: 1}", "Did you mean 'per_device_train_batch_size'?"),
        ("lora: {rank: 1}", "Did you mean 'r'?"),
        ("learning_rate: 1", "Write a field of TRL's as args.learning_rate"),
        ("configs: [{r: 1}]", "Write a field of PEFT's as lora.r"),
        ("  eval: 0.5\nmetrics: json:dumps\nobjective: {acc: max}", "Write a key that metrics returns as eval_acc."),
        ("  colums: {}", "line 5: data.colums: unknown key. Did you mean 'columns'?"),
        ("args: {learning_rate: fast}", 'args.learning_rate: expected a number, but got text: "fast"'),
        ("args: {learning_rate: [1e-4, 1e-3]}", "write {choice: [0.0001, 0.001]}"),
        ("args: {max_steps: 1.5}", "expected a whole number, but got a number"),
        ("args: {packing: yes}", "expected true or false, but got text"),
        ("args: {lr_scheduler_type: cosin}", "unknown value 'cosin'. Did you mean 'cosine'?"),
        ("args: {per_device_train_batch_size: 0}", "Use a value above 0"),
        ("args: {adafactor: true}", "has removed it. Set args.optim to adafactor"),
        ("args: {deepspeed: ds.json}", "args.deepspeed: the fleet cannot honour this"),
        ("args: {hub_token: secret}", "set HF_TOKEN"),
        ("args: {eval_strategy: epoch}", "data.eval: args asks for evaluation"),
        ("args: {seed: {choice: []}}", "args.seed: a choice needs a list"),
        ("args: [1]", "line 5: args: expected a mapping"),
        ("chunks: 0", "chunks: expected greater than 0; got 0"),
        ("chunks: {choice: [1, 2]}", "cannot be a choice"),
        ("configs: [{chunks: 2}]", "configs.0.chunks: this holds for the whole sweep"),
        ("objective: {eval_loss: min}", "this needs eval data"),
        ("objective: {loss: lowest}", "objective.loss: expected 'min' or 'max'"),
        ("objective: {los: min}", "objective.los: no run logs this. The runs log: aux_loss, entropy, epoch"),
        ("args: {seed: {randint: [1, 3]}}", "a grid takes only choices, and args.seed is a range"),
        ("search: tpe", "search.trials: a tpe search needs the number of runs"),
        ("search: {method: bayes}", "search.method: expected 'grid', 'random' or 'tpe'"),
        ("search: {trails: 3}", "Did you mean 'trials'?"),
        ("args: {learning_rate: {uniform: [2, 1]}}", "line 5: args.learning_rate: the range from 2 to 1 is empty"),
        ("args: {learning_rate: {loguniform: [0, 1]}}", "a loguniform cannot reach 0"),
        ("search: {method: random, trials: 2}\nlora: {r: {uniform: [1, 8]}}", "lora.r: expected a whole number"),
        ("prune: median", "expected the method 'auto', 'halving' or 'plateau'"),
        ("prune: {method: halving, at: [1]}", "prune.at.0: expected less than 1"),
        ("cadence: {model: {step: 3}}", "cadence.model.step: unknown key. Did you mean 'steps'?"),
        ("name: a/b", "name: use 1 to 100 printable characters"),
        ("  eval: 1.5", "data.eval: expected less than 1"),
        ("  eval: row.csv", "row.csv is not there. Did you mean 'rows.csv'?"),
        ("  columns: {prompt: promt}", "line 2: data.columns.prompt names the column 'promt', which is not there"),
        ("args: {seed: 1\nlora: {}", "menu.yaml, line 6: this is not valid YAML"),
        ("model: again", "duplicate key"),
        ("args: {" + ", ".join(f"k{n}: {{choice: [1, 2, 3]}}" for n in range(40)) + "}", "the limit is 20,000"),
    ],
)
def test_a_fault_is_named_with_its_place_and_its_fix(plan, text, message):
    with pytest.raises(InputError) as raised:
        plan(f"{HEAD}{text}\n")
    assert message in str(raised.value)


def test_all_faults_come_at_once_and_each_once(plan):
    text = "trainer: sft\ndata: {train: gone.csv}\nchunk: 1\nargs: {sed: 1, max_steps: {choice: [1, 2]}}\n"
    with pytest.raises(InputError) as raised:
        plan(text, "lora.rank=1")
    lines = [line.split(": ")[:2] for line in str(raised.value).splitlines()]
    assert lines == [
        ["menu.yaml, line 3", "chunk"],
        ["menu.yaml", "model"],
        ["menu.yaml, line 4", "args.sed"],
        ["--set lora.rank", lines[3][1]],
        ["menu.yaml, line 2", "data.train"],
    ]


@pytest.mark.parametrize("text", ["", "- a list", "just text"])
def test_a_file_that_is_no_spec_is_refused(plan, text):
    with pytest.raises(InputError, match="this is not a spec"):
        plan(text)


def test_the_catalog_is_what_the_installed_libraries_say(catalog, tmp_path, monkeypatch):
    """If the packaged one differs, replace it with the file that this writes."""
    assert (PACKAGED / catalog_name()).exists()
    monkeypatch.setattr("tunefleet_common.spec.catalog.PACKAGED", tmp_path)
    assert load_catalog(tmp_path) == catalog
    assert len(list(tmp_path.glob("fields/*.json"))) == 1
