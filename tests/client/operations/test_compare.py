"""`tunefleet compare`, on runs that the tests play."""

import json

import pytest
from typer.testing import CliRunner

from support.judged_sweeps import archive, evaluate, finish, next_lease, predictions_of, submit_runs
from support.servers import TOKEN, running_controller
from tunefleet import Client, InputError, NotFoundError
from tunefleet.cli import app
from tunefleet.cli.comparing import sweep_and_run
from tunefleet_common.protocol.messages import ChunkDone

FLAT = [1] * 100
NAME = "a:b"
ACCURACY = "eval_mean_token_accuracy"


@pytest.fixture(scope="module")
def api(tmp_path_factory, fields, model):
    with running_controller(tmp_path_factory.mktemp("compare"), fields) as api:
        id = submit_runs(api, model, NAME, 3)
        texts = [f"text {row}" for row in range(100)]
        runs = {1: predictions_of(FLAT, texts=texts), 2: predictions_of([3, 1] * 48 + [1, 1, 1, 5]), 3: None}
        finish(api, runs, {3: {"eval_loss": 9}})
        archive(api, id)
        id = submit_runs(api, model, "other", 2, lora={"r": 4}, args={"max_length": {"choice": [7, 8]}})
        backwards = predictions_of([row / 10 for row in range(60, 140)], first_row=60)
        for rows in (backwards.prompts, backwards.references, backwards.statistics["eval_loss_per_token"].values):
            rows.reverse()
        finish(api, {1: backwards, 2: predictions_of(FLAT, first_row=100)})
        archive(api, id)
        submit_runs(api, model, "uneven", 2, objective={ACCURACY: "max"})
        runs = {1: [0] * 20 + [1] * 13, 2: [0] * 33}
        kept = {run: predictions_of(hits, metric=ACCURACY) for run, hits in runs.items()}
        finish(api, kept, {1: {"eval_loss": 1, ACCURACY: 0.5}, 2: {"eval_loss": 1, ACCURACY: 0}})
        yield api


@pytest.fixture
def runs(api):
    with Client(api.url, TOKEN) as client:
        yield {name: client.sweep(name).runs for name in (NAME, "other", "uneven")}


def test_two_runs_of_a_sweep_differ_as_its_table_says(runs):
    found = runs[NAME][2].compare(runs[NAME][1])
    assert (found.difference, found.tied, found.warnings) == (pytest.approx(1), False, [])
    assert (found.first.score, found.second.score, found.settings) == (2, 1, {"args.learning_rate": (2, 1)})
    row = runs[NAME][1].sweep.results().iloc[1]
    assert (row.run, row.tied, row.interval_low, row.interval_high) == (2, False, *found.interval)
    assert found.finding.startswith("a:b:2 is worse than a:b:1 by 1.00 in eval_loss_per_token, give or take 0.2")
    most = found.rows[0]
    assert (most.row, most.prompt, most.first, most.second, most.second_text) == (100, "prompt 99", 5, 1, "text 99")
    assert runs[NAME][1].compare(runs[NAME][2]).interval == pytest.approx([-end for end in found.interval[::-1]])


def test_rows_of_two_sweeps_are_matched_by_their_content(runs):
    found = runs["other"][1].compare(runs[NAME][1])
    assert (found.shared_rows, found.difference) == (40, pytest.approx(7.95 - 1))
    assert (found.rows[0].prompt, found.rows[0].first) == ("prompt 99", 9.9)
    assert (found.settings["lora.r"], found.settings["args.max_length"]) == ((4, None), (7, None))
    overlap, meaning = found.warnings
    assert overlap == "The runs have 80 and 100 eval rows, and are compared on the 40 that they share."
    assert meaning.startswith("The runs differ in args.max_length, so their eval_loss_per_token may not measure")


def test_a_score_that_is_not_the_tables_gets_a_warning_with_both(runs):
    (warning,) = runs["uneven"][2].compare(runs["uneven"][1]).warnings
    assert warning.startswith(f"uneven:1 is ranked with {ACCURACY} 0.5, but the differences use its rows' score, 0.39")
    assert warning.endswith("divide the 33 eval rows, as batches of 3 rows do.")


def test_runs_that_cannot_be_compared_are_refused(runs):
    with pytest.raises(InputError, match="other:2 and a:b:1 share no eval row"):
        runs["other"][2].compare(runs[NAME][1])
    with pytest.raises(NotFoundError, match="Run 3 of 'a:b' has no predictions"):
        runs[NAME][1].compare(runs[NAME][3])


@pytest.mark.parametrize("text", ["demo", "demo:", ":1", "demo:one", "demo:-1"])
def test_a_run_needs_a_sweep_and_an_id(text):
    with pytest.raises(InputError, match="does not name a run"):
        sweep_and_run(text)


def test_the_command_works_with_the_fleet_down(api, runs):
    def output(*options):
        environment = {"TUNEFLEET_HOME": str(api.home)}
        result = CliRunner().invoke(
            app, ["compare", "a:b:1", "a:b:2", *options], env=environment, catch_exceptions=False
        )
        return result.stdout

    printed, expected = json.loads(output("--json")), runs[NAME][1].compare(runs[NAME][2])
    assert (printed["difference"], tuple(printed["interval"])) == (-1, expected.interval)
    assert printed["settings"] == {"args.learning_rate": [1, 2]}
    lines = [" ".join(line.split()) for line in output().splitlines()]
    assert lines[0] == expected.finding
    assert {"args.learning_rate 1 2", "row 100 'prompt 99'", "a:b:1 1.0000 'text 99'", "a:b:2 5.0000"} <= set(lines)


def test_a_run_that_has_answered_some_prompts_is_compared_on_those(api, model):
    spec = {"trainer": "none", "args": {"seed": {"choice": [1, 2]}}, "metrics": {"builtin": ["exact_match"]}}
    submit_runs(api, model, "prompts", 2, **spec)
    whole = predictions_of([1] * 40 + [0] * 60, metric="eval_exact_match", texts=["a"] * 100)
    part = predictions_of([0] * 100, metric="eval_exact_match", texts=["b"] * 40 + [None] * 60)
    part.statistics["eval_exact_match"].values[40:] = [[0, 0]] * 60
    for predictions, score in ((whole, 0.4), (part, 0)):
        evaluate(api, lease := next_lease(api), predictions, {"eval_exact_match": score})
        if predictions is whole:
            api.controller.apply([ChunkDone(lease=lease.id)])
    with Client(api.url, TOKEN) as client:
        runs = client.sweep("prompts").runs
        found = runs[1].compare(runs[2])
    assert (found.shared_rows, found.difference) == (40, 1)
