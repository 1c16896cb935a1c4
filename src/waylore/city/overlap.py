"""The check that trips and a map are of the same place."""

from waylore._core.arrays import Floats
from waylore._core.geometry import Box
from waylore.city.model import City
from waylore.errors import InputError
from waylore.trips.model import Trips

REACH_M = 500
"""A fix this near to the map may still be on one of its roads."""
_BATCH = 100_000


def check_overlap(trips: Trips, city: City) -> None:
    """Raise an `InputError` if all the fixes lie outside the city's box."""
    if len(trips.lon) and not overlaps(trips, city):
        raise outside_error(trips, city.box)


def overlaps(trips: Trips, city: City) -> bool:
    """Whether any fix lies in the city's box."""
    return _any_in(city.box, trips.lon, trips.lat)


def outside_error(around: Trips | Box, map_box: Box) -> InputError:
    """The error for trips, or a box, with no road near."""
    if isinstance(around, Box):
        return InputError(f"The map ({map_box}) has no roads in the box ({around}).")
    advice = "Use a map of the place where the trips were made."
    if not _any_in(map_box, around.lon, around.lat) and _any_in(map_box, around.lat, around.lon):
        advice = "They would fit with longitude and latitude swapped: check those two columns."
    return InputError(
        "The trips lie outside the map, or far from all its roads.\n"
        f"  trips: {around.box}\n  map:   {map_box}\n{advice}"
    )


def _any_in(box: Box, lon: Floats, lat: Floats) -> bool:
    near = box.grown(REACH_M)
    batches = (slice(start, start + _BATCH) for start in range(0, len(lon), _BATCH))
    return any(near.holds(lon[batch], lat[batch]).any() for batch in batches)
