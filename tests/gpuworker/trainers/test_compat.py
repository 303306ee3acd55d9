"""A private name that a library has changed is an error at start, and never state that is dropped in silence."""

import ast
import inspect
from contextlib import closing

import pytest
from transformers import Trainer
from trl import GRPOTrainer

from support import ROOT, cases
from support.fleets import Fleet, wait_until
from support.inprocess import Bench, patching_workers
from tunefleet_common.errors import FleetError
from tunefleet_common.spec.trainers import TRAINERS
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.registry import ADAPTERS

WORKER = ROOT / "gpuworker" / "tunefleet_gpuworker"


@pytest.fixture
def problem():
    compat.problem.cache_clear()
    yield compat.problem
    compat.problem.cache_clear()


def test_the_installed_libraries_have_every_name(problem):
    assert problem() is None


def test_a_hook_with_other_parameters_is_named_and_nothing_is_built(problem, monkeypatch, tmp_path, spec, catalog):
    monkeypatch.setattr(Trainer, "_save_checkpoint", lambda self, trial, model: None)
    with pytest.raises(FleetError, match=r"have changed Trainer\._save_checkpoint, without which"):
        Bench(tmp_path, spec, catalog).build()


def test_a_hook_that_the_loop_no_longer_calls_is_named(problem, monkeypatch):
    rename_in_code(monkeypatch, Trainer, "_load_rng_state")
    assert "have changed Trainer._load_rng_state," in problem()


@pytest.mark.parametrize("name", [*compat.GRPO_STATE, "_logs", "create_model_from_path"])
def test_a_renamed_attribute_is_named(problem, monkeypatch, name):
    rename_in_code(monkeypatch, GRPOTrainer, name)
    assert f"have changed GRPOTrainer.{name}," in problem()


def rename_in_code(monkeypatch, library_class, name):
    def renamed(code):
        constants = tuple(renamed(each) if inspect.iscode(each) else each for each in code.co_consts)
        names = tuple(f"{each}_new" if each == name else each for each in code.co_names)
        return code.replace(co_names=names, co_consts=constants)

    for method in filter(inspect.isfunction, vars(library_class).values()):
        function = inspect.unwrap(method)
        monkeypatch.setattr(function, "__code__", renamed(function.__code__))


def test_a_carried_attribute_that_is_missing_fails_the_snapshot(tmp_path, spec, catalog):
    training = Bench(tmp_path, spec | cases.case(), catalog).build()
    training.step()
    del training.trainer._total_train_tokens
    with pytest.raises(AttributeError, match="_total_train_tokens"):
        training.capture()


def test_a_worker_whose_libraries_have_changed_says_so_and_takes_no_task(tmp_path, fields):
    code = "from tunefleet_gpuworker.trainers import compat; del compat.Trainer._finalize_training"
    with closing(Fleet(tmp_path / "home", fields, **patching_workers(tmp_path, code))) as fleet:
        fleet.start()
        wait_until(lambda: "Trainer._finalize_training" in fleet.cli("status").stdout)


def test_each_trainer_of_the_table_has_an_adapter():
    assert ADAPTERS.keys() == TRAINERS.keys()


def names_on_a_trainer(path):
    """Only in `trainers/` can `self` be a trainer, or a method override one of a trainer's."""
    is_adapter = path.parent.name == "trainers"
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and (is_adapter or ast.unparse(node.value) != "self"):
            yield node.attr
        elif isinstance(node, ast.FunctionDef) and is_adapter:
            yield node.name
        elif isinstance(node, ast.Constant):
            yield node.value


def test_only_compat_names_a_private_member_of_a_trainer():
    sources = [inspect.getsource(each) for adapter in ADAPTERS.values() for each in adapter.trl_class.__mro__[:-1]]
    private = {
        node.attr
        for source in set(sources)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__")
    }
    assert "_run_epoch" in private
    paths = [path for path in WORKER.rglob("*.py") if path.name != "compat.py" and path.parent.name != "selftest"]
    assert {f"{path.name}: {name}" for path in paths for name in private & {*names_on_a_trainer(path)}} == set()


def test_outside_the_adapters_the_table_and_the_row_shapes_no_code_asks_which_trainer_it_has():
    comparisons = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in ROOT.glob("*/tunefleet*/**/*.py")
        if path.parent.name != "trainers" and path.name not in ("trainers.py", "rows.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare | ast.MatchValue)
        and any(isinstance(each, ast.Constant) and each.value in TRAINERS for each in ast.walk(node))
    ]
    assert comparisons == []
