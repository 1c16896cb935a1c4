"""From what the user named to files, and from each file to its format's reader."""

import glob
import os
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import polars as pl

from waylore._core.display import progress
from waylore._io.files import PathLike, own_files
from waylore._io.limits import FILES
from waylore.errors import InputError
from waylore.trips import frames, geolife
from waylore.trips.delimited import read_delimited
from waylore.trips.gpx import read_gpx
from waylore.trips.options import Options
from waylore.trips.rows import Account, Rows
from waylore.trips.tabular import read_table

_PARQUET = (".parquet", ".geoparquet", ".pq")
_LAYERS = (".geojson", ".gpkg", ".shp")
_SURELY_TRACKS = (".csv", ".tsv", ".gpx", ".plt", *_PARQUET, *_LAYERS)
_PERHAPS_TRACKS = (".txt", ".json")
_MAPS = (".pbf", ".osm")
_NOTES = re.compile(r"(?i)read.?me|licen[cs]e|notes")
_CONVERT_FIRST = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save the sheet as 'CSV UTF-8'."),
    **dict.fromkeys((".zip", ".7z", ".tar", ".rar", ".bz2", ".xz", ".zst"), "Unpack it first."),
    **dict.fromkeys((".fit", ".tcx", ".kml", ".kmz", ".nmea"), "Convert it to GPX."),
    ".fgb": "Convert it to GeoPackage.",  # GDAL hands over its empty shapes as broken Arrow
    **dict.fromkeys(_MAPS, "It is a map, which goes after --map."),
}


def read_paths(names: Sequence[PathLike], options: Options, rows: Rows) -> None:
    """Add the rows of files, folders and patterns."""
    found = (path for name in names for path in _expand(os.fspath(name), rows.account))
    paths = sorted(
        {Path(os.path.normpath(path.absolute())) for path in _listed(found, "The input")}
    )
    if not paths:
        raise InputError("No file of trips was named.")
    root = os.path.commonpath([path.parent for path in paths])
    try:
        repeats = geolife.drop_repeats([p for p in paths if _format(p) == ".plt"], rows.account)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}") from error
    paths = [path for path in paths if path not in repeats]
    groups: dict[Path, list[Path]] = {}
    for path in paths:
        groups.setdefault(
            geolife.user_folder(path) if _format(path) == ".plt" else path, []
        ).append(path)
    sizes = [sum(path.stat().st_size for path in group) for group in groups.values()]
    with progress("Reading trips", sum(sizes)) as advance:
        for group, size in zip(groups.values(), sizes, strict=True):
            file = group[0].relative_to(root).as_posix()
            reached = partial(_advance_to, advance, size, [0.0])
            try:
                _read_file(group, file, options, rows, reached)
            except InputError:
                raise
            except (OSError, EOFError, ValueError, zlib.error, pl.exceptions.ComputeError) as error:
                reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
                raise InputError(f"Cannot read {file}: {reason}") from error
            reached(1.0)
    if len(paths) > 1:
        rows.account.note("files", f"{len(paths):,} read")


def _advance_to(
    advance: Callable[[float], object], size: int, done: list[float], share: float
) -> None:
    advance((share - done[0]) * size)
    done[0] = share


def _read_file(
    group: list[Path], file: str, options: Options, rows: Rows, reached: Callable[[float], object]
) -> None:
    path, kind = group[0], _format(group[0])
    if kind in _CONVERT_FIRST:
        raise InputError(f"Cannot read trips from {file}. {_CONVERT_FIRST[kind]}")
    if kind == ".plt":
        return geolife.read_user(group, options, rows)
    if kind == ".gpx":
        return read_gpx(path, file, options, rows)
    if kind in _PARQUET:
        from waylore.trips.parquet import open_parquet

        table = open_parquet(path, reached)
    elif kind in (*_LAYERS, ".json"):
        from waylore.trips.spatial import open_layer

        table = open_layer(path, file, options.layer)
    else:
        table = frames.Table(read_delimited(path, file, options.columns, rows.account, reached))
    return read_table(table.batches, file, table.crs, options, rows)


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _expand(name: str, account: Account) -> list[Path]:
    path = Path(name).expanduser()
    if name and path.exists():
        return _in_folder(path, account) if path.is_dir() else [path]
    # Path.glob takes no absolute patterns.
    found = glob.iglob(str(path), recursive=True)  # noqa: PTH207
    matches = _listed(map(Path, found), name) if name else []
    if not matches:
        raise InputError(f"No file or folder matches {name!r}.")
    files = [match for match in matches if match.is_file()]
    if not files:
        return [file for folder in matches for file in _in_folder(folder, account)]
    return _tracks_among(files, account) or files


def _listed(paths: Iterable[Path], source: object) -> list[Path]:
    found = list(islice(paths, FILES.most + 1))
    FILES.check(len(found), source)
    return found


def _in_folder(folder: Path, account: Account) -> list[Path]:
    files = [
        path
        for path in _listed(folder.rglob("*"), folder)
        if path.is_file()
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    if tracks := _tracks_among(files, account):
        return tracks
    raise InputError(f"{folder} holds no files of trips ({', '.join(_SURELY_TRACKS)}).")


def _tracks_among(files: list[Path], account: Account) -> list[Path]:
    """Text and JSON files beside others are taken for notes, and Waylore's own for results."""
    ours = own_files(files)
    if theirs := [path for path in files if path not in ours]:
        account.tally("files", "passed over (Waylore's output)", len(files) - len(theirs))
        files = theirs
    tracks = [path for path in files if _format(path) in _SURELY_TRACKS]
    tracks = tracks or [path for path in files if _format(path) in _PERHAPS_TRACKS]
    for path in sorted(set(files) - set(tracks)) if tracks else []:
        if path.name == "labels.txt":
            continue
        kind = _format(path)
        account.tally("files", f"passed over ({kind or 'no extension'})", 1)
        if (
            kind in (*_PERHAPS_TRACKS, *_CONVERT_FIRST)
            and kind not in _MAPS
            and not _NOTES.match(path.name)
        ):
            account.warn("files", f"{kind} files were not read; name them if they hold trips")
    return tracks
