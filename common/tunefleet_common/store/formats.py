"""The version numbers of the stored formats.

A change that an older release would misread needs a new version number and a migration.
"""

from typing import Any

from tunefleet_common.errors import InputError

RECORDS = 4
STORE = 4
SNAPSHOT = 3
"""Format 2 groups the fields of a run's record.

Format 2 also adds a second lease, pins of contents and kernels, and more of the optimizer's state. The controller's
`persistence/migrations.py` reads format 1.

Format 3 adds runs on several devices, whose states have parts. It also adds four trainers, users' classes with their
state, mixtures, functions' parameters, each eval row's result, seeds, a run's best step, rounds and budgets. Its
new fields have defaults, so it needs no migration.

Format 4 of the records and the store adds priorities, tags, webhooks, runs from bundles, and runs whose files
`tunefleet gc` has freed. It needs no migration either.
"""

RECORDS_KEY = "tunefleet:format"


class NewerFormat(InputError):
    """The data was written by a later release, and has been left untouched."""


def require_known(what: object, found: str | None, known: int) -> None:
    if found is not None and not (found.strip().isdecimal() and int(found) <= known):
        raise NewerFormat(
            f"{what} has format {found.strip():.20}, and this tunefleet reads formats up to {known}. It was written "
            "by a newer release, and is left untouched. Upgrade tunefleet."
        )


def check_records(redis: Any) -> None:
    require_known("The fleet's Redis", redis.get(RECORDS_KEY), RECORDS)
