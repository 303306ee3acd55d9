"""Checks that the installed libraries meet this release's requirements."""

from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from tunefleet.doctor.finding import Finding, ok, problem
from tunefleet_common.spec.functions import PYTHON
from tunefleet_common.system.settings import Settings


def check_light_client(_: Settings) -> Iterator[Finding]:
    yield ok(f"This is the light client, on Python {PYTHON}. It trains nothing, so no GPU, Redis or store is checked.")


def check(_: Settings) -> Iterator[Finding]:
    listed = map(Requirement, metadata.requires("tunefleet") or ())
    needed = [each for each in listed if not each.marker or each.marker.evaluate({"extra": ""})]
    findings = [finding for each in needed if (finding := _unmet(each))]
    yield from findings or [
        ok(f"All {len(needed)} have versions that tunefleet {metadata.version('tunefleet')} takes.")
    ]


def _unmet(requirement: Requirement) -> Finding | None:
    name, fix = requirement.name, f"Run: pip install '{requirement.name}{requirement.specifier}'"
    try:
        installed = metadata.version(name)
    except metadata.PackageNotFoundError:
        return problem(f"{name} is not installed.", fix)
    if requirement.specifier.contains(installed, prereleases=True):
        return None
    return problem(f"{name} is at {installed}, and tunefleet needs {requirement.specifier}.", fix)
