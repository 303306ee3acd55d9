"""Users' functions, from files, packages and cells."""

import base64
import functools
import json
import pickle
import subprocess
import sys
import textwrap

import pytest

from support import cases, tiny
from support.fleets import write_spec
from support.plain import assert_same
from tunefleet import InputError, choice
from tunefleet.submit import functions
from tunefleet.submit.fingerprint import fingerprint


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


@pytest.fixture
def grpo(spec):
    return spec | {"trainer": "grpo", **cases.grpo_case(num_train_epochs=2)}


def test_two_sweeps_may_each_have_a_utils_py(shared_fleet, grpo, tmp_path):
    reward = """
        def score(completions, **kwargs):
            import utils  # Late, when the other sweep has had the process in between.
            return [utils.VALUE] * len(completions)
    """
    fleet, sweeps = shared_fleet(1), {}
    grpo["args"]["num_train_epochs"] = 12
    for value in (1, 2):
        files = {
            "random.py": reward,
            "utils.py": "from helpers.deep import VALUE",
            "helpers/deep.py": f"VALUE = {value}",
        }
        folder = write(tmp_path / str(value), files)
        sweeps[value] = grpo | {"name": f"utils {value}", "chunks": 36, "rewards": f"{folder}/random.py:score"}
    for sweep in [fleet.submit(each) for each in sweeps.values()]:
        sweep.wait()
    runs = {value: fleet.sweep(f"utils {value}")["runs"][0] for value in sweeps}
    assert runs[2]["chunks"][0]["first_step_at"] < runs[1]["chunks"][-1]["first_step_at"]
    for value, run in runs.items():
        assert {row["reward"] for row in run["history"] if "reward" in row} == {value}


def test_a_function_comes_with_the_modules_that_it_imports_and_no_others(tmp_path):
    files = {"pkg/__init__.py": "", "pkg/main.py": "from . import a\ndef f(): ...", "pkg/a.py": "import json, pkg.b"}
    write(tmp_path, files | {"pkg/b.py": "", "pkg/unused.py": "", "secrets_of_mine.py": ""})
    _, bundle = functions.pack("pkg/main.py:f", tmp_path)
    assert (bundle.entry, list(bundle.files)) == (
        "pkg/main.py",
        ["pkg/__init__.py", "pkg/a.py", "pkg/b.py", "pkg/main.py"],
    )


def test_rewards_from_a_package_a_partial_and_a_lambda(fleet, grpo):
    def constant(completions, value, **kwargs):
        return [value] * len(completions)

    grpo["data"] = {"train": [tiny.as_chat(row) | {"Points": 3} for row in tiny.rows(4)]}
    grpo["rewards"] = [
        "trl.rewards:think_format_reward",
        choice(functools.partial(constant, value=1), functools.partial(constant, value=2)),
        lambda points, **kwargs: points,
    ]
    runs = fleet.train(grpo)["runs"]
    assert [(run["error"], run["metrics"]["reward"], run["score"]) for run in runs] == [(None, 4, 4), (None, 5, 5)]


def test_another_python_is_refused_by_name(fleet, grpo, monkeypatch):
    monkeypatch.setattr(functions, "PYTHON", "3.9")
    with pytest.raises(
        InputError, match=rf"pickled by Python 3\.9, and the workers run Python 3\.{sys.version_info[1]}"
    ):
        fleet.submit(grpo)


def test_a_cell_that_is_run_again_is_the_same_function():
    cell = "WORDS = {'a', 'b', 'c'}\nclass Scale:\n  by = 2\n"
    cell += "def f(x):\n  return Scale.by * (x in WORDS or x in {'y', 'z'})\n"

    def in_new_kernel(code):
        code += "from tunefleet.submit.fingerprint import fingerprint\nprint(fingerprint(f))"
        return subprocess.check_output([sys.executable, "-c", code])

    assert in_new_kernel(cell) == in_new_kernel(f"# moved down\n\n{cell}") != in_new_kernel(cell.replace("2", "3"))
    assert fingerprint(functools.partial(max, 1)) != fingerprint(functools.partial(max, 2))


def test_a_cached_helper_from_a_cell_travels_too(tmp_path):
    cell = "import functools\n@functools.cache\ndef load(): return 7\ndef f(): return load()\n"
    cell += "from tunefleet.submit.functions import pack\nprint(pack(f, None)[1].pickle)"
    assert pickle.loads(base64.b64decode(subprocess.check_output([sys.executable, "-c", cell])))() == 7


def test_an_edited_formatting_function_is_not_served_from_the_cache(fleet, spec, tmp_path):
    tokens = []
    for repeats in (1, 3):
        source = f"def text(row): return row['note'] * {repeats}\ndef more(*_): return {{'formatting_func': text}}"
        function = f"{write(tmp_path, {'kw.py': source})}/kw.py:more"
        changed = {
            "name": f"edited {repeats}",
            "data": {"train": [{"note": "red cat "}] * 4},
            "trainer_kwargs": function,
        }
        tokens.append(fleet.train(spec | changed)["runs"][0]["metrics"]["num_tokens"])
    tokenizer = tiny.make_tokenizer()
    assert tokens == [8 * len(tokenizer("red cat " * repeats + "<|end|>").input_ids) for repeats in (1, 3)]


def test_metrics_score_generated_text_and_change_nothing(fleet, spec, expected):
    def lengths(predictions, references, level):
        assert len(predictions) == len(references) == len(level) == 5
        return {"reference_length": sum(map(len, references)), "level": sum(level), "length": len("".join(predictions))}

    alone = spec | {"data": spec["data"] | {"eval": [row | {"level": 2} for row in cases.EVAL]}}
    metrics = {"function": lengths, "generation": {"max_new_tokens": 3, "do_sample": True}}
    sweep = fleet.submit(alone | {"metrics": metrics, "chunks": 2, "objective": {"eval_length": "max"}}).wait()
    (run,) = fleet.sweep(sweep.name)["runs"]
    assert_same(run["model"], run["history"], expected(alone))
    assert (run["metrics"]["eval_level"], run["score"]) == (10, run["metrics"]["eval_length"])
    assert run["metrics"]["eval_reference_length"] == sum(len(row["completion"]) for row in cases.EVAL)
    samples = sweep.runs[1].samples()
    assert list(samples["step"]) == [0] * 4 + [6] * 4 + [12] * 4
    assert list(samples["reference"][:4]) == [row["completion"] for row in cases.EVAL[:4]]
    assert repr(samples["prediction"][11]) in sweep.logs()


def test_a_function_that_raises_is_named_with_its_line(fleet, spec, tmp_path):
    write(tmp_path, {"prep.py": "def tidy(row):\n    return {'prompt': row['question']}\n"})
    spec["data"]["format"] = f"{tmp_path}/prep.py:tidy"
    (run,) = fleet.train(spec)["runs"]
    assert "the columns are: prompt, completion" in run["error"]
    assert run["error"].endswith("(in tidy, prep.py, line 2) data.format was given the train data, row 1.")


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("reward.py:score", "Did you mean 'rewards.py'?"),
        ("rewards.py:scor", "defines no 'scor'. Did you mean 'score'?"),
        ("broken.py:score", "broken.py, line 1: this is not valid Python"),
        ("score", "Write file.py:name or package.module:name"),
        ("rewards.py:score", "takes 'answer', but the data has no such column"),
        ("rewards.py:strict", "needs `**kwargs`"),
        ("no_such_package.rewards:score", "the module 'no_such_package', which the workers lack"),
    ],
)
def test_a_wrong_function_is_bad_input(fleet, grpo, tmp_path, reward, message):
    source = "def score(completions, answer, **kwargs): ...\ndef strict(completions): ..."
    write(tmp_path, {"rewards.py": source, "broken.py": "def score(:"})
    assert message in fleet.cli("run", write_spec(tmp_path, grpo | {"rewards": reward}), expect=2).stderr


def test_check_calls_each_function_and_marks_what_counts(new_fleet, spec, tmp_path):
    source = """
        def shout(row): return {"prompt": row["prompt"].upper()}
        def count(predictions, references): return {"rows": len(references)}
        def more(model, tokenizer): return {}
        def broken(predictions, references): return 1 / 0
    """
    write(tmp_path, {"mine.py": source})
    spec["data"] = {
        "train": [{"prompt": "cat", "completion": "dog"}],
        "eval": cases.EVAL,
        "chat": True,
        "format": "mine.py:shout",
    }
    spec |= {
        "trainer_kwargs": "mine.py:more",
        "configs": [{"metrics": f"mine.py:{name}"} for name in ("count", "broken")],
    }
    fleet = new_fleet()
    result = fleet.cli("check", write_spec(tmp_path, spec), expect=2)
    assert "2  function=mine.py:broken" in result.stdout
    assert "<|user|>CAT<|end|><|assistant|>⟦dog<|end|>⟧" in result.stdout
    assert "trainer_kwargs (mine.py:more) works" in result.stdout
    assert "{'eval_rows': 1.0}" in result.stdout
    assert "run 2: ZeroDivisionError: division by zero (in broken, mine.py, line 5)" in result.stderr
    assert json.loads(fleet.cli("status", "--json").stdout) == {"workers": [], "sweeps": []}


def test_check_gives_a_groups_batch_and_builds_its_trainer_in_one_process(new_fleet, spec, tmp_path):
    write(tmp_path, {"mine.py": "def score(completions, **_): return [1.0] * len(completions)"})
    # Neither batch holds a whole group of generations on one device.
    batches = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 2}
    spec |= {"trainer": "grpo", "rewards": "mine.py:score", "devices_per_run": 2}
    spec["args"] = batches | {"num_generations": 4, "eval_strategy": "epoch", "fsdp": {"choice": [False, True]}}
    said = new_fleet().cli("check", write_spec(tmp_path, spec)).stdout
    batch = "which multiplies the batch by 2. A step takes 2 devices x 1 per device x 2 accumulated batches = 4"
    assert f"Run 1: DDP on 2 devices, {batch}" in said
    assert f"Run 2: FSDP2 on 2 devices, {batch}" in said
    assert "Runs 1, 2: " in said
    assert "The reward score gives 1" in said
