"""Distances, bearings, bounding boxes and projections on a spherical Earth."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Bools, Floats

EARTH_RADIUS_M = 6_371_008.8
METRES_PER_DEGREE = EARTH_RADIUS_M * np.pi / 180


def distance_m(lon1: Floats, lat1: Floats, lon2: Floats, lat2: Floats) -> Floats:
    """Great-circle distances between pairs of points."""
    phi1, phi2 = np.radians(lat1), np.radians(lat2)
    across = np.cos(phi1) * np.cos(phi2) * np.sin(np.radians(lon2 - lon1) / 2) ** 2
    chord = np.sqrt(np.minimum(np.sin((phi2 - phi1) / 2) ** 2 + across, 1))
    metres: Floats = 2 * EARTH_RADIUS_M * np.arcsin(chord)
    return metres


def bearing_rad(lon1: Floats, lat1: Floats, lon2: Floats, lat2: Floats) -> Floats:
    """Directions from the first points to nearby second ones, clockwise from north."""
    bearing: Floats = np.arctan2((lon2 - lon1) * np.cos(np.radians(lat1)), lat2 - lat1)
    return bearing


def turn_rad(before: Floats, after: Floats) -> Floats:
    """The change between two bearings, from -pi to pi; right is positive."""
    turn: Floats = (after - before + np.pi) % (2 * np.pi) - np.pi
    return turn


def mercator(lon: Floats, lat: Floats) -> tuple[Floats, Floats]:
    """Mercator coordinates, in which one unit is cos(latitude) metres.

    They keep angles and need no origin, so a result cannot depend on how a map was cropped.
    """
    y = np.arcsinh(np.tan(np.radians(np.minimum(np.maximum(lat, -89), 89))))
    return lon * METRES_PER_DEGREE, y * EARTH_RADIUS_M


class LocalProjection(NamedTuple):
    """An equirectangular projection: metres east and north of an origin, within one region."""

    lon: float
    lat: float

    @classmethod
    def around(cls, lon: Floats, lat: Floats) -> "LocalProjection":
        return cls(float(np.median(lon)), float(np.median(lat)))

    def to_metres(self, lon: Floats, lat: Floats) -> tuple[Floats, Floats]:
        east = (lon - self.lon) * METRES_PER_DEGREE * np.cos(np.radians(self.lat))
        return east, (lat - self.lat) * METRES_PER_DEGREE

    def to_degrees(self, east: Floats, north: Floats) -> tuple[Floats, Floats]:
        lon = self.lon + east / (METRES_PER_DEGREE * np.cos(np.radians(self.lat)))
        return lon, self.lat + north / METRES_PER_DEGREE


class Box(NamedTuple):
    """A bounding box in longitude and latitude."""

    west: float
    south: float
    east: float
    north: float

    @classmethod
    def of(cls, lon: Floats, lat: Floats) -> "Box":
        return cls(float(lon.min()), float(lat.min()), float(lon.max()), float(lat.max()))

    def grown(self, margin_m: float) -> "Box":
        north = margin_m / METRES_PER_DEGREE
        east = north / np.cos(np.radians(min(max(-self.south, self.north), 89)))
        return Box(self.west - east, self.south - north, self.east + east, self.north + north)

    def holds(self, lon: Floats, lat: Floats) -> Bools:
        return (lon >= self.west) & (lon <= self.east) & (lat >= self.south) & (lat <= self.north)

    def __str__(self) -> str:
        return f"lon {self.west:.4f} to {self.east:.4f}, lat {self.south:.4f} to {self.north:.4f}"


def looks_swapped(lon: Floats, lat: Floats, box: Box) -> bool:
    """Whether some point is outside the box, but inside with longitude and latitude swapped."""
    return bool((~box.holds(lon, lat) & box.holds(lat, lon)).any())


def wkb_type(head: bytes) -> int:
    """The type of a shape from its first five bytes: 1 is Point, and so on, whatever its axes."""
    return (int.from_bytes(head[1:5], "big" if head[:1] == b"\0" else "little") & 0xFFFF) % 1000
