"""Maps to `City`."""

from waylore.city.model import ROAD_CLASSES, Access, City, Network, Profile
from waylore.city.overlap import check_overlap
from waylore.city.reading import read_city

__all__ = [
    "ROAD_CLASSES",
    "Access",
    "City",
    "Network",
    "Profile",
    "check_overlap",
    "read_city",
]
