"""A map as a caller may give it: a `City`, or the path of a file."""

from typing import TypeAlias

from waylore._io.files import PathLike
from waylore.city import City, read_city

Map: TypeAlias = City | PathLike


def as_city(given: Map) -> City:
    """The city itself, or the whole of a file's roads for cars."""
    return given if isinstance(given, City) else read_city(given)
