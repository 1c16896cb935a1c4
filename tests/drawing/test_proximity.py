import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st

from tests import maps
from waylore._core import ragged
from waylore.drawing import Line, nearby

metres = st.integers(-300, 1100)


def line(points):
    return Line(*maps.degrees(*np.reshape(points, (-1, 2)).T))


@given(st.lists(st.tuples(metres, metres), min_size=1, max_size=60), st.floats(0, 150))
def test_it_finds_what_shapely_finds(town, points, theta_m):
    network, route = town.network, shapely.LineString([*points, points[-1]])
    shapes = [
        shapely.points(*maps.ORIGIN.to_metres(table["lon"].to_numpy(), table["lat"].to_numpy()))
        for table in (town.pois, town.signals)
    ]
    piece = ragged.owners(network.vertex_offsets)
    shapes.append(
        shapely.linestrings(*maps.ORIGIN.to_metres(network.lon, network.lat), indices=piece)
    )
    for rows, layer in zip(nearby(town, line(points), theta_m), shapes, strict=True):
        beyond_m = shapely.distance(layer, route) - theta_m
        assert (
            set(np.flatnonzero(beyond_m < -0.1)) <= set(rows) <= set(np.flatnonzero(beyond_m < 0.1))
        )
        assert len(set(rows)) == len(rows)


def test_places_come_in_the_order_passed_and_none_from_a_break(town):
    route = line([(300, 50), (0, 50), (np.nan, np.nan), (750, 50)])
    names = town.pois["name"].gather(nearby(town, route, 10).pois).to_list()
    assert names == ["Cafe 200 0", "Cafe 100 0", "Cafe 0 0", "Cafe 700 0"]


def test_nothing_is_near_no_line(town):
    assert [len(rows) for rows in nearby(town, line([]), 50)] == [0, 0, 0]
