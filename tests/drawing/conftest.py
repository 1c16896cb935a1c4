import pytest

from tests import maps
from waylore.city import read_city
from waylore.drawing import fonts


@pytest.fixture(autouse=True)
def _no_system_fonts(monkeypatch):
    monkeypatch.setattr(fonts, "SYSTEM_FONTS", ())


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    """Streets 100 m apart up to 800 m, with a park, a railway and the sea to the east."""
    town = maps.grid(9, 9, main_every=4, signals=True, pois=True)
    town.way([(110, 610), (190, 610), (190, 640), (110, 640), (110, 610)], leisure="park")
    town.way([(0, 725), (800, 725)], railway="rail")
    town.way([(850, -200), (850, 1000)], natural="coastline")
    town.node((2000, 0))
    return read_city(town.write(tmp_path_factory.mktemp("town") / "town.osm.pbf"))
