"""Programs that some tests need, and that `make test` installs."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from support.fleets import wait_until


def program(*names):
    """Looks in .venv first, since `make test` installs a program there when the machine's own is too old."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if found := next(filter(None, (shutil.which(name, path=path) for name in names)), None):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {names[0]}")


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        path = program("chromium", "chromium-browser", "google-chrome")
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--no-proxy-server"])


def value_in(page, expression):
    """Its first true value. Playwright's own way to wait needs `eval`, which the page's policy forbids."""
    return wait_until(lambda: page.evaluate(expression), seconds=60, pause=0.02)
