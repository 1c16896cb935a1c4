"""Files and frames to `Trips`."""

from waylore.trips.model import Reading, Trips
from waylore.trips.reader import read_trips

__all__ = ["Reading", "Trips", "read_trips"]
