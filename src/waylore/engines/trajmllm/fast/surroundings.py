"""What lies along each piece of road, worked out once for a city."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Ints
from waylore.city import City
from waylore.city.spatial_index import nearest_roads
from waylore.drawing.labels import LANDMARKS, poi_ranks

_BESIDE_M = 50.0


class PlacesByPiece(NamedTuple):
    """Each point of interest belongs to the nearest piece."""

    count: Ints  # type: ignore[assignment]
    landmark: Ints
    """The category of the most telling one, as a place in `LANDMARKS`; beyond them if none."""


def places_by_piece(city: City) -> PlacesByPiece:
    """Cache it with `city.derived`."""
    lon, lat = (city.pois[axis].to_numpy() for axis in ("lon", "lat"))
    piece = nearest_roads(city, lon, lat, _BESIDE_M).piece
    landmark = np.full(len(city.pieces), len(LANDMARKS))
    np.minimum.at(landmark, piece[piece >= 0], city.derived(poi_ranks)[piece >= 0])
    return PlacesByPiece(np.bincount(piece[piece >= 0], minlength=len(landmark)), landmark)
