"""The road network and its surroundings, read from OpenStreetMap or from a vector layer."""

from waylore.city.model import ROAD_CLASSES, Access, City, Network, Profile
from waylore.city.reading import check_overlap, read_city

__all__ = ["ROAD_CLASSES", "Access", "City", "Network", "Profile", "check_overlap", "read_city"]
