"""The ties of runs that a fleet has trained, with a user's metric that a worker resamples."""

import pytest
from scipy import stats

from support import cases, tiny
from tunefleet import choice

EVAL = [row | {"weight": number % 3} for number, row in enumerate(tiny.rows(30, seed=1))]


def test_a_users_metric_has_the_paired_tests_interval_once_the_wait_is_over(fleet, spec):
    def weighted_length(predictions, references, weight):
        return {"length": sum(len(text) * each for text, each in zip(predictions, weight, strict=True)) / len(weight)}

    rows = list({row["prompt"]: row for row in EVAL}.values())
    spec |= cases.case(lora=None, data={"eval": rows}, learning_rate=choice(1e-2, 1e-6), max_steps=4)
    spec |= {"metrics": {"function": weighted_length, "generation": {"max_new_tokens": 3}}, "chunks": 1}
    sweep = fleet.submit(spec | {"objective": {"eval_length": "max"}}).wait(timeout=300)
    best, other = (each for _, each in sweep.results().iterrows())
    view = fleet.reader().sweep(sweep.name)
    values = [
        [len(text) * row["weight"] for text, row in zip(fleet.reader().predictions(view, run).texts, rows, strict=True)]
        for run in (other.run, best.run)
    ]
    low, high = stats.ttest_rel(*values).confidence_interval()
    assert (best.tied, other.tied) == (True, low <= 0 <= high)
    assert other.difference == pytest.approx(other.eval_length - best.eval_length)
    assert 0 < other.interval_high - other.interval_low == pytest.approx(high - low, rel=0.15)
    compared = sweep.runs[other.run].compare(sweep.best())
    assert compared.interval == (other.interval_low, other.interval_high)
    assert compared.rows[0].first_text != compared.rows[0].second_text
