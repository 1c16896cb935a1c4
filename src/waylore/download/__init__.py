"""Public data: the Porto taxi trips, and the OpenStreetMap extract that covers some trips."""

from waylore.download.geofabrik import download_map
from waylore.download.porto import download_porto

__all__ = ["download_map", "download_porto"]
