"""Records which fleet owns a store. A second fleet would remove the owner's files as leftovers."""

from pydantic import BaseModel

from tunefleet_common.store import Store, layout


class StoreOwner(BaseModel):
    fleet: str
    beat: str | None = None
    """A heartbeat: a value that keeps changing while the fleet's controller runs. None after a clean shutdown."""
    seconds: float = 0
    """The longest time between two heartbeats."""


def read_owner(store: Store) -> StoreOwner | None:
    text = store.find(layout.OWNER)
    return StoreOwner.model_validate_json(text) if text else None
