import pytest
import shapely

from tests import maps


def square(west, south, side):
    east, north = west + side, south + side
    return [(west, south), (east, south), (east, north), (west, north), (west, south)]


def in_metres(wkb):
    return shapely.transform(shapely.from_wkb(wkb), maps.ORIGIN.to_metres, interleaved=False)


def test_places_from_nodes_and_outlines(read):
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


def test_a_multipolygon_keeps_its_hole_and_stands_outside_it(read):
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
