"""Public data: the Porto taxi trips, and the OpenStreetMap extract that covers some trips."""

from waylore.datasets.geofabrik import download_map
from waylore.datasets.porto import download_porto

__all__ = ["download_map", "download_porto"]
