import pytest

from tests.roads.ranked_town import ranked_town
from waylore import roads
from waylore.city import read_city


@pytest.fixture
def read(tmp_path):
    """A `maps.Map` as a city."""
    return lambda town, **options: read_city(town.write(tmp_path / "town.osm.pbf"), **options)


@pytest.fixture(scope="session")
def ranked_map(tmp_path_factory):
    return ranked_town().write(tmp_path_factory.mktemp("ranked") / "town.osm.pbf")


@pytest.fixture(scope="session")
def class_model(ranked_map, _private_cache):
    return roads.fit(ranked_map, embeddings=False)
