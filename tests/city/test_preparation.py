import numpy as np
import pytest

from tests import maps


def lengths(city):
    return sorted(np.rint(city.network.length_m[::2]).tolist())


def test_a_grid_is_cut_at_every_junction(read):
    city = read(maps.grid(4, 3))
    network, (start, end) = city.network, city.end_vertices
    assert lengths(city) == [100] * 17
    assert len(set(network.segment_id)) == 34
    assert 0 < network.segment_id.min() < network.segment_id.max() < 2**53
    assert np.array_equal(network.source, network.target[np.arange(34) ^ 1])
    places = {
        (j, network.lon[v], network.lat[v]) for j, v in zip(network.source, start, strict=True)
    }
    assert len(places) == 12 == network.source.max() + 1
    assert np.array_equal(network.along_m[end[::2]], network.length_m[::2])


def test_each_vertex_keeps_the_id_of_its_node(read):
    town = maps.grid(3, 3)
    town.road([(0, 0), (-40, -30), (-90, -20)])
    network = read(town).network
    places = np.array([town.nodes[node][:2] for node in network.node_id])
    assert np.allclose(maps.degrees(*places.T), (network.lon, network.lat), rtol=0, atol=1e-6)


def test_ids_stay_the_same_from_one_release_to_the_next(read):
    town = maps.Map()
    town.road([(0, 0), (100, 0)])
    assert read(town).network.segment_id.tolist() == [903724509215048, 903724509215049]


def test_a_footway_splits_a_street_only_for_profiles_that_use_it(read):
    town = maps.Map()
    town.road([(0, 0), (100, 0), (300, 0)])
    town.road([(100, 0), (100, 50)], highway="footway")
    assert lengths(read(town)) == [300]
    assert lengths(read(town, profile="foot")) == [50, 100, 200]


def test_loops_between_the_same_nodes_have_distinct_ids(read):
    town = maps.Map()
    loops = [(0, 0), (30, 0), (30, 40), (0, 0), (-60, 0), (-60, -80), (0, 0)]
    town.road([(0, 70), *loops])
    city = read(town)
    assert lengths(city) == [70, 120, 240]
    assert len(set(city.network.segment_id)) == 6


def test_nodes_in_one_place_join_their_roads(read):
    town = maps.Map()
    first, second, third = (town.node((100, 0), apart=True) for _ in range(3))
    town.road([(0, 0), (0, 0), (50, 0), town.node((50, 0), apart=True), first])
    town.road([first, second])
    town.road([second, third])
    town.road([third, (300, 0)])
    city = read(town)
    assert lengths(city) == [100, 200]
    assert len(city.network.lon) == 5
    assert city.network.source.max() + 1 == 3


def test_a_clipped_way_is_not_joined_across_its_gap(read):
    town = maps.Map()
    town.road([(0, 0), (100, 0), 900, (500, 0), (700, 0), 901, (900, 0), 902])
    town.road([903, 904])
    assert lengths(read(town)) == [100, 200]


@pytest.mark.parametrize(
    ("at_m", "facing", "counts"),
    [(100, None, [1, 0]), (0, None, [0, 1]), (50, None, [1, 1]), (50, "backward", [0, 1])],
)
def test_a_signal_counts_in_the_directions_that_it_faces(read, at_m, facing, counts):
    town = maps.Map()
    town.road([(0, 0), (50, 0), (100, 0)])
    tags = {"traffic_signals:direction": facing} if facing else {}
    town.node((at_m, 0), tags, highway="traffic_signals")
    assert read(town).network.signals.tolist() == counts


def test_neighbouring_pieces_are_stored_near_each_other(read):
    city = read(maps.grid(30, 30))
    first = city.network.vertex_offsets[:-1]
    east_m, north_m = maps.ORIGIN.to_metres(city.network.lon[first], city.network.lat[first])
    run_m = np.maximum(*(np.ptp(axis.reshape(-1, 20), axis=1) for axis in (east_m, north_m)))
    assert np.median(run_m) < 700
