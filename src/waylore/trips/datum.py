"""The shifted coordinates of Chinese maps and devices, to and from WGS84."""

import numpy as np

from waylore._core.arrays import Floats
from waylore._core.geometry import Box
from waylore.errors import InputError

DATUMS = ("wgs84", "gcj02", "bd09")

CHINA = Box(72.004, 0.8293, 137.8347, 55.8271)
"""GCJ-02 is the same as WGS84 outside this box."""

_KRASOVSKY_RADIUS_M = 6_378_245.0
_KRASOVSKY_ECCENTRICITY_SQUARED = 0.006693421622965943
_BAIDU_FREQUENCY = np.pi * 3000 / 180


def from_wgs84(lon: Floats, lat: Floats, datum: str) -> tuple[Floats, Floats]:
    """WGS84 positions as `datum` gives them."""
    if datum not in DATUMS:
        raise InputError(f"--datum must be one of {', '.join(DATUMS)}, not {datum!r}.")
    if datum == "wgs84":
        return lon, lat
    east, north = _gcj02_shift(lon, lat)
    inside = CHINA.holds(lon, lat)
    lon, lat = lon + east * inside, lat + north * inside
    return _baidu(lon, lat) if datum == "bd09" else (lon, lat)


def to_wgs84(lon: Floats, lat: Floats, datum: str) -> tuple[Floats, Floats]:
    """Positions given in `datum` as WGS84, to about a centimetre."""
    if datum == "wgs84":
        return lon, lat
    # The shifts have no closed inverse, but change so slowly that each round gains two digits.
    true_lon, true_lat = lon, lat
    for _ in range(4):
        shifted_lon, shifted_lat = from_wgs84(true_lon, true_lat, datum)
        true_lon, true_lat = true_lon + (lon - shifted_lon), true_lat + (lat - shifted_lat)
    return true_lon, true_lat


def _gcj02_shift(lon: Floats, lat: Floats) -> tuple[Floats, Floats]:
    """Degrees east and north: a polynomial and waves in metres, on the Krasovsky ellipsoid."""
    x, y = lon - 105, lat - 35
    shared = 0.1 * x * y + _waves(x, {1 / 6: 20, 1 / 2: 20})
    root = np.sqrt(np.abs(x))
    east_m = 300 + x + 2 * y + 0.1 * x * x + 0.1 * root + shared
    east_m += _waves(x, {1: 20, 3: 40, 12: 150, 30: 300})
    north_m = -100 + 2 * x + 3 * y + 0.2 * y * y + 0.2 * root + shared
    north_m += _waves(y, {1: 20, 3: 40, 12: 160, 30: 320})
    phi = np.radians(lat)
    squeeze = 1 - _KRASOVSKY_ECCENTRICITY_SQUARED * np.sin(phi) ** 2
    parallel_m = _KRASOVSKY_RADIUS_M / np.sqrt(squeeze) * np.cos(phi)
    meridian_m = _KRASOVSKY_RADIUS_M * (1 - _KRASOVSKY_ECCENTRICITY_SQUARED) / squeeze**1.5
    return np.degrees(east_m / parallel_m), np.degrees(north_m / meridian_m)


def _waves(degrees: Floats, height_by_half_period: dict[float, float]) -> Floats:
    waves = (h * np.sin(np.pi * degrees / half) for half, h in height_by_half_period.items())
    return np.asarray(sum(waves) * 2 / 3)


def _baidu(lon: Floats, lat: Floats) -> tuple[Floats, Floats]:
    """GCJ-02 to BD-09: a ripple in polar coordinates, then a fixed shift."""
    radius = np.hypot(lon, lat) + 2e-5 * np.sin(lat * _BAIDU_FREQUENCY)
    angle = np.arctan2(lat, lon) + 3e-6 * np.cos(lon * _BAIDU_FREQUENCY)
    return radius * np.cos(angle) + 0.0065, radius * np.sin(angle) + 0.006
