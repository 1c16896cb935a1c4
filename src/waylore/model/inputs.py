"""Whatever a Python caller passes for trips or a map."""

import os
from collections.abc import Sequence

import numpy as np
import polars as pl

from waylore._core.geometry import METRES_PER_DEGREE
from waylore._core.options import check_count
from waylore._core.processes import refuse_if_forked
from waylore._io.files import PathLike
from waylore.city import City, Profile, check_overlap, read_city
from waylore.matching import MatchedTrips
from waylore.matching.matcher import check_datum
from waylore.tasks import Dataset
from waylore.trips import Trips, read_trips
from waylore.trips.plain import plain_trip

_BEYOND_M = 2_000.0


def as_trips(trips: object, *, cut: bool = True) -> Trips | MatchedTrips:
    """Trips as they are, or read from a file or frame."""
    refuse_if_forked()
    if isinstance(trips, Trips | MatchedTrips):
        return trips
    return plain_trip(trips) or read_trips(trips, cut=cut)


def paths_among(*given: object) -> list[PathLike]:
    """The files, folders and patterns among a caller's arguments."""
    each = (
        one for value in given for one in (value if isinstance(value, list | tuple) else [value])
    )
    return [one for one in each if isinstance(one, str | os.PathLike)]


def as_dataset(
    trips: object,
    city: City | PathLike | None,
    jobs: int | None = None,
    *,
    profile: Profile = "car",
    also_around: Sequence[Trips | MatchedTrips] = (),
    for_pictures: bool = False,
) -> Dataset:
    """Read what needs reading, and check that the trips belong on the map."""
    check_count("jobs", jobs, 1)
    given = as_trips(trips)
    if isinstance(given, MatchedTrips) and (city is None or city is given.city):
        return Dataset(given, jobs=jobs)
    if city is not None and not isinstance(city, City):
        around = Trips.join([_raw(part) for part in (given, *also_around)])
        city = read_city(
            city, around=with_surroundings(around) if for_pictures else around, profile=profile
        )
    if city is not None:
        check_overlap(_raw(given), city)
        check_datum(_raw(given), city)
    return Dataset(_raw(given), city, jobs)


def with_surroundings(trips: Trips) -> Trips:
    """What to read a map around, for it to fill every picture of these trips.

    A map that ended inside a picture would reveal other trips, or a trip's hidden end. So each
    trip gains a planned route across the square that its pictures lie in, and a map is read far
    enough to each side of a planned route to hold that square.
    """
    starts = trips.offsets[:-1][trips.fix_counts > 0]
    if not len(starts):
        return trips
    low, high = (
        np.column_stack([pick.reduceat(axis, starts) for axis in (trips.lon, trips.lat)])
        for pick in (np.minimum, np.maximum)
    )
    middle = (low + high) / 2
    degree_m = METRES_PER_DEGREE * np.cos(np.radians(middle[:, 1:].clip(-85, 85))) ** [1, 0]
    half = (((high - low) * degree_m).max(axis=1, keepdims=True) * 0.7 + _BEYOND_M) / degree_m
    corners = np.stack([middle - half, middle + half], axis=1).reshape(-1, 2)
    lon, lat = corners.clip([-180, -90], [180, 90]).T
    table, unknown = pl.DataFrame({"trip_id": starts}), np.full(len(lon), np.nan)
    diagonals = Trips(table, 2 * np.arange(len(starts) + 1), lon, lat, unknown, unknown[::2])
    return Trips.join([trips, diagonals])


def _raw(trips: Trips | MatchedTrips) -> Trips:
    return trips.trips if isinstance(trips, MatchedTrips) else trips
