import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from tests import maps
from waylore.city import read_city
from waylore.roads.features import betweenness, road_features
from waylore.roads.streets import street_network

STREETS = ["motorway", "motorway_link", "trunk", "primary_link", "tertiary", "residential", "road"]

points = st.tuples(st.integers(0, 4), st.integers(0, 4)).map(lambda p: (p[0] * 60, p[1] * 60))
tags = st.fixed_dictionaries(
    {},
    optional={
        "name": st.sampled_from(["High Street", "Mill Lane", "?"]),
        "ref": st.just("A 1"),
        "oneway": st.sampled_from(["yes", "-1", "no"]),
        "junction": st.just("roundabout"),
        "maxspeed": st.sampled_from(["30", "none"]),
        "lanes": st.sampled_from(["0", "3"]),
    },
)
lines = st.lists(points, min_size=2, max_size=5).filter(lambda line: len(set(line)) > 1)
ways = st.tuples(lines, tags, st.sampled_from(STREETS), st.sampled_from(STREETS))


@settings(max_examples=20)
@given(st.lists(ways, min_size=1, max_size=10))
def test_features_are_finite_and_independent_of_the_class(drawn):
    tables = []
    with tempfile.TemporaryDirectory() as folder:
        for version in range(2):
            town = maps.Map()
            for line, others, *highways in drawn:
                town.road(line, others, highway=highways[version])
            tables.append(road_features(read_city(town.write(Path(folder, f"{version}.osm.pbf")))))
    assert np.isfinite(tables[0].to_numpy()).all()
    assert_frame_equal(*tables, check_exact=True)


def groups(city, group):
    """The sets of ways that are grouped together."""
    ways = city.pieces["way_id"].to_numpy()
    return sorted(sorted(set(ways[group == number].tolist())) for number in np.unique(group))


def test_a_stroke_goes_straight_on_unless_the_name_turns(read):
    for name, expected in (("Other", [[1, 2], [3]]), ("Main", [[1, 3], [2]])):
        town = maps.Map()
        town.road([(0, 0), (100, 0)], name="Main")
        town.road([(100, 0), (200, 15)])
        town.road([(100, 0), (180, -60)], name=name)
        city = read(town)
        assert groups(city, street_network(city).stroke) == expected


def test_a_stroke_crosses_a_roundabout(read):
    town = maps.Map()
    town.road([(-20, 0), (0, -20), (20, 0), (0, 20), (-20, 0)], junction="roundabout")
    for line in ([(-200, 0), (-20, 0)], [(20, 0), (200, 0)], [(0, 20), (0, 200)]):
        town.road(line)
    city = read(town)
    assert groups(city, street_network(city).stroke) == [[1], [2, 3], [4]]


def test_a_named_street_spans_a_short_gap_but_not_a_long_one(read):
    town = maps.Map()
    for east_m in (0, 120, 3000):
        town.road([(east_m, 0), (east_m + 80, 0)], name="Church Street")
    city = read(town)
    assert groups(city, street_network(city).street) == [[1, 2], [3]]


def test_carriageways_pair_only_when_close_and_opposite(read):
    town = maps.Map()
    for north_m, oneway in ((0, "yes"), (20, "-1"), (200, "yes"), (220, "yes"), (320, "-1")):
        town.road([(0, north_m), (300, north_m)], oneway=oneway)
    city = read(town)
    assert sorted(city.pieces["way_id"].filter(street_network(city).twin >= 0)) == [1, 2]


def test_betweenness_on_a_line_is_the_product_of_both_sides(read):
    town = maps.Map()
    for step in range(41):
        town.road([(100 * step, 0), (100 * step + 100, 0)])
    city = read(town)
    flow = betweenness(street_network(city), np.ones(41), reach=1000, cover=82)
    before = city.pieces["way_id"].to_numpy() - 1
    exact = before * (40 - before)
    assert flow / flow.max() == pytest.approx(exact / exact.max(), abs=0.05)


def test_betweenness_obeys_one_way_rules_and_skips_service_roads(read):
    town = maps.Map()
    town.road([(-100, 0), (0, 0)])
    town.road([(200, 0), (300, 0)])
    town.road([(0, 0), (100, 300), (200, 0)])
    town.road([(0, 0), (100, 10), (200, 0)], highway="service")
    town.road([(0, 0), (100, 0)], oneway="yes")
    town.road([(200, 0), (100, 0)], oneway="yes")
    city = read(town)
    flow = betweenness(street_network(city), np.ones(6), reach=100, cover=50)
    assert city.pieces["way_id"].filter(flow > 0).to_list() == [3]
