import numpy as np
import pytest
import shapely

from tests import maps
from waylore._core.geometry import Box
from waylore.city import reading


def square(west, south, side):
    east, north = west + side, south + side
    return [(west, south), (east, south), (east, north), (west, north), (west, south)]


def in_metres(wkb):
    return shapely.transform(shapely.from_wkb(wkb), maps.ORIGIN.to_metres, interleaved=False)


def test_pois_from_nodes_and_closed_ways(read):
    town = maps.grid(2, 2)
    street = {"addr:street": "Rua São João", "addr:housenumber": "07"}
    town.node((10, 10), street, amenity="cafe", name="咖啡")
    town.node((10, 10), {"name:en": "Coffee"})
    town.node((20, 10), shop="yes")
    town.node((30, 10), amenity="bench")
    town.way(square(200, 200, 50), tourism="museum", name="Museum")
    town.way(square(300, 200, 50), building="yes", name="Just a house")
    pois = read(town).pois
    assert pois.drop("lon", "lat").rows() == [
        ("咖啡", "Coffee", "cafe", "Rua São João 07"),
        (None, None, "shop", None),
        ("Museum", None, "museum", None),
    ]
    assert maps.ORIGIN.to_metres(*pois.row(2)[:2]) == pytest.approx((225, 225), abs=0.1)


def test_a_multipolygon_keeps_its_hole_and_its_poi_lies_outside_the_hole(read):
    town = maps.grid(2, 2)
    outer = square(200, 0, 300)
    ways = [town.way(outer[:3]), town.way(outer[:1:-1]), town.way(square(300, 100, 100))]
    members = [("w", way, role) for way, role in zip(ways, ("outer", "", "inner"), strict=True)]
    town.relation(members, type="site", amenity="school", name="Not an area")
    town.relation(members, type="multipolygon", leisure="park", name="Ring Park")
    town.relation([members[0], ("w", 99, "outer")], type="multipolygon", natural="water")
    city = read(town)
    assert city.land.select("kind", "name").rows() == [("park", "Ring Park")]
    park = in_metres(city.land["geometry"][0])
    assert park.area == pytest.approx(80_000, rel=1e-3)
    assert city.pois["name"].to_list() == ["Ring Park"]
    assert park.contains(shapely.Point(maps.ORIGIN.to_metres(*city.pois.row(0)[:2])))


def test_land_signals_stops_and_rail(read):
    town = maps.grid(2, 2, signals=True)
    town.node((5, 5), highway="bus_stop", name="Market")
    town.node((5, 50), railway="station", name="Central")
    town.way([(0, 50), (400, 50)], railway="tram")
    town.way([(0, 60), (400, 60)], railway="abandoned")
    town.way(square(0, 200, 100), landuse="industrial")
    town.way([(0, 400), (90, 490), (90, 400), (0, 490), (0, 400)], natural="water")
    town.way([(0, 600), (90, 600), (0, 600)], landuse="grass")
    city = read(town)
    assert len(city.signals) == 4
    assert city.stops.select("name", "kind").rows() == [("Market", "bus"), ("Central", "rail")]
    assert city.rail["kind"].to_list() == ["tram"]
    assert in_metres(city.rail["geometry"][0]).length == pytest.approx(400, abs=0.1)
    assert city.land["kind"].to_list() == ["industrial", "water"]
    assert shapely.is_valid(shapely.from_wkb(city.land["geometry"])).all()


COASTLINE = [(500, -300), (520, 100), (480, 300), (500, 700)]
"""Northwards, so with the town on its left."""


def town_in_a_frame():
    """Streets from 0 to 400 m, in a file that reaches from -300 to 1,500 m east and 700 m north."""
    town = maps.grid()
    town.node((-300, -300))
    town.node((1500, 700))
    return town


def is_water(city, *points):
    water = shapely.union_all(shapely.from_wkb(city.land.filter(kind="water")["geometry"]))
    return shapely.contains_xy(water, *maps.degrees(*np.transpose(points))).tolist()


def test_the_sea_lies_right_of_an_open_coast_and_around_islands(read):
    town = town_in_a_frame()
    town.way(COASTLINE[:2], natural="coastline")
    town.way(COASTLINE[1:], natural="coastline")
    town.way(square(900, 100, 100), natural="coastline")
    town.road([(400, 200), (920, 150)], bridge="yes")
    city = read(town)
    assert is_water(city, (600, 0), (1400, 600)) == [True, True]
    assert is_water(city, (200, 200), (-200, 0), (950, 150), (3000, 0)) == [False] * 4


def test_an_island_has_sea_beyond_the_files_last_node(read):
    town = maps.grid()
    town.way(square(-50, -50, 500), natural="coastline")
    assert is_water(read(town), (250, 250), (-5000, 0), (0, 5000)) == [False, True, True]


@pytest.mark.parametrize("clipped", [False, True])
def test_a_gap_in_the_coast_is_closed(read, clipped):
    town = town_in_a_frame()
    if clipped:
        town.way([*COASTLINE[:2], 9999, *COASTLINE[2:]], natural="coastline")
    else:
        town.way(COASTLINE[:2], natural="coastline")
        town.way(COASTLINE[2:], natural="coastline")
    assert is_water(read(town), (600, 200), (450, 200)) == [True, False]


@pytest.mark.parametrize(
    "coast",
    [COASTLINE[::-1], square(900, 100, 100), square(-50, -50, 500)[::-1], [(150, 120), (160, 180)]],
    ids=["backwards", "mainland missing", "island backwards", "a scrap among the streets"],
)
def test_a_faulty_coast_floods_no_street(read, coast):
    town = town_in_a_frame()
    town.way(coast, natural="coastline")
    junctions = [(x, y) for x in range(0, 500, 100) for y in range(0, 500, 100)]
    assert not any(is_water(read(town), *junctions))


def test_an_island_with_a_missing_coastline_is_not_flooded(read):
    town = maps.grid()
    for number in range(400):
        town.road([(number, 10), (number, 20)])
    for number in range(6):
        town.road([(12_000, number * 50), (12_200, number * 50)])
    town.way(square(-50, -50, 500), natural="coastline")
    assert is_water(read(town), (1000, 0), (12_100, 100)) == [True, False]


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
    assert is_water(whole, (1000, 500), (0, 500)) == [True, False]


@pytest.mark.parametrize(("west", "east", "filled"), [(600, 800, True), (150, 250, False)])
def test_a_clipped_river_is_filled_unless_streets_lie_in_it(read, west, east, filled):
    town = town_in_a_frame()
    banks = [town.way([(x, -300), (x + 10, 200), (x, 700)]) for x in (west, east)]
    members = [("w", way, "outer") for way in (*banks, 9998, 9999)]
    town.relation(members, type="multipolygon", natural="water")
    assert is_water(read(town), (west + 50, 50), (1000, 50)) == [filled, False]
