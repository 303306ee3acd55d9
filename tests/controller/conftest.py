"""A real controller without workers, for the tests that play its runs."""

import pytest

from support.played import clear
from support.servers import running_controller
from tunefleet_common.store import layout


@pytest.fixture(scope="module")
def served(tmp_path_factory, fields):
    with running_controller(tmp_path_factory.mktemp("controller"), fields) as api:
        yield api


@pytest.fixture
def api(served):
    """The module's controller, which each test finds without sweeps or workers."""
    yield served
    clear(served)
    served.store.remove(layout.SWEEPS)
