"""The search beside plain Dijkstra."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from tests.maps import grid
from tests.matching.test_viterbi import read
from waylore.city.spatial_index import MercatorPoint
from waylore.matching.search import (
    BUFFER_FULL,
    GOAL,
    START,
    SearchTarget,
    build_graph,
    find_paths,
    new_search,
    trace_back,
)
from waylore.routing.graph import list_turns


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return read(grid(7, 7, 150), tmp_path_factory.mktemp("town"))


def search_between(graph, search, sources, target):
    """From the ends of some segments to the end of another, with a heuristic that is a bound."""
    starts, goals, node = np.zeros(len(sources), START), np.zeros(1, GOAL), graph.nodes[target]
    starts["segment"], starts["offset_m"] = sources, graph.nodes["length_m"][sources]
    goals["segment"], goals["offset_m"], goals["cost"] = target, node["length_m"], 1e5
    end = MercatorPoint(float(node["x"]), float(node["y"]), 0.6)
    aim = SearchTarget(end, 1.0, 0.0, 0.0, np.inf, (end, end), np.inf)
    return find_paths(graph, search, starts, goals, aim, 0), goals[0]


@given(st.integers(0, 2**32), st.integers(1, 4))
def test_the_cheapest_path_from_any_start_is_found(town, seed, sources):
    random, turns = np.random.default_rng(seed), list_turns(town)
    per_m, turn_m = random.uniform(1, 3, len(town)), random.uniform(0, 200, len(turns.source))
    target, *starts = random.choice(len(town), sources + 1, replace=False)
    graph, search = build_graph(town, per_m, turn_m, 0.0), new_search(len(town), 5000)
    _, goal = search_between(graph, search, starts, target)

    costs = (per_m * town.network.length_m)[turns.target] + turn_m
    matrix = csr_array((costs, (turns.source.astype(np.int32), turns.target.astype(np.int32))))
    assert goal["cost"] == pytest.approx(dijkstra(matrix, indices=starts)[:, target].min(), abs=0.1)
    between = np.empty(len(town), np.int32)
    path = [*between[: trace_back(search.steps, goal["step"], between)][::-1], target]
    assert np.array_equal(town.network.target[path[:-1]], town.network.source[path[1:]])


def test_a_full_buffer_is_reported_and_leaves_the_memory_clean(town):
    graph = build_graph(town, np.ones(len(town)), np.zeros(len(list_turns(town).source)), 0.0)
    search = new_search(len(town), 12)
    assert search_between(graph, search, [0], len(town) - 1)[0] == BUFFER_FULL
    assert np.all(np.isinf(search.labels["cost"]) & (search.labels["goal"] == -1))
    assert np.all(search.buckets == -1)
