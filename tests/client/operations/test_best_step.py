"""Which model `export --step best` takes."""

import pytest

from support.made_up_views import made_up_run, made_up_sweep
from tunefleet.operations.export.steps import best_step


@pytest.mark.parametrize(("selected_step", "exported"), [(2, 2), (None, 6)])
def test_the_step_that_a_run_is_ranked_at_comes_before_the_objectives_best(selected_step, exported):
    """`load_best_model_at_end` may choose by another metric, and of equal scores `select: best` takes the first."""
    history = [{"step": step, "eval_loss": loss} for step, loss in ((0, 9), (2, 3), (4, 2), (6, 1))]
    run = made_up_run(1, {}, 3, history=history, models={2: "a", 6: "b"}, selected_step=selected_step)
    assert best_step(made_up_sweep([run]), 1) == exported
