import matplotlib
import pytest
from matplotlib import pyplot

import waylore as wl

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def _closed_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="package")
def matched(simulation, helsinki):
    return wl.match(simulation.trips, helsinki)


@pytest.fixture(scope="package")
def evaluation(matched):
    return wl.evaluate("travel-time", matched, engine="classic")
