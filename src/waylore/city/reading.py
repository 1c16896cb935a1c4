"""A map file to a `City`."""

from pathlib import Path
from typing import get_args

import numpy as np

from waylore._core.geometry import Box
from waylore._io.files import PathLike, as_path
from waylore._io.limits import STRAIGHT_M, STRAIGHT_ROADS
from waylore.city import cache
from waylore.city.area import ROUNDING_CELLS, Area
from waylore.city.model import City, Profile
from waylore.city.overlap import outside_error, overlaps
from waylore.city.prepared import Prepared
from waylore.errors import InputError
from waylore.trips.model import Trips

OSM_SUFFIXES = (".pbf", ".osm", ".xml", ".gz", ".bz2")
LAYER_SUFFIXES = (".gpkg", ".geojson", ".json", ".shp", ".zip", ".parquet", ".geoparquet")
_SHAPEFILE_PARTS = (".dbf", ".prj", ".cpg", ".DBF", ".PRJ", ".CPG")

WHOLE_BELOW_BYTES = 8 << 20
"""An extract this small is prepared whole, once, for every area that is ever asked of it."""


def read_city(
    path: PathLike,
    *,
    around: Trips | Box | None = None,
    profile: Profile = "car",
    pois: PathLike | None = None,
) -> City:
    """Read the roads that a profile can use from an OpenStreetMap extract or a layer of lines.

    `around` keeps only what some trips may have passed, or what reaches into a box (west, south,
    east, north). `pois` is a layer of points or areas to add to the map's own.
    """
    if profile not in get_args(Profile):
        raise InputError(f"The profile is {profile!r}; it must be car, bike or foot.")
    if around is not None and not isinstance(around, Trips):
        try:
            around = Box(*map(float, around))
        except (TypeError, ValueError) as error:
            raise InputError("`around` takes Trips, or (west, south, east, north).") from error
    source = _checked(path, "map", OSM_SUFFIXES + LAYER_SUFFIXES)
    layers = [source] if pois is None else [source, _checked(pois, "POI layer", LAYER_SUFFIXES)]
    area = _area(around)
    try:
        digests = [cache.digest(part) for layer in layers for part in _parts(layer)]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error

    whole = around is None or _is_layer(source) or source.stat().st_size < WHOLE_BELOW_BYTES
    key = cache.key_of(*digests, profile)
    if (prepared := cache.load(key, area)) is None:
        wider = Area.everywhere() if whole else area.rounded(ROUNDING_CELLS)
        prepared = _prepare(source, layers[1:], wider, profile)
        cache.store(key, wider, prepared)
    if prepared.box is None or (whole and not len(prepared.network.lon)):
        raise InputError(
            f"{path} has no roads for the {profile} profile. "
            "Check that it is whole, and that it holds highways with their nodes."
        )

    city = prepared.crop(area, profile, fingerprint=digests[0])
    if around is not None and not (
        len(city) and (isinstance(around, Box) or overlaps(around, city))
    ):
        raise outside_error(around, prepared.box)
    return city


def _checked(path: PathLike, what: str, suffixes: tuple[str, ...]) -> Path:
    file = as_path(path, what)
    if file.is_dir():
        raise InputError(f"The {what} {path} is a folder; name a file.")
    if not file.is_file():
        raise InputError(f"The {what} {path} does not exist.")
    if file.suffix.lower() not in suffixes:
        raise InputError(f"The name of the {what} {path} must end in one of {', '.join(suffixes)}.")
    return file


def _is_layer(path: Path) -> bool:
    return path.suffix.lower() in LAYER_SUFFIXES


def _parts(path: Path) -> list[Path]:
    """A file, and those beside it that hold some of its content."""
    beside = [path.with_name(f"{path.name}-wal")]  # a GeoPackage's edits, while it is still open
    if path.suffix.lower() == ".shp":
        beside = [path.with_suffix(suffix) for suffix in _SHAPEFILE_PARTS]
    return [path, *(part for part in beside if part.is_file())]


def _area(around: Trips | Box | None) -> Area:
    if around is None:
        return Area.everywhere()
    if isinstance(around, Trips):
        if not len(around.lon):
            raise InputError("The trips have no fixes, so there is no area to read the map around.")
        return Area.of_trips(around)
    west, south, east, north = around
    if not (-360 <= west <= east <= 360 and -180 <= south <= north <= 180):
        raise InputError(f"A box is west, south, east and north in degrees, not {tuple(around)}.")
    return Area.of_box(around)


def _prepare(source: Path, poi_layers: list[Path], area: Area, profile: Profile) -> Prepared:
    # These bring in numba, shapely and GDAL, none of which a cached map needs.
    if _is_layer(source):
        from waylore.city.own_map import prepare_lines

        prepared = prepare_lines(source, profile)
    else:
        from waylore.city.osm import prepare_osm

        prepared = prepare_osm(source, area, profile)
    # Indexes grow with a road's length, of which two vertices can give any amount.
    steps_m = np.diff(prepared.network.along_m)
    STRAIGHT_ROADS.check(steps_m[steps_m > STRAIGHT_M].sum() / 1000, source)
    for layer in poi_layers:
        from waylore.city.own_map import with_pois

        prepared = with_pois(prepared, layer)
    return prepared
