import os
import shutil

import pytest
from hypothesis import settings

from waylore.city import read_city
from waylore.workflows.demo.simulator import HELSINKI, simulate

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WAYLORE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ACCELERATE_USE_CPU", "1")
        yield


@pytest.fixture(scope="session")
def helsinki(_private_cache):
    return read_city(HELSINKI)


@pytest.fixture(scope="session")
def simulation(helsinki):
    return simulate(helsinki, 1200)


@pytest.fixture(scope="module")  # Playwright keeps an event loop running, which others would meet
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if chromium is None:
        stop = pytest.fail if os.environ.get("WAYLORE_REQUIRE_BROWSER") else pytest.skip
        stop("Chromium is not on PATH; on Debian, install the package chromium.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
