import numpy as np
import pytest
import shapely

from tests import maps
from waylore._core.geometry import Box
from waylore.city import Access, SegmentFlag, reading, roads_only


def metres(city, piece):
    vertices = slice(*city.network.vertex_offsets[piece : piece + 2])
    return np.column_stack(
        maps.ORIGIN.to_metres(city.network.lon[vertices], city.network.lat[vertices])
    )


def attributes(city):
    """Everything about each segment, by its id."""
    names = ("length_m", "speed_mps", "road_class", "access", "signals", "flags")
    rows = zip(*(getattr(city.network, name).tolist() for name in names), strict=True)
    return dict(zip(city.network.segment_id.tolist(), rows, strict=True))


def random_town(seed, kinds, town=None):
    town, random = town or maps.Map(), np.random.default_rng(seed)
    for _ in range(25):
        steps = random.integers(-2, 3, (random.integers(3, 6), 2))
        points = (random.integers(0, 10, 2) + np.cumsum(steps, axis=0)) * 1500
        tags = kinds[random.integers(len(kinds))]
        town.way(points.tolist() + points[: "area" in tags].tolist(), tags)
        town.node(points[1].tolist(), {"barrier": "wall"} if random.random() < 0.1 else {})
    return town


ROADS = [{"highway": "residential"}, {"highway": "primary", "oneway": "yes"}]
AUXILIARY = [
    {"route": "ferry", "duration": "00:20"},
    {"highway": "construction"},
    {"highway": "pedestrian", "area": "yes"},
]


@pytest.mark.parametrize(("seed", "profile"), list(enumerate(["car", "bus", "bike", "foot"])))
def test_auxiliary_ways_leave_the_roads_as_they_were(read, seed, profile):
    town = random_town(seed + 10, AUXILIARY, random_town(seed, ROADS))
    city = read(town, profile=profile)
    assert city.flagged(SegmentFlag.CONNECTOR).any()
    assert len(set(city.network.segment_id)) == len(city)
    town.ways = {way: (nodes, tags) for way, (nodes, tags) in town.ways.items() if tags in ROADS}
    plain = read(town, profile=profile)
    maps.assert_same_city(roads_only(city), plain)
    assert roads_only(plain) is plain
    assert city.box == plain.box


@pytest.mark.parametrize(("seed", "profile"), list(enumerate(["car", "foot", "foot"])))
def test_a_segment_is_the_same_in_every_crop(read, monkeypatch, seed, profile):
    monkeypatch.setattr(reading, "WHOLE_BELOW_BYTES", 0)
    town = random_town(seed + 10, AUXILIARY, random_town(seed, ROADS))
    box = Box.of(*maps.degrees([1000, 5000], [1000, 5000]))
    part = attributes(read(town, profile=profile, around=box))
    whole = attributes(read(town, profile=profile))
    assert 0 < len(part) < len(whole)
    assert part.items() <= whole.items()


def test_a_ferry_takes_its_duration_and_is_reached_from_the_middle_of_a_road(read):
    town = maps.Map()
    town.road([(0, 0), (100, 0), (300, 0)], oneway="yes")
    ferry = town.way([(100, 0), (100, 600), (100, 1200)], route="ferry", duration="00:08")
    city = read(town)
    network, aboard = city.network, np.flatnonzero(city.way_ids == ferry)
    assert network.length_m[aboard] / network.speed_mps[aboard] == pytest.approx([480, 480])
    assert (network.access[aboard] == Access.OPEN).all()
    before = (network.target == network.source[aboard[0]]) & (city.way_ids == 1)
    (connector,) = np.flatnonzero(before & (network.access == Access.OPEN))
    assert network.source[connector] == network.source[0]
    assert network.length_m[[0, connector]] == pytest.approx([300, 100], abs=0.1)


def test_a_ferry_carries_only_those_that_its_tags_name(read):
    town = maps.Map()
    town.road([(0, 0), (100, 0)])
    named = [{}, {"foot": "yes"}, {"foot": "no", "motorcar": "yes"}, {"motor_vehicle": "no"}]
    for row, tags in enumerate(named):
        town.way([(100, 0), (900, 100 * row)], tags, route="ferry")
    assert set(read(town).way_ids) == set(read(town, profile="bus").way_ids) == {1, 2, 4}
    assert set(read(town, profile="foot").way_ids) == {1, 2, 3, 5}


def test_a_building_site_and_its_connectors_are_closed_to_routing(read):
    town = maps.Map()
    town.road([(0, 0), (100, 0), (300, 0)])
    town.way([(100, 0), (100, 500)], highway="construction", construction="primary")
    city = read(town)
    assert city.network.access.tolist() == [Access.OPEN] * 2 + [Access.RESTRICTED] * 6
    assert city.network.road_class[city.way_ids == 2].tolist() == [1, 1]


def test_a_square_is_crossed_between_entrances_in_sight_of_each_other(read):
    outline = [(0, 0), (200, 0), (200, 50), (50, 50), (50, 200), (0, 200), (0, 0)]
    town = maps.Map()
    square = town.way(outline, highway="pedestrian", area="yes")
    for east, north in [(0, 0), (200, 50), (50, 200)]:
        town.way([(east, north), (2 * east - 30, 2 * north - 30)], highway="footway")
    city = read(town, profile="foot")
    pieces = np.flatnonzero(city.flagged(SegmentFlag.SQUARE)[::2])
    lines = [shapely.LineString(metres(city, piece).round()) for piece in pieces]
    crossings = [line for line in lines if shapely.Polygon(outline).contains(line)]
    assert {line.bounds for line in crossings} == {(0, 0, 200, 50), (0, 0, 50, 200)}
    assert len(lines) == 5
    assert set(city.way_ids[2 * pieces]) == {square}


def test_crossings_grow_linearly_with_the_entrances(read):
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    ring = np.column_stack([np.cos(angles), np.sin(angles)]) * 100
    town = maps.Map()
    town.way([*ring.tolist(), ring[0].tolist()], highway="pedestrian", area="yes")
    for point in ring:
        town.way([point.tolist(), (2 * point).tolist()], highway="footway")
    pieces = read(town, profile="foot").flagged(SegmentFlag.SQUARE).sum() // 2
    assert 2 * 60 < pieces <= 5 * 60


def test_a_clipped_square_keeps_only_its_edge(read):
    town = maps.Map()
    town.way([(0, 0), (90, 0), (90, 90), 999, (0, 0)], highway="pedestrian", area="yes")
    town.road([(0, 0), (-50, 0)])
    town.road([(90, 90), (150, 90)])
    assert read(town, profile="foot").flagged(SegmentFlag.SQUARE).sum() == 2
