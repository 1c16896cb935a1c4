"""A map file to a `City`."""

from pathlib import Path

from waylore.city.area import Area
from waylore.city.model import City, Profile
from waylore.geometry import Box
from waylore.storage import PathLike, file_digest
from waylore.trips.model import Trips


def read_city(
    path: PathLike, *, around: Trips | Box | None = None, profile: Profile = "car"
) -> City:
    """Read an OpenStreetMap extract."""
    from waylore.city.osm import prepare_osm

    area = Area.everywhere()
    if around is not None:
        area = Area.of_box(around) if isinstance(around, Box) else Area.of_trips(around)
    return prepare_osm(Path(path), area, profile).crop(area, profile, file_digest(Path(path)))
