import numpy as np
import pytest

import waylore as wl
from tests.serve.running import RunningServer
from waylore.workflows.demo.simulator import HELSINKI


@pytest.fixture(scope="session")
def served_trips(simulation, helsinki):
    return wl.match(simulation.trips.take(np.arange(300)), helsinki)


@pytest.fixture(scope="session")
def served_models(served_trips, tmp_path_factory):
    """A folder of models, each named for its task."""
    folder = tmp_path_factory.mktemp("models")
    for task in ("travel-time", "similar", "recovery"):
        wl.fit(task, served_trips, engine="classic").save(folder / task)
    return folder


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    """Starts `waylore serve` on the demo's map with these flags, until the session ends."""
    started = []

    def start(*flags, token=None):
        log = tmp_path_factory.mktemp("server") / "log.txt"
        started.append(RunningServer(log, "--map", HELSINKI, *flags, token=token))
        return started[-1]

    yield start
    for one in started:
        one.stop()


@pytest.fixture(scope="session")
def server(start_server, served_models):
    """The shared server. `model` is the folder of its travel-time model."""
    found = start_server("--model", served_models)
    found.model = served_models / "travel-time"
    return found
