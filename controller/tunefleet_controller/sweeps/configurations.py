"""Finds the runs that differ only in their seed. Such runs form a configuration, which its first run's id names."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tunefleet_common.spec import baselines
from tunefleet_common.spec.by_content import flat_by_content
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.seeds import seed_of, without_seed
from tunefleet_common.spec.space import Tree
from tunefleet_common.spec.strict import digest
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.run_record import Run


@dataclass
class Present:
    """A configuration that an earlier spec has given the sweep."""

    values: Tree
    config: RunConfig
    """That of its first run."""
    seeds: dict[int, int] = field(default_factory=dict)
    """By number, the seed of each of its runs that came from a spec."""
    seeds_had: set[int] = field(default_factory=set)
    """Those seeds, and the seeds of the clones that count toward its mean."""

    def numbers_with(self, listed: list[int]) -> list[int]:
        """The runs that a spec with these `seeds` lists. A spec without seeds leaves the seed to the values."""
        return [number for number, seed in self.seeds.items() if seed in listed or not listed]


def identity(values: Tree) -> str:
    return digest({key: value for key, value in values.items() if value is not None})


def present_configurations(fleet: Fleet, definitions: Definitions, sweep: str, by_seed: bool) -> list[Present]:
    """In the order of their first runs. Without `by_seed`, each run is a configuration of its own."""
    found: dict[object, Present] = {}
    for number, run in sorted(fleet.runs[sweep].items()):
        if run.is_trial:
            definition = definitions.runs[run.key]
            values = without_seed(definition.values) if by_seed else definition.values
            present = found.setdefault(identity(values) if by_seed else number, Present(values, definition.config))
            if not present.seeds:
                present.seeds_had = {seed_of(definitions.runs[each.key].config) for each in fleet.seeds_of(run)}
            present.seeds[number] = seed_of(definition.config)
            present.seeds_had.add(present.seeds[number])
    return list(found.values())


def present_baselines(fleet: Fleet, definitions: Definitions, sweep: str, scoring_args: set[str]) -> dict[str, int]:
    """The number of each baseline that a spec has given the sweep, by its identity."""
    runs = [run for run in fleet.runs[sweep].values() if run.is_baseline and run.parent is None]
    return {baselines.identity(definitions.runs[run.key].values, scoring_args): run.key.run for run in runs}


def _key(config: RunConfig) -> str:
    return digest({key: value for key, value in flat_by_content(config).items() if key != "args.seed"})


def configurations_for(runs: Iterable[tuple[Run, RunConfig]]) -> dict[int, int]:
    """By run number, the configuration of each run that has none yet.

    A warm clone stays alone, since it has a past that no seed repeats. So does a run that repeats another's seed,
    which would count twice. The spec's own runs join no clone, because a clone is not pruned and has no cohort.
    """
    named: dict[str, Run] = {}
    taken: defaultdict[int, set[int]] = defaultdict(set)
    found: dict[int, int] = {}
    for run, config in sorted(runs, key=lambda pair: pair[0].key):
        number, seed = run.key.run, seed_of(config)
        configuration = run.configuration or number
        if run.begins == "fresh":
            first = named.setdefault(key := _key(config), run)
            if first.parent is not None and run.parent is None:
                first = named[key] = run
            theirs = first.configuration or first.key.run
            if run.configuration is None and seed not in taken[theirs]:
                configuration = theirs
        taken[configuration].add(seed)
        if run.configuration is None:
            found[number] = configuration
    return found
