"""Turns the values in which configurations differ into columns of numbers, to which a forest can be fitted."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy

_MOST_LEVELS = 12
"""A range is cut into this many stretches, because fANOVA's time grows with the number of places to split at."""
_STRONG_CORRELATION = 0.7
_UNSET = object()


@dataclass(frozen=True)
class Parameter:
    keys: tuple[str, ...]
    """Several, if they only ever changed together."""
    levels: tuple[int, ...]
    """For each configuration, its value's place among the values tried. So a log scale needs no care."""
    is_ordered: bool
    parent: str | None = None
    """The parameter that decides whether this parameter is set at all."""

    @property
    def name(self) -> str:
        return " + ".join(self.keys)

    @property
    def count(self) -> int:
        return len(set(self.levels))

    @property
    def repeats(self) -> bool:
        """Whether a value comes up twice on average. If not, any other column would seem to follow from this one."""
        return 2 * self.count <= len(self.levels)

    @property
    def coarse_levels(self) -> list[int]:
        stretches = min(self.count, _MOST_LEVELS) if self.is_ordered else self.count
        return [level * stretches // self.count for level in self.levels]

    def decides(self, column: Sequence[object]) -> bool:
        return self.repeats and len(set(zip(self.levels, column, strict=True))) == self.count


def parameters_of(configurations: Sequence[Mapping[str, Any]]) -> tuple[list[Parameter], list[str]]:
    """The parameters that vary and can be assessed, and notes on how to read their importances."""
    keys = dict.fromkeys(key for configuration in configurations for key in configuration)
    columns = {key: [configuration.get(key, _UNSET) for configuration in configurations] for key in keys}
    varying = [each for each in itertools.starmap(_parameter, columns.items()) if each.count > 1]
    conditioned = [_conditioned(each, varying, columns) for each in varying]
    parameters, notes = [], []
    for each in _merged(conditioned):
        if not each.is_ordered and not each.repeats:
            notes.append(f"{each.name} is left out, because most of its values were tried only once.")
            continue
        parameters.append(each)
        if len(each.keys) > 1:
            notes.append(f"{' and '.join(each.keys)} only changed together, so they have one share.")
        if each.parent:
            notes.append(
                f"{each.name} is set only for some values of {each.parent}. Its share is of the whole sweep, and so "
                "understates how much it matters where it is set."
            )
    for one, other in itertools.combinations(parameters, 2):
        if _are_entangled(one, other):
            notes.append(f"{one.name} and {other.name} mostly changed together, so either may have the other's share.")
    return parameters, notes


def _parameter(key: str, values: Sequence[Any]) -> Parameter:
    places = [_sort_key(value) for value in values]
    level_of = {place: level for level, place in enumerate(sorted(set(places)))}
    is_ordered = all(_is_number(value) for value in values if value is not _UNSET)
    return Parameter((key,), tuple(level_of[place] for place in places), is_ordered)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _sort_key(value: Any) -> tuple[int, float, str]:
    if value is _UNSET:
        return 0, 0, ""
    return (1, value, "") if _is_number(value) else (2, 0, json.dumps(value, sort_keys=True))


def _conditioned(parameter: Parameter, others: list[Parameter], columns: Mapping[str, list[Any]]) -> Parameter:
    """Fills a conditional parameter's gaps with its own values, so that it cannot take its parent's share.

    Without a parent, a gap is the library's default, and stays a value of its own.
    """
    values = columns[parameter.name]
    is_set = [value is not _UNSET for value in values]
    if all(is_set) or parameter.count == 2:
        return parameter

    def is_parent(other: Parameter) -> bool:
        is_sibling = [value is not _UNSET for value in columns[other.name]] == is_set and other.count > 2
        return not is_sibling and other.decides(is_set)

    parent = min(filter(is_parent, others), key=lambda other: other.count, default=None)
    if parent is None:
        return parameter
    # Siblings get their fillings from the same configurations, so siblings that change together still do.
    donors = itertools.cycle(numpy.random.default_rng(0).permutation(numpy.flatnonzero(is_set)))
    filled = [values[next(donors)] if value is _UNSET else value for value in values]
    return replace(_parameter(parameter.name, filled), parent=parent.name)


def _merged(parameters: list[Parameter]) -> list[Parameter]:
    merged: list[Parameter] = []
    for parameter in parameters:
        twin = next((place for place, each in enumerate(merged) if _are_twins(each, parameter)), None)
        if twin is None:
            merged.append(parameter)
        else:
            kept = merged[twin] if merged[twin].is_ordered else parameter
            merged[twin] = replace(kept, keys=merged[twin].keys + parameter.keys)
    return merged


def _are_twins(one: Parameter, other: Parameter) -> bool:
    mirrored = tuple(other.count - 1 - level for level in other.levels)
    if one.is_ordered and other.is_ordered and one.levels in (other.levels, mirrored):
        return True
    return one.count == other.count and one.decides(other.levels)


def _are_entangled(one: Parameter, other: Parameter) -> bool:
    if one.decides(other.levels) or other.decides(one.levels):
        return True
    return abs(numpy.corrcoef(one.levels, other.levels)[0, 1]) > _STRONG_CORRELATION
