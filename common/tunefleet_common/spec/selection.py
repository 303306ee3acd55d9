"""Checks the two ways to export a run's best model: the spec's `select: best`, and TRL's `load_best_model_at_end`."""

from collections.abc import Iterator

from tunefleet_common.errors import Fault
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.objectives import known_metrics

_KEY = "load_best_model_at_end"
_TRLS_STEPS = 500
_TRLS_LOGGING_STEPS = 10


def loads_best_model(config: RunConfig) -> bool:
    return bool(config.args.get(_KEY))


def select_faults(metric: str, runs: list[RunConfig]) -> Iterator[Fault]:
    """What keeps `select: best` from working with this objective."""
    if not metric.startswith("eval_"):
        problem = f"this chooses among evaluations, and the objective {metric} comes from training."
        yield Fault(("select",), f"{problem} Give data.eval and an objective that begins with eval_.")
    if any(map(loads_best_model, runs)):
        yield Fault(("args", _KEY), "select: best chooses the model too. Keep one of them.")


def load_best_faults(config: RunConfig) -> Iterator[Fault]:
    """What Transformers would refuse only once a worker has loaded the model, or has trained it for a while."""
    if not loads_best_model(config):
        return
    args = config.args
    evaluates, saves = args.get("eval_strategy", "no"), args.get("save_strategy", "steps")
    if evaluates == "no" or saves not in (evaluates, "best"):
        problem = "TRL needs an eval_strategy for this, and the same save_strategy."
        yield Fault(("args", _KEY), f"{problem} Set both to steps or to epoch, or replace this with select: best.")
    elif saves == "steps":
        every = args.get("eval_steps") or args.get("logging_steps", _TRLS_LOGGING_STEPS)
        save_steps = args.get("save_steps", _TRLS_STEPS)
        if type(every) is int and type(save_steps) is int and every > 0 and save_steps % every:
            problem = f"with {_KEY}, this must be a multiple of the {every} steps between evaluations."
            yield Fault(("args", "save_steps"), problem)
    metric, known = args.get("metric_for_best_model"), known_metrics(config.model_copy(update={"metrics": None}))
    if isinstance(metric, str) and known is not None and f"eval_{metric.removeprefix('eval_')}" not in known:
        problem = "TRL's own evaluation does not log this. To choose by a value from metrics, use select: best."
        yield Fault(("args", "metric_for_best_model"), problem)
