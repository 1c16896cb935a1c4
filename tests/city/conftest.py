import itertools

import pytest

from waylore.city import read_city


@pytest.fixture
def read(tmp_path):
    """Write a `maps.Map` and read it as a city."""
    numbers = itertools.count()
    return lambda town, **options: read_city(
        town.write(tmp_path / f"{next(numbers)}.osm.pbf"), **options
    )
