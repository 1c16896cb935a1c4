import os
import shutil

import pytest

from tests.report.reader import Reader

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")  # Playwright keeps an event loop running, which others would meet
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if chromium is None:
        stop = pytest.fail if os.environ.get("WAYLORE_REQUIRE_BROWSER") else pytest.skip
        stop("Chromium is not on PATH; on Debian, install the package chromium.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def read(browser):
    """Opens a page. No test passes if its page made a request or logged anything."""
    readers = []

    def read(path, width=1280, link=""):
        readers.append(Reader(browser, path, width, link))
        return readers[-1]

    yield read
    for reader in readers:
        reader.page.close()
        assert reader.problems == []
