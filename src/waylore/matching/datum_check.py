"""Noticing tracks that are in a Chinese datum while the map is in WGS84."""

import numpy as np

from waylore._core.arrays import Floats
from waylore.city import City
from waylore.city.grid import nearest_roads
from waylore.errors import InputError
from waylore.matching.costs import COSTS
from waylore.trips import Trips
from waylore.trips.datum import CHINA, to_wgs84

_SAMPLE = 2000
_ON_ROAD_M = 15.0
_FEWEST_PLACES = 20


def check_datum(trips: Trips, city: City) -> None:
    """Stop if another datum puts far more fixes on roads. Matching would invent routes nearby."""
    sample = slice(None, None, max(len(trips.lon) // _SAMPLE, 1))
    lon, lat = trips.lon[sample], trips.lat[sample]
    if not CHINA.holds(lon, lat).any():
        return
    # One fix to a place: a vehicle parked beside the wrong road is no evidence.
    _, distinct = np.unique(np.round(np.column_stack([lon, lat]) * 2000), axis=0, return_index=True)
    if len(distinct) < _FEWEST_PLACES:
        return
    lon, lat = lon[distinct], lat[distinct]
    as_given = _on_road(city, lon, lat)
    shares = {name: _on_road(city, *to_wgs84(lon, lat, name)) for name in ("gcj02", "bd09")}
    best = max(shares, key=shares.__getitem__)
    if (
        shares[best] > 0.6
        and 1 - shares[best] < 0.5 * (1 - as_given)
        and shares[best] > as_given + 0.2
    ):
        raise InputError(
            f"{as_given:.0%} of the fixes lie on a road as given, but {shares[best]:.0%} do if "
            f"they are read as {best}. Pass --datum {best}."
        )


def _on_road(city: City, lon: Floats, lat: Floats) -> float:
    nearest = nearest_roads(city, lon, lat, COSTS[city.profile].radius_m)
    return float(np.mean(nearest.distance_m < _ON_ROAD_M))
