"""Drives along straight lines, laid out in metres on the maps of `tests.maps`."""

import numpy as np

from tests.maps import grid
from waylore.city import read_city


def drive(*corners, speed_mps=10, every_s=15, start_s=0):
    """Rows of east, north and seconds, as `tests.journeys.as_trips` takes them."""
    corners = np.array(corners, float)
    corner_s = np.append(0, np.cumsum(np.hypot(*np.diff(corners, axis=0).T))) / speed_mps
    seconds = np.append(np.arange(0, corner_s[-1], every_s), corner_s[-1])
    places = (np.interp(seconds, corner_s, axis) for axis in corners.T)
    return np.column_stack([*places, start_s + seconds])


def read_town(folder, town=None):
    """A map as a city; unless one is given, 4 km by 2 km of streets that are 200 m apart."""
    return read_city((town or grid(21, 11, 200)).write(folder / "town.osm.pbf"))
