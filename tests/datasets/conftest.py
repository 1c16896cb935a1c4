import pytest

from tests.mirror import serving
from waylore.datasets import geofabrik, porto


@pytest.fixture
def server(monkeypatch, tmp_path):
    """It is the usual site too, so that no test can reach a live one."""
    monkeypatch.chdir(tmp_path)
    with serving({}) as server:
        for module in (geofabrik, porto):
            monkeypatch.setattr(module, "HOME", server.url)
        yield server
