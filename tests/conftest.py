import pytest
from hypothesis import settings

from waylore.city import read_city
from waylore.workflows.demo.simulator import HELSINKI, simulate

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
