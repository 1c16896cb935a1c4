"""Trips and a city to `MatchedTrips`."""

from waylore.matching.matcher import match_trips
from waylore.matching.result import MatchedTrips
from waylore.matching.track import FIX_STATUSES, MATCHED, OFF_ROAD, OUTLIER

__all__ = [
    "FIX_STATUSES",
    "MATCHED",
    "OFF_ROAD",
    "OUTLIER",
    "MatchedTrips",
    "match_trips",
]
