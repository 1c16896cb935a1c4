"""Maps to `City`."""

from waylore.city.model import ATTRIBUTION, ROAD_CLASSES, Access, City, Network, Profile

__all__ = ["ATTRIBUTION", "ROAD_CLASSES", "Access", "City", "Network", "Profile"]
