from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from tests import maps
from waylore._core import ragged
from waylore._core.geometry import LocalProjection
from waylore.roads.semantic.inputs import context_nodes, link_context


def linked(city, radius_m, decay_m=50, samples=10**6):
    """{(piece, node): distance}."""
    links = link_context(city, context_nodes(city, False), radius_m, decay_m, samples)
    pairs = zip(ragged.owners(links.offsets).tolist(), links.node.tolist(), strict=True)
    return dict(zip(pairs, links.distance_m.tolist(), strict=True))


def test_links_are_the_pois_within_the_radius_of_a_roads_line(helsinki):
    city = replace(helsinki, land=helsinki.land.clear(), pois=helsinki.pois.head(200))
    network, frame = city.network, LocalProjection.around(city.network.lon, city.network.lat)
    lines = shapely.linestrings(
        *frame.to_metres(network.lon, network.lat), indices=ragged.owners(network.vertex_offsets)
    )
    points = shapely.points(*frame.to_metres(*city.pois.select("lon", "lat").to_numpy().T))
    true, found = shapely.distance(lines[:, None], points), linked(city, 80)
    assert set(map(tuple, np.argwhere(true < 79.9).tolist())) <= found.keys()
    np.testing.assert_allclose(list(found.values()), [true[pair] for pair in found], atol=0.1)
    assert max(found.values()) <= 80


def test_land_is_as_near_as_its_edge_and_at_no_distance_from_inside(read):
    town = maps.Map()
    for north in (0, 1040, 1500):
        town.road([(0, north), (100, north)])
    corners = [(-1000, -1000), (1000, -1000), (1000, 1000), (-1000, 1000), (-1000, -1000)]
    town.way(corners, landuse="industrial")
    city = read(town)
    by_way = {city.way_ids[2 * piece]: metres for (piece, _), metres in linked(city, 100).items()}
    assert by_way == pytest.approx({1: 0, 2: 40}, abs=2)
    assert context_nodes(city, False)["text"].to_list() == ["industrial area"]


@given(st.integers(0, 40))
def test_a_sample_has_k_links_or_all_and_is_part_of_any_larger_one(helsinki, samples):
    city = replace(helsinki, land=helsinki.land.clear(), pois=helsinki.pois.head(60))
    every, larger, sample = (linked(city, 150, 50, k) for k in (10**6, samples + 3, samples))
    counts = [np.bincount([p for p, _ in pairs], minlength=len(city)) for pairs in (every, sample)]
    assert sample.items() <= larger.items()
    np.testing.assert_array_equal(counts[1], np.minimum(counts[0], samples))


def test_chances_fall_with_distance(read):
    town = maps.Map()
    for east in range(0, 400_000, 1000):
        town.road([(east, 0), (east + 100, 0)])
        town.node((east + 50, 10), amenity="cafe")
        town.node((east + 50, 60), amenity="cafe")
    near = np.mean([metres < 30 for metres in linked(read(town), 100, 50, 1).values()])
    assert near == pytest.approx(1 / (1 + np.exp(-1)), abs=0.06)


def test_a_sample_does_not_depend_on_the_order_of_the_pois(helsinki):
    def sample(city):
        lon = context_nodes(city, False)["lon"].to_numpy()
        return {(piece, lon[node]) for piece, node in linked(city, 60, 50, 4)}

    assert sample(helsinki) == sample(replace(helsinki, pois=helsinki.pois.reverse()))


@pytest.mark.parametrize(
    ("names", "first"), [(False, "fast food"), (True, "fast food: Bifanas do Zé")]
)
def test_texts(town, names, first):
    pois = town.pois.head(4).with_columns(
        name=pl.Series(["Bifanas do Zé", None, "Escola", None]),
        category=pl.Series(["fast_food", "bank", None, None]),
    )
    texts = context_nodes(replace(town, pois=pois), names)["text"].to_list()
    assert texts == [first, "bank", "Escola", "place"]
