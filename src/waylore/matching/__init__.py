"""Map matching with a hidden Markov model: trips and a city to `MatchedTrips`."""

from waylore.matching.costs import RoutePreferences
from waylore.matching.matched_trips import MatchedTrips
from waylore.matching.matcher import match_trips
from waylore.matching.preprocessing import FIX_STATUSES, MATCHED, OFF_ROAD, OUTLIER

__all__ = [
    "FIX_STATUSES",
    "MATCHED",
    "OFF_ROAD",
    "OUTLIER",
    "MatchedTrips",
    "RoutePreferences",
    "match_trips",
]
