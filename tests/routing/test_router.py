import numpy as np
import pytest

from tests.maps import Map, degrees, grid
from tests.routing.reference import Reference, penalty_s, random_city
from waylore.city import read_city
from waylore.errors import InputError
from waylore.routing import hierarchy, matrix, router
from waylore.routing.graph import list_turns
from waylore.routing.matrix import travel_matrix
from waylore.routing.router import TurnTimes, build_router, fastest_routes
from waylore.routing.snapping import snap


def random_points(random, count, low=-50, high=950):
    return degrees(*random.uniform(low, high, (2, count)))


@pytest.mark.parametrize("seed", range(12))
def test_routes_are_legal_and_as_fast_as_those_of_dijkstra(tmp_path, seed):
    random = np.random.default_rng(seed)
    city = random_city(tmp_path / "m.pbf", random)
    seconds = random.choice([0, 1, np.inf], len(city), p=[0.03, 0.95, 0.02])
    seconds *= random.uniform(5, 60, len(city))
    turn_s = random.uniform(0, 20, len(list_turns(city).source))
    reference = Reference(city, seconds, turn_s)
    start_m, end_m = random.uniform(-50, 950, (2, 2, 60))
    end_m[:, :15] = start_m[:, :15] + random.uniform(-30, 30, (2, 15))  # often on one segment
    origins, destinations = (snap(city, degrees(*ends)) for ends in (start_m, end_m))
    routes = fastest_routes(build_router(city, seconds, turn_s), origins, destinations)
    assert np.mean(routes.counts > 0) > 0.5
    for pair, ends in enumerate(zip(origins.places, destinations.places, strict=True)):
        route, least = routes.take(np.array([pair])), reference.least_costs(ends[0], ends[1:])[0]
        if np.isinf(least):
            assert (routes.counts[pair], routes.seconds[pair]) == (0, np.inf)
            continue
        assert reference.is_legal(route.segment.tolist())
        assert routes.seconds[pair] == pytest.approx(reference.route_s(route), abs=0.005)
        penalties_s = sum(map(penalty_s, ends, route.segment[[0, -1]]))
        assert routes.seconds[pair] + penalties_s == pytest.approx(least, abs=0.005)


@pytest.mark.parametrize("seed", range(3))
def test_a_matrix_equals_its_pairs_whatever_the_batches_and_threads(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    routing = build_router(random_city(tmp_path / "m.pbf", random))
    points = snap(routing.city, random_points(random, 90, -350, 1250))
    origins, destinations = points.take(slice(70)), points.take(slice(10, None))
    rows, columns = np.indices((70, 80)).reshape(2, -1)
    monkeypatch.setattr(router, "_BATCH_ROWS", 10)
    routes = fastest_routes(routing, origins.take(rows), destinations.take(columns), jobs=2)
    assert 0.25 < np.isfinite(routes.seconds).mean() < 1
    for block_points, max_labels in ((64, 10**6), (3, 1)):
        monkeypatch.setattr(matrix, "_BLOCK_POINTS", block_points)
        monkeypatch.setattr(matrix, "_MAX_LABELS", max_labels)
        seconds, metres = travel_matrix(routing, origins, destinations, jobs=2)
        np.testing.assert_array_equal(seconds.ravel(), routes.seconds.astype("f4"), strict=True)
        length_m = np.where(routes.counts > 0, routes.length_m, np.inf)
        np.testing.assert_allclose(metres.ravel(), length_m, atol=0.01)


def test_equal_times_give_the_same_route_on_any_crop(tmp_path):
    path, random = grid(60, 60, 200).write(tmp_path / "m.pbf"), np.random.default_rng(0)
    lon, lat = degrees([3000, 9000], [3000, 9000])
    cities = read_city(path), read_city(path, around=(lon[0], lat[0], lon[1], lat[1]))
    assert len(cities[1]) < len(cities[0])
    ends = [degrees(*random.integers(50, 70, (2, 500)) * 100) for _ in range(2)]
    found = []
    for city in cities:
        routing = build_router(city, np.full(len(city), 10.0), TurnTimes(0, 0, 0, 0))
        routes = fastest_routes(routing, *ends)
        found.append((city.network.segment_id[routes.segment], routes.seconds, routes.length_m))
    np.testing.assert_equal(*found)


def test_a_route_has_no_limit_on_its_length(tmp_path):
    town = Map()
    for north_m in range(0, 700_000, 1_000):
        town.road([(0, north_m), (0, north_m + 1_000)])
    city = read_city(town.write(tmp_path / "m.pbf"))
    walking = build_router(city, city.network.length_m)
    route = fastest_routes(walking, degrees([0], [500]), degrees([0], [650_500]))
    assert (route.length_m[0], route.seconds[0]) == pytest.approx((650_000, 650_000), abs=1)


@pytest.mark.parametrize(("turn_s", "corner"), [((0, 0, 30), (0, 200)), ((0, 30, 0), (200, 0))])
def test_turn_times_choose_between_left_and_right(tmp_path, turn_s, corner):
    town = grid(2, 2, 200)
    town.road([(-100, -100), (0, 0)])
    town.road([(200, 200), (300, 300)])
    town.road([(0, 200), (-100, 300)])
    town.road([(200, 0), (300, -100)])
    city = read_city(town.write(tmp_path / "m.pbf"))
    left_s, right_s = turn_s[2], turn_s[1]
    seconds = TurnTimes(0, right_s, left_s).by_turn(city)
    turns = list_turns(city)
    square = np.isclose(np.abs(turns.angle_rad), np.pi / 2, atol=0.01)
    assert seconds[square & (turns.angle_rad > 0)] == pytest.approx(right_s, abs=0.1)
    assert seconds[square & (turns.angle_rad < 0)] == pytest.approx(left_s, abs=0.1)
    # From the west side to the east: two right turns by the north, or two left by the south.
    routing = build_router(city, turn_s=TurnTimes(0, right_s, left_s))
    route = fastest_routes(routing, degrees([0], [100]), degrees([200], [100]))
    lat = city.network.lat[city.end_vertices[0][route.segment[1]]]
    assert lat == pytest.approx(degrees(*corner)[1], abs=1e-6)


def test_routing_obeys_bans_and_gives_no_route_where_there_is_none(tmp_path):
    town = grid(3, 3, 1000)
    town.ways[1] = (town.ways[1][0][:2], town.ways[1][1])  # a restriction's ways end at its node
    town.restriction(1, (1000, 0), 5, restriction="no_left_turn")
    town.road([(5000, 0), (6000, 0)])
    router = build_router(read_city(town.write(tmp_path / "m.pbf")))
    routes = fastest_routes(
        router, degrees([500] * 4, [0] * 4), degrees([1000, 900, 5500, 9000], [500, 0, 0, 0])
    )
    assert routes.length_m[0] > 2900
    assert routes.length_m[1:] == pytest.approx([400, 0, 0], abs=0.1)


@pytest.mark.parametrize("access", ["yes", "private"])
def test_no_points_bad_points_and_no_open_road_give_no_routes(tmp_path, access):
    town = Map()
    town.road([(0, 0), (500, 0)], access=access)
    routing = build_router(read_city(town.write(tmp_path / "m.pbf")))
    nothing, (lon, lat) = degrees([], []), degrees([100, np.nan, 100], [0, 0, 1e9])
    assert len(fastest_routes(routing, nothing, nothing)) == 0
    assert travel_matrix(routing, nothing, (lon, lat))[0].shape == (0, 3)
    assert travel_matrix(routing, (lon, lat), nothing)[0].shape == (3, 0)
    expected = [access == "yes", 0, 0]
    assert fastest_routes(routing, (lon, lat), (lon, lat)).counts.tolist() == expected
    assert np.isfinite(travel_matrix(routing, (lon, lat), (lon, lat))[1]).sum() == expected[0]


def test_bad_times_and_points_are_refused(tmp_path):
    city, larger = (read_city(grid(n, n).write(tmp_path / f"{n}.pbf")) for n in (3, 6))
    for seconds in (np.ones(3), np.full(len(city), -1), np.full(len(city), np.nan)):
        with pytest.raises(InputError, match="`seconds=` must hold"):
            build_router(city, seconds)
    with pytest.raises(InputError, match="1 origins but 2 destinations"):
        fastest_routes(build_router(city), degrees([0], [0]), degrees([0, 1], [0, 1]))
    foreign = snap(larger, degrees([450], [500]))
    with pytest.raises(InputError, match="another city"):
        fastest_routes(build_router(city), foreign, foreign)


def test_the_order_is_cached_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hierarchy, "_CACHE_FROM_NODES", 0)
    city = read_city(grid(6, 6).write(tmp_path / "m.pbf"))
    built = hierarchy.build_hierarchy(city)
    (entry,) = (tmp_path / "cache" / "routing").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    np.testing.assert_equal(hierarchy.build_hierarchy(city), built)
    monkeypatch.delattr(hierarchy, "dissection_keys")
    np.testing.assert_equal(hierarchy.build_hierarchy(city), built)


def test_a_route_obeys_a_restriction_through_a_way(tmp_path):
    town = Map()
    corners = [(0, 0), (500, 0), (500, 200), (0, 200)]
    ways = [town.road(corners[side : side + 2], oneway="yes") for side in range(3)]
    town.road([(500, 0), (900, 0), (900, 200), (500, 200)], oneway="yes")
    town.road([(0, 200), (0, 0)], oneway="yes")
    members = [("w", way, role) for way, role in zip(ways, ("from", "via", "to"), strict=True)]
    town.relation(members, type="restriction", restriction="no_u_turn")
    routing = build_router(read_city(town.write(tmp_path / "m.pbf")))
    origins, destinations = (
        degrees([250, 250, 500], [0, 0, 100]),
        degrees([250, 500, 250], [200, 100, 200]),
    )
    routes = fastest_routes(routing, origins, destinations)
    assert routes.length_m == pytest.approx([1500, 350, 350], abs=1)


def test_a_route_may_take_a_ferry_but_not_begin_on_it(tmp_path):
    town = Map()
    town.road([(0, 0), (500, 0)])
    town.road([(2500, 0), (3000, 0)])
    town.way([(500, 0), (2500, 0)], route="ferry", motor_vehicle="yes", duration="00:20")
    routing = build_router(read_city(town.write(tmp_path / "m.pbf")))
    routes = fastest_routes(routing, degrees([0, 1500], [0, 0]), degrees([3000] * 2, [0] * 2))
    assert routes.length_m == pytest.approx([3000, 0], abs=1)
    assert routes.seconds[0] > 1200
