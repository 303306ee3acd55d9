"""Reads `args.report_to` as the spec's `trackers`."""

from typing import Any, get_args

from tunefleet_common.errors import shortened
from tunefleet_common.spec import key_paths, space
from tunefleet_common.spec.policies import TrackerName

_DEFAULT = "mlflow"
NOT_USED = "args.report_to is not used, because the spec's trackers say where the logs go."


def with_trackers(spec: space.Tree) -> tuple[space.Tree, list[str]]:
    """The spec with the trackers that any run's `report_to` names, unless it has its own, and the warnings."""
    given: list[Any] = []
    space.rewrite(spec, "args.report_to", given.append)
    if not any(given):
        return spec, []
    names = [str(name) for value in given for name in (value if isinstance(value, list) else [value])]
    names = [name for name in dict.fromkeys(names) if name != "none"]
    if "trackers" in spec or not names:
        return spec, [NOT_USED]
    warnings, known = [], get_args(TrackerName)
    if wanted := [name for name in names if name in known]:
        spec = key_paths.put(spec, ("trackers",), list(dict.fromkeys([_DEFAULT, *wanted])))
        warnings.append(f"args.report_to is read as trackers: [{', '.join(spec['trackers'])}].")
    if others := [name for name in names if name not in known]:
        listed = shortened(", ".join(others))
        warnings.append(f"args.report_to: {listed} is not used. The spec's trackers can be {', '.join(known)}.")
    return spec, warnings
