"""A spec's `seeds`: each configuration is trained once for each seed, exactly as with that `args.seed`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tunefleet_common.errors import Fault
from tunefleet_common.spec import space
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.space import Tree

DEFAULT_SEED = 42
"""Transformers' own."""
_SEED_LIMIT = 2**32
"""NumPy takes no larger seed."""


def require_usable(seeds: object) -> None:
    """Raises a ValueError that says what is wrong."""
    if not isinstance(seeds, list) or not seeds or any(type(seed) is not int for seed in seeds):
        raise ValueError("list the seeds as whole numbers, such as [1, 2, 3]")
    if not all(0 <= seed < _SEED_LIMIT for seed in seeds):
        raise ValueError("a seed lies between 0 and 2^32 - 1")
    if repeated := [seed for seed, count in Counter(seeds).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is listed twice, and would count twice in each mean. List it once")


def clash_faults(runs: Iterable[RunConfig]) -> Iterator[Fault]:
    if any("seed" in run.args for run in runs):
        yield Fault(("args", "seed"), "the spec's seeds set this for each run. Remove this, or remove seeds.")


def seed_of(config: RunConfig) -> int:
    seed: int = config.args.get("seed", DEFAULT_SEED)
    return seed


def with_args(template: Tree) -> Tree:
    """Gives each of the template's options a mapping as `args`, which is how `without_seed` spells a run's values."""
    return template | {"args": space.for_each_option(template.get("args"), lambda args: {} if args is None else args)}


def with_seed(values: Tree, seed: int) -> Tree:
    return values | {"args": (values.get("args") or {}) | {"seed": seed}}


def without_seed(values: Tree) -> Tree:
    return values | {"args": {key: value for key, value in (values.get("args") or {}).items() if key != "seed"}}


def for_each_seed(configurations: list[Tree], seeds: Sequence[int]) -> list[Tree]:
    """The values of each run. Without seeds, each configuration is one run."""
    return [with_seed(values, seed) for values in configurations for seed in seeds] if seeds else configurations
