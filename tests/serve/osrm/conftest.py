import pytest

from tests.maps import grid
from tests.serve.osrm.asking import Town


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    """Two-way streets 200 m apart, up to 1,600 m east and north; and a road that joins none."""
    streets = grid(9, 9, 200, main_every=2)
    streets.road([(0, 2500), (1600, 2500)], name="Island")
    return Town(streets, tmp_path_factory.mktemp("town"))
