"""Which fleet a store belongs to. A second one would remove the first one's files as leftovers."""

from pydantic import BaseModel

from tunefleet_common.store import Store, layout


class StoreOwner(BaseModel):
    fleet: str
    beat: str | None = None
    """It changes while the fleet's controller runs, and is None once that has ended in order."""
    seconds: float = 0
    """The longest time between two beats."""


def read_owner(store: Store) -> StoreOwner | None:
    text = store.find(layout.TENANT)
    return StoreOwner.model_validate_json(text) if text else None
