import random
from itertools import pairwise

import osmium
import pytest

from tests import maps
from waylore._core.geometry import Box
from waylore.city import covering, read_city, reading
from waylore.errors import InputError


def box_at(east_m):
    return Box.of(*maps.degrees([east_m, east_m + 100], [-50, 50]))


@pytest.fixture
def path(tmp_path):
    """Ways 1, 2 and 3 lie 30 km apart."""
    town = maps.Map()
    for east in (0, 30_000, 60_000):
        town.road([(east, 0), (east + 100, 0)])
    return town.write(tmp_path / "towns.osm.pbf")


def test_a_city_that_is_complete_covers_itself(path):
    whole, part = read_city(path), read_city(path, around=box_at(0))
    path.unlink()
    assert covering(whole, None) is covering(whole, box_at(10**6)) is whole
    assert covering(part, box_at(0)) is part


def test_a_small_file_is_read_whole_once_from_any_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    part = read_city(path.name, around=box_at(0), profile="bike")
    monkeypatch.chdir(path.parent.parent)
    wider = covering(part, box_at(30_000))
    maps.assert_same_city(wider, read_city(path, profile="bike"))
    path.unlink()
    assert covering(part, None) is covering(part, box_at(60_000)) is wider


def test_a_large_file_is_read_only_as_far_as_asked(path, monkeypatch):
    monkeypatch.setattr(reading, "WHOLE_BELOW_BYTES", 0)
    monkeypatch.setattr(reading, "_COVER_WHOLE_BELOW_BYTES", 0)
    part = read_city(path, around=box_at(0))
    wider = covering(part, box_at(30_000))
    assert set(wider.way_ids) == {1, 2}
    assert covering(part, box_at(30_000)) is covering(wider, box_at(0)) is wider
    assert set(covering(part, None).way_ids) == {1, 2, 3}


def test_a_file_that_has_changed_or_gone_is_an_error(path):
    part = read_city(path, around=box_at(0))
    maps.write_grid(path)
    with pytest.raises(InputError, match=r"towns\.osm\.pbf has changed"):
        covering(part, None)
    path.unlink()
    with pytest.raises(InputError, match=r"towns\.osm\.pbf is gone"):
        covering(part, None)


@pytest.mark.parametrize("ways", [[[1, 2], [2, 3], [3, 4]], [[1, 2], [3, 4]]])
def test_a_map_across_the_180th_meridian_is_read_one_side_at_a_time(tmp_path, ways):
    mutable = osmium.osm.mutable
    nodes = enumerate([179.9, 179.999, -179.999, -179.9], 1)
    elements = [mutable.Node(id=node, location=(lon, -16.8)) for node, lon in nodes]
    for way, refs in enumerate(ways, 1):
        elements.append(mutable.Way(id=way, nodes=refs, tags={"highway": "primary"}))
    path = maps.write_elements(tmp_path / "island.osm.pbf", elements)
    with pytest.raises(InputError, match="180th meridian"):
        read_city(path)
    city = read_city(path, around=Box(179.98, -17, 180, -16))
    assert set(city.way_ids) == {1}
    assert set(covering(city, Box(179, -17, 180, -16)).way_ids) == {1}
    with pytest.raises(InputError, match="180th meridian"):
        covering(city, None)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("whole_below", [0, 1 << 30])
def test_outlines_that_surround_the_area_are_kept(tmp_path, monkeypatch, whole_below, shuffled):
    monkeypatch.setattr(reading, "WHOLE_BELOW_BYTES", whole_below)
    town, r = maps.Map(), 30_000
    town.road([(0, 0), (100, 0)])
    town.way([(-r, -r), (r, -r), (r, r), (-r, r), (-r, -r)], landuse="forest", name="Way")
    town.way([(r, r), (2 * r, r), (r, 2 * r), (r, r)], landuse="forest", name="Elsewhere")
    corners = [(-r, -2 * r), (r, -2 * r), (r, 2 * r), (-r, 2 * r), (-r, -2 * r)]
    sides = [("w", town.way(side), "outer") for side in pairwise(corners)]
    town.relation(sides, type="multipolygon", leisure="nature_reserve", name="Relation")
    elements = list(town.elements())
    if shuffled:  # each change between nodes and ways begins a block
        random.Random(0).shuffle(elements)
    city = read_city(maps.write_elements(tmp_path / "town.osm.pbf", elements), around=box_at(0))
    assert sorted(city.land["name"]) == ["Relation", "Way"]
