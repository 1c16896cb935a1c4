import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from tests.maps import degrees, grid
from waylore.city import Access, read_city
from waylore.city.routes import locate
from waylore.routing.router import build_router, fastest_routes


def test_route_costs_equal_those_of_dijkstra(tmp_path):
    city, random = (
        read_city(grid(9, 9, 700, one_way=True).write(tmp_path / "m.pbf")),
        np.random.default_rng(0),
    )
    graph = (router := build_router(city, random.uniform(30, 200, len(city)))).graph
    links = csr_array(
        (graph.links["cost"], graph.links["segment"], graph.first_link), (len(city),) * 2
    )
    one_way = np.flatnonzero(
        (city.network.access == Access.OPEN)
        & (city.network.access[np.arange(len(city)) ^ 1] != Access.OPEN)
    )
    start, end = random.permutation(one_way)[:80].reshape(2, -1)
    routes = fastest_routes(
        router, *(locate(city, ends, np.full(40, 350.0)) for ends in (start, end))
    )
    for route, true in enumerate(dijkstra(links, indices=start)[np.arange(40), end]):
        path = routes.take(np.array([route])).segment
        assert (path[0], path[-1]) == (start[route], end[route])
        assert links[path[:-1], path[1:]].sum() == pytest.approx(true, rel=1e-5)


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
