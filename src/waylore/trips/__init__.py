"""`Trips`, and reading them from files and frames."""

from waylore.trips.model import Reading, Trips
from waylore.trips.sources import read_trips

__all__ = ["Reading", "Trips", "read_trips"]
