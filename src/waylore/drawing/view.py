"""The square of the world that a picture shows."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats
from waylore._core.geometry import EARTH_RADIUS_M, METRES_PER_DEGREE, mercator
from waylore.errors import InputError

MIN_SIZE_PX, MAX_SIZE_PX = 128, 4096


class View(NamedTuple):
    """North is up. The corner and the pixel are in Mercator units."""

    west: float
    north: float
    pixel: float
    size_px: int

    @classmethod
    def around(
        cls,
        lon: Floats,
        lat: Floats,
        *,
        margin: float = 0.1,
        least_width_m: float = 400,
        size_px: int = 768,
    ) -> "View":
        """Centred on the points' box, with a share `margin` of the picture free on each side."""
        if not MIN_SIZE_PX <= size_px <= MAX_SIZE_PX:
            raise InputError(
                f"A picture is {MIN_SIZE_PX} to {MAX_SIZE_PX} pixels wide, not {size_px}."
            )
        known = np.isfinite(lon) & np.isfinite(lat)
        if not known.any():
            raise InputError("A picture needs at least one position to show.")
        x, y = mercator(lon[known], lat[known])
        middle_x, middle_y = (x.min() + x.max()) / 2, (y.min() + y.max()) / 2
        least = max(least_width_m, 10) * np.cosh(middle_y / EARTH_RADIUS_M)
        width = max(max(np.ptp(x), np.ptp(y)) / (1 - 2 * margin), least)
        west, north = middle_x - width / 2, middle_y + width / 2
        return cls(float(west), float(north), float(width / size_px), size_px)

    @property
    def pixel_m(self) -> float:
        """The ground under a pixel, in the middle."""
        middle_y = self.north - self.pixel * self.size_px / 2
        return float(self.pixel / np.cosh(middle_y / EARTH_RADIUS_M))

    @property
    def width_m(self) -> float:
        return self.pixel_m * self.size_px

    def pixels(self, lon: Floats, lat: Floats) -> tuple[Floats, Floats]:
        """Right of the left edge, and down from the top."""
        return self.placed(*mercator(lon, lat))

    def degrees(self, right_px: Floats, down_px: Floats) -> tuple[Floats, Floats]:
        """The reverse of `pixels`."""
        y = (self.north - down_px * self.pixel) / EARTH_RADIUS_M
        lon = (self.west + right_px * self.pixel) / METRES_PER_DEGREE
        return lon, np.degrees(np.arctan(np.sinh(y)))

    def placed(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """The same for Mercator coordinates."""
        return (x - self.west) / self.pixel, (self.north - y) / self.pixel
