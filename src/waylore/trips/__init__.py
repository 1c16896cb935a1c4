"""Files and frames to `Trips`."""

from waylore.trips.model import Reading, Trips

__all__ = ["Reading", "Trips"]
