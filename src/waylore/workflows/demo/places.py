"""Spots on a city's roads where a simulated trip can start or end."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from waylore._core.arrays import Bools, Floats
from waylore._core.geometry import LocalProjection
from waylore.city import ROAD_CLASSES, City
from waylore.city.routes import locate
from waylore.errors import InputError
from waylore.routing.router import build_router

_COUNT = 2_000
_WALK_M = 80
"""How far from the kerb a POI still draws trips."""
_KERB_SHARE = {"motorway": 0.01, "service": 0.1, "path": 0.1}


class Places(NamedTuple):
    """Each can be reached from every other."""

    lon: Floats
    lat: Floats
    xy_m: Floats
    """[places, 2]"""
    appeal: Floats
    """Greater among many POIs; it sums to one."""


def scatter_places(city: City, random: np.random.Generator) -> Places:
    """Places spread along the roads where one could stop."""
    network = city.network
    kerb = np.array([_KERB_SHARE.get(name, 1) for name in ROAD_CLASSES])[network.road_class]
    kerb[np.repeat(city.pieces["tunnel"].to_numpy(), 2)] = 0
    weight = network.length_m * kerb * _well_connected(city)
    if np.count_nonzero(weight) < 2:
        raise InputError("Trips cannot be simulated on this map: no road leads out and back.")
    segment = random.choice(len(city), _COUNT, p=weight / weight.sum())
    lon, lat = locate(city, segment, network.length_m[segment] * random.uniform(0.1, 0.9, _COUNT))
    frame = LocalProjection.around(lon, lat)
    xy_m = np.column_stack(frame.to_metres(lon, lat))
    pois = frame.to_metres(city.pois["lon"].to_numpy(), city.pois["lat"].to_numpy())
    appeal = 1 + KDTree(np.column_stack(pois)).query_ball_point(xy_m, _WALK_M, return_length=True)
    return Places(lon, lat, xy_m, appeal / appeal.sum())


def _well_connected(city: City) -> Bools:
    """The largest set of segments that all lead to each other; a map's edge cuts others off."""
    graph = build_router(city).graph
    links = (np.ones(len(graph.links)), graph.links["segment"].copy(), graph.first_link)
    component = connected_components(csr_array(links, (len(city),) * 2), connection="strong")[1]
    return np.asarray(component == np.bincount(component).argmax())
