"""Whose map a page is drawn from."""

import numpy as np

from waylore.city import City
from waylore.city.pieces import _piece_ids
from waylore.city.prepared import UNITS_PER_DEGREE
from waylore.tables import ATTRIBUTION

OWN_LAYER = "from the user's own road layer"
_TRIED_PIECES = 16


def map_credit(city: City) -> str:
    """What follows the words "Map data".

    A line layer has no node ids, so its segment ids are made from coordinates. An extract's never
    are, and that tells the two apart however the city was read or cropped.
    """
    network, count = city.network, min(len(city.pieces), _TRIED_PIECES)
    ends = city.end_vertices[0][: 2 * count].reshape(-1, 2)
    x, y = (
        np.rint(axis[ends] * UNITS_PER_DEGREE).astype(np.int64)
        for axis in (network.lon, network.lat)
    )
    ids = _piece_ids(city.way_ids[: 2 * count : 2], (x << 32) + y)
    return OWN_LAYER if (2 * ids == network.segment_id[: 2 * count : 2]).any() else ATTRIBUTION
