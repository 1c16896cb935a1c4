import numpy as np
import pytest
import shapely

from tests import maps
from waylore._core.geometry import Box
from waylore.city import reading

SHORE = [(500, -300), (520, 100), (480, 300), (500, 700)]
"""Northwards, so with the town on its left."""


def town_in_a_frame():
    """Streets from 0 to 400 m, in a file that reaches from -300 to 1,500 m east and 700 m north."""
    town = maps.grid()
    town.node((-300, -300))
    town.node((1500, 700))
    return town


def wet(city, *points):
    water = shapely.union_all(shapely.from_wkb(city.land.filter(kind="water")["geometry"]))
    return shapely.contains_xy(water, *maps.degrees(*np.transpose(points))).tolist()


def ring(west, south, side):
    east, north = west + side, south + side
    return [(west, south), (east, south), (east, north), (west, north), (west, south)]


def test_the_sea_lies_right_of_an_open_coast_and_around_islands(read):
    town = town_in_a_frame()
    town.way(SHORE[:2], natural="coastline")
    town.way(SHORE[1:], natural="coastline")
    town.way(ring(900, 100, 100), natural="coastline")
    town.road([(400, 200), (920, 150)], bridge="yes")
    city = read(town)
    assert wet(city, (600, 0), (1400, 600)) == [True, True]
    assert wet(city, (200, 200), (-200, 0), (950, 150), (3000, 0)) == [False] * 4


def test_an_island_has_sea_beyond_the_files_last_node(read):
    town = maps.grid()
    town.way(ring(-50, -50, 500), natural="coastline")
    assert wet(read(town), (250, 250), (-5000, 0), (0, 5000)) == [False, True, True]


@pytest.mark.parametrize("clipped", [False, True])
def test_a_gap_in_the_coast_is_closed(read, clipped):
    town = town_in_a_frame()
    if clipped:
        town.way([*SHORE[:2], 9999, *SHORE[2:]], natural="coastline")
    else:
        town.way(SHORE[:2], natural="coastline")
        town.way(SHORE[2:], natural="coastline")
    assert wet(read(town), (600, 200), (450, 200)) == [True, False]


@pytest.mark.parametrize(
    "coast",
    [SHORE[::-1], ring(900, 100, 100), ring(-50, -50, 500)[::-1], [(150, 120), (160, 180)]],
    ids=["backwards", "mainland missing", "island backwards", "a scrap among the streets"],
)
def test_a_faulty_coast_floods_no_street(read, coast):
    town = town_in_a_frame()
    town.way(coast, natural="coastline")
    junctions = [(x, y) for x in range(0, 500, 100) for y in range(0, 500, 100)]
    assert not any(wet(read(town), *junctions))


def test_a_village_without_its_coast_stays_dry_beside_a_city(read):
    town = maps.grid()
    for number in range(400):
        town.road([(number, 10), (number, 20)])
    for number in range(6):
        town.road([(12_000, number * 50), (12_200, number * 50)])
    town.way(ring(-50, -50, 500), natural="coastline")
    assert wet(read(town), (1000, 0), (12_100, 100)) == [True, False]


def test_the_sea_is_the_same_however_much_of_the_map_is_prepared(read, monkeypatch):
    town = maps.grid()
    coast = [(500 + 40 * (step % 3), step * 700) for step in range(-60, 61)]
    town.way(coast, natural="coastline")
    town.node((-40_000, 0))
    town.node((40_000, 0))
    around = Box(*maps.degrees(0, 0), *maps.degrees(2000, 2000))
    whole = read(town, around=around)
    monkeypatch.setattr(reading, "WHOLE_BELOW_BYTES", 0)
    town.node((-39_000, 0))  # another file, so that the cache does not answer
    maps.assert_same_city(whole, read(town, around=around))
    assert wet(whole, (1000, 500), (0, 500)) == [True, False]


@pytest.mark.parametrize(("west", "east", "filled"), [(600, 800, True), (150, 250, False)])
def test_a_clipped_river_is_filled_unless_streets_lie_in_it(read, west, east, filled):
    town = town_in_a_frame()
    banks = [town.way([(x, -300), (x + 10, 200), (x, 700)]) for x in (west, east)]
    members = [("w", way, "outer") for way in (*banks, 9998, 9999)]
    town.relation(members, type="multipolygon", natural="water")
    assert wet(read(town), (west + 50, 50), (1000, 50)) == [filled, False]
