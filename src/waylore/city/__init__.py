"""The road network and its surroundings, read from OpenStreetMap or from a vector layer."""

from waylore.city.cropping import roads_only
from waylore.city.model import ROAD_CLASSES, Access, City, MapSource, Network, Profile, SegmentFlag
from waylore.city.reading import check_overlap, covering, read_city, within_reach

__all__ = [
    "ROAD_CLASSES",
    "Access",
    "City",
    "MapSource",
    "Network",
    "Profile",
    "SegmentFlag",
    "check_overlap",
    "covering",
    "read_city",
    "roads_only",
    "within_reach",
]
