import numpy as np
import pytest
import shapely

from tests.maps import Map, degrees, grid
from tests.routing.reference import Reference, random_city
from waylore.city import read_city
from waylore.city.routes import locate
from waylore.errors import InputError
from waylore.routing.isochrones import isochrones
from waylore.routing.router import TurnTimes, build_router
from waylore.routing.snapping import SnappedPoints, snap


def at_10_mps(town, path):
    city = read_city(town.write(path))
    return build_router(city, city.network.length_m / 10, TurnTimes(0, 0, 0, 0))


def holds(isochrone, *points):
    return shapely.contains_xy(isochrone.geometry, *degrees(*np.transpose(points))).tolist()


def test_roads_are_cut_within_segments_and_counted_once(tmp_path):
    router = at_10_mps(grid(3, 3, 1000), tmp_path / "m.pbf")
    far, near, whole = isochrones(router, degrees(500, 0), [70, 20, 1000])
    assert (far.limit_s, near.limit_s) == (70, 20)
    assert [near.road_m, far.road_m, whole.road_m] == pytest.approx([400, 1600, 12_000], rel=1e-3)
    assert holds(near, (690, 0), (750, 0), (310, 0), (250, 0)) == [True, False, True, False]
    assert holds(whole, (1000, 1000), (500, 500), (1000, -100)) == [True, False, False]


def test_blocks_are_filled_but_water_is_not(tmp_path):
    town = grid(5, 5, 200)
    town.way([(250, 50), (550, 50), (550, 150), (250, 150), (250, 50)], natural="water")
    (reached,) = isochrones(at_10_mps(town, tmp_path / "m.pbf"), degrees(0, 0), [600])
    assert holds(reached, (100, 100), (300, 100), (400, 100)) == [True, False, True]


@pytest.mark.parametrize("seed", range(4))
def test_isochrones_are_nested_and_hold_what_dijkstra_reaches(tmp_path, seed):
    random = np.random.default_rng(seed)
    city = random_city(tmp_path / "m.pbf", random)
    seconds = random.uniform(5, 40, len(city))
    places = snap(city, degrees([450], [450])).places
    places["penalty_s"] = 0
    reference = Reference(city, seconds, TurnTimes().by_turn(city))
    shares = (np.arange(200) + 0.5) / 200
    times = reference.arrivals(places[0])[:, None] + seconds[:, None] * shares
    for segment, offset_m, *_ in places[places["segment"] >= 0].tolist():
        ahead = shares - offset_m / city.network.length_m[segment]
        times[segment, ahead > 0] = np.minimum(times[segment], ahead * seconds[segment])[ahead > 0]
    times, inner = np.minimum(times[::2], times[1::2, ::-1]), shapely.Polygon()
    length_m = city.network.length_m[::2]
    for found in isochrones(build_router(city, seconds), SnappedPoints(places), [10, 60, 150]):
        piece, step = np.nonzero(times < found.limit_s)
        assert found.road_m == pytest.approx(length_m[piece].sum() / 200, rel=0.005, abs=2)
        reached = locate(city, 2 * piece, length_m[piece] * shares[step])
        assert shapely.contains_xy(found.geometry, *reached).all()
        assert found.geometry.is_valid
        assert inner.is_empty or found.geometry.covers(inner)
        inner = found.geometry


def test_an_origin_with_nowhere_to_go_and_bad_limits(tmp_path):
    town = Map()
    town.road([(0, 0), (500, 0)], oneway="yes")
    router = at_10_mps(town, tmp_path / "m.pbf")
    for origin in ((5000, 0), (600, 0)):
        (nothing,) = isochrones(router, degrees(*origin), [60])
        assert (nothing.road_m, nothing.geometry.geom_type) == (0, "MultiPolygon")
    assert isochrones(router, degrees(0, 0), []) == []
    for limits_s in ([0], [np.nan], [np.inf], 60):
        with pytest.raises(InputError, match="`limits_s=`"):
            isochrones(router, degrees(0, 0), limits_s)
    with pytest.raises(InputError, match="one origin"):
        isochrones(router, degrees([0, 1], [0, 1]), [60])
