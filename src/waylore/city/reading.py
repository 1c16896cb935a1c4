"""`read_city`, `covering`, and the check that trips and a map cover the same place."""

from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import polars as pl

from waylore._core.arrays import Floats
from waylore._core.geometry import Box
from waylore._core.memory import release_freed_memory
from waylore._core.processes import refuse_if_forked
from waylore._io.files import PathLike, as_path
from waylore._io.limits import STRAIGHT_M, STRAIGHT_ROADS
from waylore.city import cache
from waylore.city.area import ROUNDING_CELLS, Area
from waylore.city.cropping import AntimeridianError, crop
from waylore.city.model import City, MapOutline, MapSource, Profile, SegmentFlag, forget_methods
from waylore.city.preparation import PreparedMap
from waylore.errors import InputError
from waylore.trips.model import Trips

_OSM_SUFFIXES = (".pbf", ".osm", ".xml", ".gz", ".bz2")
LAYER_SUFFIXES = (".gpkg", ".geojson", ".json", ".shp", ".zip", ".parquet", ".geoparquet")
_SHAPEFILE_SIDECARS = (".dbf", ".prj", ".cpg", ".DBF", ".PRJ", ".CPG")

WHOLE_BELOW_BYTES = 8 << 20
"""A smaller extract is prepared whole, so that one cache entry serves every area."""
_COVER_WHOLE_BELOW_BYTES = 16 << 20
"""`covering` reads a smaller file whole, so that it never has to read it again."""
_MAX_WIDER_CITIES = 4

_BOX_MARGIN_M = 500
"""A fix this close to the map's bounding box counts as inside it."""
_BATCH_FIXES = 100_000


def read_city(
    path: PathLike,
    *,
    around: Trips | Box | None = None,
    profile: Profile = "car",
    pois: PathLike | None = None,
) -> City:
    """Read the roads that a profile can use from an OpenStreetMap extract or a layer of lines.

    `around` crops the map to the surroundings of some trips, or to a box (west, south, east,
    north). `pois` is a layer of points or areas to add to the map's own.
    """
    refuse_if_forked()
    if profile not in get_args(Profile):
        raise InputError(f"The profile is {profile!r}; it must be car, bus, bike or foot.")
    if around is not None and not isinstance(around, Trips):
        try:
            around = Box(*map(float, around))
        except (TypeError, ValueError) as error:
            raise InputError("`around` takes Trips, or (west, south, east, north).") from error
    file = _checked_path(path, "map", _OSM_SUFFIXES + LAYER_SUFFIXES)
    layer = None if pois is None else _checked_path(pois, "POI layer", LAYER_SUFFIXES)
    area = None if around is None else _area(around)
    source = MapSource(file.absolute(), layer and layer.absolute(), _digests(file, layer), area)
    prepared = _prepared(source._replace(path=file, pois=layer), profile)
    city = _cropped(prepared, profile, source)
    if around is not None and not (
        city.road_count and (isinstance(around, Box) or overlaps(around, city))
    ):
        raise _outside_error(around, prepared.box or city.box)
    return city


def covering(city: City, box: Box | None) -> City:
    """A city of the same map that is complete for a box, or for the whole file if that is None.

    It is `city` itself if that already is. Otherwise it holds all of `city` too, with the same
    segment ids but other segment indexes. The result is kept, so asking again reads nothing.
    """
    if city.source is None or city.source.covers(box):
        return city
    return _holding(city, city.source, _area(box) if box else Area.everywhere())


def within_reach(city: City, trips: Trips) -> City:
    """As `covering`, for every route between two fixes of a trip up to twice as long as it."""
    if city.source is None or city.source.area is None:
        return city
    wanted = Area.within_reach(trips)
    return city if city.source.area.covers(wanted) else _holding(city, city.source, wanted)


def _holding(city: City, source: MapSource, wanted: Area) -> City:
    known, everywhere = city.derived(_wider_cities), Area.everywhere()
    for wider in known:
        if wider.source and (wider.source.area or everywhere).covers(wanted):
            return wider
    _check_unchanged(source)
    is_everywhere, own = wanted.covers(everywhere), source.area or everywhere
    area = None
    if not is_everywhere and source.path.stat().st_size >= _COVER_WHOLE_BELOW_BYTES:
        area = Area.union([own, wanted.tiled(ROUNDING_CELLS)])
    try:
        wider = _read(source._replace(area=area), city.profile)
    except AntimeridianError:
        if is_everywhere:
            raise
        wider = _read(source._replace(area=Area.union([own, wanted])), city.profile)
    known[:] = [wider, *known[: _MAX_WIDER_CITIES - 1]]
    return wider


def read_way_nodes(source: MapSource, profile: Profile) -> pl.DataFrame:
    """`way_nodes` of the OpenStreetMap file that a city was read from."""
    from waylore.city.osm.reader import way_nodes

    _check_unchanged(source)
    return way_nodes(source.path, source.area or Area.everywhere(), profile)


def check_overlap(trips: Trips, city: City) -> None:
    """Raise an `InputError` if all the fixes lie outside the city's box."""
    if len(trips.lon) and not overlaps(trips, city):
        raise _outside_error(trips, city.box)


def overlaps(trips: Trips, city: City) -> bool:
    """Whether any fix lies in the city's box."""
    return _any_in(city.box, trips.lon, trips.lat)


def forget_models(city: City) -> None:
    """Free what models keep on a city, and on the wider parts of its map that they routed on."""
    for each in (city, *city.derived(_wider_cities)):
        forget_methods(each)
    release_freed_memory()


def _wider_cities(_: City) -> list[City]:
    """The results of `covering` for a city, the newest first."""
    return []


def _digests(*files: Path | None) -> tuple[str, ...]:
    try:
        return tuple(cache.digest(part) for file in files if file for part in _with_sidecars(file))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _check_unchanged(source: MapSource) -> None:
    files = [file for file in (source.path, source.pois) if file]
    need = "More of the map is needed than was read, but"
    for file in files:
        if not file.is_file():
            raise InputError(f"{need} {file} is gone. Put it back, or read the map again.")
    if _digests(*files) != source.digests:
        names = " or ".join(map(str, files))
        raise InputError(f"{need} {names} has changed since. Read the map again.")


def _read(source: MapSource, profile: Profile) -> City:
    return _cropped(_prepared(source, profile), profile, source)


def _cropped(prepared: PreparedMap, profile: Profile, source: MapSource) -> City:
    city = crop(prepared, profile, source._replace(outline=None))
    if source.area is None:
        return city
    if _is_prepared_whole(source.path):
        network = prepared.network
        roads = np.count_nonzero(network.flags & SegmentFlag.AUXILIARY.value == 0) // 2
        vertices = slice(network.vertex_offsets[roads] or None)
        kinds = (frozenset(prepared.tables[name]["kind"]) for name in ("rail", "stops"))
        outline = MapOutline(Box.of(network.lon[vertices], network.lat[vertices]), *kinds)
    elif all(table.is_empty() for table in (city.pois, city.land, city.rail, city.stops)):
        outline = MapOutline(None, frozenset(), frozenset())  # an extract of roads alone
    else:
        outline = MapOutline(None, frozenset({"rail", "tram"}), frozenset({"rail", "bus"}))
    return replace(city, source=source._replace(outline=outline))


def _is_prepared_whole(path: Path) -> bool:
    return _is_layer(path) or path.stat().st_size < WHOLE_BELOW_BYTES


def _prepared(source: MapSource, profile: Profile) -> PreparedMap:
    """At least the source's area, from the cache if it is there."""
    path, area = source.path, source.area or Area.everywhere()
    whole = source.area is None or _is_prepared_whole(path)
    key = cache.key_of(*source.digests, profile)
    if (prepared := cache.load(key, area)) is None:
        wider = Area.everywhere() if whole else area.tiled(ROUNDING_CELLS)
        if not whole and cache.has_any(key):  # a second area is seldom the last
            from waylore.city.osm.reader import affordable_area

            wider = affordable_area(path, wider)
        prepared = _prepare(path, source.pois, wider, profile)
        cache.store(key, wider, prepared)
    has_roads = (prepared.network.flags & SegmentFlag.AUXILIARY.value == 0).any()
    if prepared.box is None or (whole and not has_roads):
        raise InputError(
            f"{path} has no roads for the {profile} profile. "
            "Check that it is whole, and that it holds highways with their nodes."
        )
    return prepared


def _outside_error(around: Trips | Box, map_box: Box) -> InputError:
    """The error for trips, or a box, with no road nearby."""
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
    near = box.grown(_BOX_MARGIN_M)
    batches = (slice(start, start + _BATCH_FIXES) for start in range(0, len(lon), _BATCH_FIXES))
    return any(near.holds(lon[batch], lat[batch]).any() for batch in batches)


def _checked_path(path: PathLike, what: str, suffixes: tuple[str, ...]) -> Path:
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


def _with_sidecars(path: Path) -> list[Path]:
    """A file and its sidecar files."""
    sidecars = [path.with_name(f"{path.name}-wal")]  # a GeoPackage's edits, while it is still open
    if path.suffix.lower() == ".shp":
        sidecars = [path.with_suffix(suffix) for suffix in _SHAPEFILE_SIDECARS]
    return [path, *(part for part in sidecars if part.is_file())]


def _area(around: Trips | Box) -> Area:
    if isinstance(around, Trips):
        if not len(around.lon):
            raise InputError("The trips have no fixes, so there is no area to read the map around.")
        return Area.of_trips(around)
    west, south, east, north = around
    if not (-360 <= west <= east <= 360 and -180 <= south <= north <= 180):
        raise InputError(f"A box is west, south, east and north in degrees, not {tuple(around)}.")
    return Area.of_box(around)


def _prepare(source: Path, pois: Path | None, area: Area, profile: Profile) -> PreparedMap:
    # Imported late: a cached map needs none of numba, shapely and GDAL.
    if _is_layer(source):
        from waylore.city.layers import prepare_lines

        prepared = prepare_lines(source, profile)
    else:
        from waylore.city.osm.reader import prepare_osm

        prepared = prepare_osm(source, area, profile)
    # A spatial index grows with road length, and two vertices can be any distance apart.
    steps_m = np.diff(prepared.network.along_m)
    STRAIGHT_ROADS.check(steps_m[steps_m > STRAIGHT_M].sum() / 1000, source)
    if pois:
        from waylore.city.layers import with_pois

        prepared = with_pois(prepared, pois)
    return prepared
