"""`read_trips`: find the files of a source, read each by its format, and clean the rows."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

import polars as pl

from waylore._core.display import log, progress
from waylore._io.files import PathLike, own_files
from waylore._io.limits import FILES
from waylore.errors import InputError
from waylore.trips.cleaning.assembly import assemble
from waylore.trips.model import Trips
from waylore.trips.options import ReadOptions
from waylore.trips.read_log import ReadLog
from waylore.trips.readers import frames, geolife
from waylore.trips.readers.delimited import read_delimited
from waylore.trips.readers.gpx import read_gpx
from waylore.trips.readers.table import read_table
from waylore.trips.rows import RowBuffer

_PARQUET = (".parquet", ".geoparquet", ".pq")
_LAYERS = (".geojson", ".gpkg", ".shp")
_TRACK_FORMATS = (".csv", ".tsv", ".gpx", ".plt", *_PARQUET, *_LAYERS)
_TEXT_FORMATS = (".txt", ".json")
_MAPS = (".pbf", ".osm")
_NOTES = re.compile(r"(?i)read.?me|licen[cs]e|notes")
_UNSUPPORTED = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save the sheet as 'CSV UTF-8'."),
    **dict.fromkeys((".zip", ".7z", ".tar", ".rar", ".bz2", ".xz", ".zst"), "Unpack it first."),
    **dict.fromkeys((".fit", ".tcx", ".kml", ".kmz", ".nmea"), "Convert it to GPX."),
    ".fgb": "Convert it to GeoPackage.",  # GDAL gives invalid Arrow for its empty shapes
    **dict.fromkeys(_MAPS, "It is a map: pass it as `city=`."),
}


def read_trips(
    source: object,
    *,
    columns: Mapping[str, str | None] | None = None,
    timezone: str | None = None,
    crs: str | None = None,
    datum: str = "wgs84",
    date_order: str | None = None,
    layer: str | None = None,
    cut: bool = True,
    gap_s: float | None = None,
    stop_s: float | None = None,
    stop_m: float = 50.0,
) -> Trips:
    """Read recorded trips in order of departure, and planned routes in the order of their rows.

    `Trips.reading` says what was inferred and dropped.

    Args:
        source: A file, folder or glob, a list of them, or a pandas, polars or GeoPandas frame.
        columns: Column names by role, such as {"lon": "x"}. An empty name leaves a role unfilled.
        timezone: The zone of times that state none; by default the one where each trip starts.
        crs: The coordinate system, such as "EPSG:32629"; by default the file's own, or degrees.
        datum: "wgs84", or China's "gcj02" or "bd09".
        date_order: "dmy", "mdy" or "ymd", for dates that are ambiguous.
        layer: The layer to read from a GeoPackage that has several.
        cut: Whether logs without trip ids are cut into trips, and GeoLife files at their labels.
        gap_s: The longest gap between fixes of a trip; by default 20 minutes, or an hour in GPX.
        stop_s: The shortest stop that ends a trip; by default 10 minutes, 20 in a log that names
            no driver or vehicle, and an hour in GPX.
        stop_m: The radius within which fixes count as one stop.
    """
    crs = None if crs is None else str(crs)
    datum = datum.lower().replace("-", "")
    timezone = None if timezone is None else str(timezone)
    named = {role: None if name is None else str(name) for role, name in (columns or {}).items()}
    options = ReadOptions(
        named, timezone, crs, datum, date_order, layer, cut, gap_s, stop_s, stop_m
    )
    rows = RowBuffer()
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if isinstance(paths, list | tuple) and all(isinstance(p, str | os.PathLike) for p in paths):
        name = str(paths[0]) if len(paths) == 1 else "these files"
        _read_paths(paths, options, rows)
    else:
        name = "the frame"
        read_table(frames.open_frame(source), name, options, rows)
    trips = assemble(rows, options, name)
    if dropped := trips.reading.dropped:
        kept = f"{len(trips.lon):,} of {trips.reading.rows_read:,}"
        reasons = ", ".join(f"{reason} ({count:,})" for reason, count in dropped.items())
        log.warning("Kept %s rows. Dropped: %s.", kept, reasons)
    return trips


def _read_paths(names: Sequence[PathLike], options: ReadOptions, rows: RowBuffer) -> None:
    """Append the rows of files, folders and globs."""
    found = (path for name in names for path in _expand(os.fspath(name), rows.report))
    absolute = (os.path.normpath(path.absolute()) for path in _listed(found, "The input"))
    paths = sorted(set(map(Path, absolute)))
    if not paths:
        raise InputError("No file of trips was named.")
    root = os.path.commonpath([path.parent for path in paths])
    with frames.read_errors(root):
        repeats = geolife.drop_repeats([p for p in paths if _format(p) == ".plt"], rows.report)
    paths = [path for path in paths if path not in repeats]
    groups: dict[Path, list[Path]] = {}
    for path in paths:
        key = geolife.user_folder(path) if _format(path) == ".plt" else path
        groups.setdefault(key, []).append(path)
    done = 0.0  # the share of the current file that the progress bar shows

    def reached(share: float) -> None:
        nonlocal done
        advance((share - done) * size)
        done = share

    with progress("Reading trips", sum(path.stat().st_size for path in paths)) as advance:
        for group in groups.values():
            file = group[0].relative_to(root).as_posix()
            size, done = sum(path.stat().st_size for path in group), 0.0
            with frames.read_errors(file, pl.exceptions.ComputeError):
                _read_file(group, file, options, rows, reached)
            reached(1.0)
    if len(paths) > 1:
        rows.report.note("files", f"{len(paths):,} read")


def _read_file(
    group: list[Path],
    file: str,
    options: ReadOptions,
    rows: RowBuffer,
    reached: Callable[[float], object],
) -> None:
    path, kind = group[0], _format(group[0])
    if kind in _UNSUPPORTED:
        raise InputError(f"Cannot read trips from {file}. {_UNSUPPORTED[kind]}")
    if kind == ".plt":
        return geolife.read_user(group, options, rows)
    if kind == ".gpx":
        return read_gpx(path, file, options, rows)
    if kind in _PARQUET:
        from waylore.trips.readers.parquet import open_parquet

        table = open_parquet(path, reached)
    elif kind in (*_LAYERS, ".json"):
        from waylore.trips.readers.spatial import open_layer

        table = open_layer(path, file, options.layer)
    else:
        batches = read_delimited(path, file, options.columns, rows.report, reached)
        table = frames.TableBatches(batches)
    return read_table(table, file, options, rows)


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _expand(name: str, report: ReadLog) -> list[Path]:
    path = Path(name).expanduser()
    if name and path.exists():
        return _in_folder(path, report) if path.is_dir() else [path]
    # Path.glob takes no absolute patterns.
    found = glob.iglob(str(path), recursive=True)  # noqa: PTH207
    matches = _listed(map(Path, found), name) if name else []
    if not matches:
        raise InputError(f"No file or folder matches {name!r}.")
    files = [match for match in matches if match.is_file()]
    if not files:
        return [file for folder in matches for file in _in_folder(folder, report)]
    return _tracks_among(files, report) or files


def _listed(paths: Iterable[Path], source: object) -> list[Path]:
    found = list(islice(paths, FILES.most + 1))
    FILES.check(len(found), source)
    return found


def _in_folder(folder: Path, report: ReadLog) -> list[Path]:
    files = [
        path
        for path in _listed(folder.rglob("*"), folder)
        if path.is_file()
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    if tracks := _tracks_among(files, report):
        return tracks
    raise InputError(f"{folder} holds no files of trips ({', '.join(_TRACK_FORMATS)}).")


def _tracks_among(files: list[Path], report: ReadLog) -> list[Path]:
    """The track files: not Waylore's output, nor text or JSON if there are other formats."""
    ours = own_files(files)
    if theirs := [path for path in files if path not in ours]:
        report.tally("files", "passed over (Waylore's output)", len(files) - len(theirs))
        files = theirs
    tracks = [path for path in files if _format(path) in _TRACK_FORMATS]
    tracks = tracks or [path for path in files if _format(path) in _TEXT_FORMATS]
    for path in sorted(set(files) - set(tracks)) if tracks else []:
        if path.name == "labels.txt":
            continue
        kind = _format(path)
        report.tally("files", f"passed over ({kind or 'no extension'})", 1)
        may_hold_trips = kind in (*_TEXT_FORMATS, *_UNSUPPORTED) and kind not in _MAPS
        if may_hold_trips and not _NOTES.match(path.name):
            report.warn("files", f"{kind} files were not read; name them if they hold trips")
    return tracks
