"""`seeds` and `confirm` on a controller whose runs the tests play."""

import pytest

from support.servers import TOKEN, pretend_to_train, submit_rows
from tunefleet import choice, loguniform
from tunefleet.fleet.api import Api
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import Row
from tunefleet_controller.sweeps import chains, search
from tunefleet_controller.sweeps.run_creation import RunCreator

RATES = {"args": {"learning_rate": choice(1.0, 2.0, 3.0)}}


def submit(api, model, **more):
    submit_rows(api, model, "s", trackers=[], **more).raise_for_status()
    return api.views.named("s")


def train(api, loss=lambda rate, seed: rate):
    def rows_of(key):
        args = api.controller.definitions.runs[key].config.args
        return [Row(step=8, at=0, values={"loss": loss(args.get("learning_rate"), args.get("seed", 42))})]

    pretend_to_train(api, rows_of)
    return api.views.named("s")


def confirm(api, top, seeds):
    return Api(api.url, TOKEN).confirm("s", top, seeds)


def seeds_and_configurations(view):
    return [(run.params.get("args.seed"), run.configuration) for run in view.runs]


def configs(api, name):
    return [api.controller.definitions.runs[key].config for key in api.views.keys(name)]


def test_each_run_is_that_of_args_seed_and_only_seeds_are_ranked_by_their_mean(api, model):
    submit(api, model, **RATES, seeds=[7, 5])
    submit_rows(api, model, "plain", args=RATES["args"] | {"seed": choice(7, 5)}).raise_for_status()
    assert configs(api, "s") == configs(api, "plain")
    view, plain = (
        train(api, lambda rate, seed: 0 if (rate, seed) == (3, 7) else rate * 9 + seed),
        api.views.named("plain"),
    )
    assert (view.best, [run.mean for run in view.runs]) == (2, [15, 15, 24, 24, 16, 16])
    assert (plain.best, {run.configuration for run in plain.runs}) == (5, {None})
    for run in view.runs:
        run.model = "somewhere"
    assert [run.id for run in chains._best_models(view)] == [2, 5, 4]


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"args": choice(None, {"learning_rate": 1.0})},
        {"search": {"method": "random", "trials": 2}, "args": {"learning_rate": loguniform(1, 2)}},
        {"search": {"method": "random", "trials": 2}, "lora": {"r": choice(2, 4, 8)}},
    ],
)
def test_submitting_again_adds_the_missing_seeds_and_stops_those_that_are_gone(api, model, more):
    firsts = sorted({run.configuration for run in submit(api, model, **more, seeds=[1, 2]).runs})
    assert len(firsts) == (2 if more else 1)
    for _ in range(2):
        view = submit(api, model, **more, seeds=[2, 3])
        had = [(seed, first) for first in firsts for seed in (1, 2)]
        assert seeds_and_configurations(view) == had + [(3, first) for first in firsts]
        assert [run.id for run in view.runs if run.state == "stopped"] == firsts


def test_seeds_take_over_the_runs_of_a_spec_that_had_none(api, model):
    submit(api, model, args={"learning_rate": choice(1.0, 2.0)})
    view = submit(api, model, args={"learning_rate": choice(1.0, 2.0)}, seeds=[42, 1])
    assert seeds_and_configurations(view) == [(None, 1), (None, 2), (1, 1), (1, 2)]
    assert {run.state for run in view.runs} == {"waiting"}


def test_tpe_counts_configurations_and_learns_from_their_means(api, model, monkeypatch):
    tpe = {"search": {"method": "tpe", "trials": 3, "concurrent": 2}, "args": {"learning_rate": loguniform(1, 2)}}
    view = submit(api, model, **tpe, seeds=[1, 3])
    assert (len(view.runs), view.trials_left) == (4, 2)
    train(api, lambda rate, seed: rate * seed)
    told, propose = [], search.propose
    monkeypatch.setattr(search, "propose", lambda *given: told.extend(given[-1]) or propose(*given))
    RunCreator(api.controller, api.redis, api.home / "cache").add_trials(view.id)
    rates = [run.params["args.learning_rate"] for run in view.runs[::2]]
    assert [(trial.values["args"], trial.outcome, trial.scores) for trial in told] == [
        ({"learning_rate": rate}, "completed", [pytest.approx(2 * rate)]) for rate in rates
    ]
    view = api.views.named("s")
    assert (seeds_and_configurations(view)[4:], view.trials_left) == ([(1, 5), (3, 5)], 0)


def test_confirm_adds_seeds_once_and_a_lucky_single_seed_is_pointed_out(api, model):
    submit(api, model, **RATES, prune="plateau")
    with pytest.raises(InputError, match="still training"):
        confirm(api, 2, 3)
    train(api)
    added = [(None, 1), (None, 2), (None, 3), (1, 1), (2, 1), (1, 2), (2, 2)]
    for view in (confirm(api, 2, 3), confirm(api, 2, 3), submit(api, model, **RATES, prune="plateau")):
        assert seeds_and_configurations(view) == added
        assert [run.state for run in view.runs[3:]] == ["waiting"] * 4
    with api.controller.reading() as fleet:
        assert [run.pruning.is_exempt for run in fleet.runs[view.id].values()] == [False] * 3 + [True] * 4

    view = train(api, lambda rate, seed: rate + 6)
    assert (view.best, [run.mean for run in view.runs[:3]]) == (3, [5, 6, 3])
    assert "Run 3 is named best on 1 seed, which may be luck" in view.notices[0]
    assert seeds_and_configurations(confirm(api, 2, 3))[7:] == [(1, 3), (2, 3)]
    view = train(api, lambda rate, seed: rate + 6)
    assert (view.best, view.notices) == (1, [])


def test_a_seed_from_confirm_is_not_trained_again_when_the_spec_lists_it(api, model):
    submit(api, model, args={"learning_rate": choice(1.0, 2.0)}, seeds=[2])
    train(api)
    confirm(api, 1, 2)
    view = submit(api, model, args={"learning_rate": choice(1.0, 2.0)}, seeds=[1, 2])
    assert seeds_and_configurations(view) == [(2, 1), (2, 2), (1, 1), (1, 2)]


def test_confirm_counts_the_seeds_of_a_choice_and_replaces_a_deleted_one(api, model):
    submit(api, model, args={"seed": choice(1, 2), "learning_rate": choice(1.0, 2.0)})
    train(api)
    api.http.post("/sweeps/s/delete", json={"runs": [3]}).raise_for_status()
    assert seeds_and_configurations(confirm(api, 5, 2)) == [(1, 1), (1, 2), (2, 2), (3, 1)]


def test_a_clone_counts_toward_a_mean_only_if_its_seed_alone_is_new(api, model):
    submit(api, model, seeds=[1, 2])
    clones = [{"args.seed": 3}, {}, {"args.seed": 4, "args.learning_rate": 1.0}]
    assert [Api(api.url, TOKEN).clone("s", 2, changes, "fresh").configuration for changes in clones] == [1, 4, 5]
