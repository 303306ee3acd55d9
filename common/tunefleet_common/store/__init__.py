"""The store: a folder or an fsspec URL that holds all that must outlive the fleet's processes."""

import os
from pathlib import Path

from tunefleet_common.spec.strict import digest
from tunefleet_common.store.base import Store, StoreError
from tunefleet_common.store.folder import FolderStore
from tunefleet_common.store.remote import RemoteStore
from tunefleet_common.system.settings import STORE_VARIABLES, Settings, library_variables

__all__ = ["FolderStore", "RemoteStore", "Store", "StoreError", "store_of"]


def store_of(settings: Settings) -> Store:
    """Creates the store without connecting to it, so a process may still fork afterwards."""
    if "://" not in (url := settings.store_url):
        return FolderStore(Path(url))
    # Credentials may be in `.env`, and the storage libraries look only in the environment.
    os.environ.update({name: value for name, value in library_variables().items() if name.startswith(STORE_VARIABLES)})
    return RemoteStore(url, settings.cache_dir / "stores" / digest(url))
