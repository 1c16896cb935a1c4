import numpy as np
import pytest
import shapely
from sklearn.metrics import f1_score

from tests import maps
from waylore.roads.graph import road_graph, segment_table
from waylore.roads.labels import (
    BLOCK_M,
    CLASSES,
    NO_CLASS,
    class_split,
    folds,
    is_street,
    macro_f1,
    scored_pieces,
    tagged_classes,
)


def test_neighbours_are_the_pieces_that_share_a_junction(helsinki):
    graph = road_graph(helsinki)
    touching = (graph.ends[:, None, :, None] == graph.ends[None, :, None, :]).any(axis=(2, 3))
    np.fill_diagonal(touching, False)
    np.testing.assert_array_equal(graph.edges, np.nonzero(touching))


def test_classes(read):
    tags = [
        "trunk_link",
        "primary",
        "secondary_link",
        "tertiary",
        "living_street",
        "road",
        "service",
        "track",
    ]
    town = maps.Map()
    for row, tag in enumerate(tags):
        town.road([(0, 50 * row), (100, 50 * row)], highway=tag)
    city = read(town)
    order = np.argsort(city.pieces["way_id"].to_numpy())
    assert CLASSES == ("motorway", "primary", "secondary", "tertiary", "local")
    assert tagged_classes(city)[order].tolist() == [0, 1, 2, 3, 4, *[NO_CLASS] * 3]
    assert is_street(city)[order].tolist() == [True] * 6 + [False] * 2


def test_a_driveway_adds_no_scored_piece(read):
    town = maps.Map()
    town.road([(0, 0), (30, 0), (100, 0), (150, 0)])
    town.road([(30, 0), (30, 40)], highway="service")
    town.road([(100, 0), (100, 40)])
    city = read(town)
    lengths_m = city.network.length_m[2 * scored_pieces(city)]
    assert sorted(lengths_m) == pytest.approx([40, 50, 70], abs=0.1)


@pytest.mark.parametrize("kind", ["random", "blocks"])
def test_splits_share_no_piece_and_blocks_stay_whole(read, kind):
    city = read(maps.grid(25, 25, 250))
    graph, pieces = road_graph(city), np.arange(len(city.pieces))
    parts = class_split(city, kind, seed=0)
    np.testing.assert_array_equal(np.sort(np.concatenate(parts)), pieces)
    assert [len(part) / graph.size for part in parts] == pytest.approx([0.7, 0.2, 0.1], abs=0.03)
    block = graph.east_m // BLOCK_M + 1j * (graph.north_m // BLOCK_M)
    assigned = set(zip(block, folds(city, pieces, kind), strict=True))
    assert (len(assigned) == len(set(block))) == (kind == "blocks")


def test_macro_f1_is_scikit_learns():
    actual, predicted = np.random.default_rng(0).integers([[1], [0]], 5, (2, 200))
    assert macro_f1(actual, predicted) == pytest.approx(
        f1_score(actual, predicted, average="macro")
    )


def test_a_segments_line_runs_its_own_way(helsinki):
    pieces = np.arange(5, 500, 7)
    table = segment_table(helsinki, pieces, helsinki.pieces.select("name")[pieces])
    segments = np.flatnonzero(np.isin(helsinki.network.segment_id, table["segment_id"]))
    lines = shapely.from_wkb(table["geometry"].to_numpy())
    for end, vertex in zip((0, -1), helsinki.end_vertices, strict=True):
        found = shapely.get_x(shapely.get_point(lines, end))
        np.testing.assert_array_equal(found, helsinki.network.lon[vertex[segments]])
    assert table["name"].equals(helsinki.pieces["name"][segments >> 1])
