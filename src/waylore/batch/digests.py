"""Digests that tell whether two runs, or two machines, would do the same work."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl

from waylore._core.arrays import Array
from waylore.city import City
from waylore.trips import Trips


@functools.cache
def code_digest() -> str:
    """Of Waylore's source, which may change between two installs of one version number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix)
    return _digest(file.read_text(encoding="utf-8") for file in files)


def city_digest(city: City | None) -> str:
    """Of a map as it was cropped."""
    if city is None:
        return ""
    return _digest([city.fingerprint, city.profile, *city.network, city.pois])


def trips_digest(trips: Trips) -> str:
    """Of all that a task may see of some trips, and all that is handed back."""
    columns = trips.offsets, trips.lon, trips.lat, trips.time, trips.departure
    return _digest([repr([trips.timezone, trips.simulated]), trips.table, *columns])


def _digest(parts: Iterable[str | Array | pl.DataFrame]) -> str:
    whole = hashlib.sha256()
    for part in parts:
        if isinstance(part, pl.DataFrame):
            part = repr(part.schema) + part.write_csv()
        content = part.encode() if isinstance(part, str) else np.ascontiguousarray(part).data
        whole.update(hashlib.sha256(content).digest())
    return whole.hexdigest()
