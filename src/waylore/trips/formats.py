"""Finds the files of a source, and gives each to the reader of its format."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import groupby, islice
from pathlib import Path

import polars as pl

from waylore._core.display import progress
from waylore._io.files import PathLike, own_files
from waylore._io.limits import FILES
from waylore.errors import InputError
from waylore.trips.options import ReadOptions
from waylore.trips.read_log import ReadLog
from waylore.trips.readers import frames, geolife, json_records, nmea, ozi
from waylore.trips.readers.archives import PACKED, ZIPPED, unpacked_folder
from waylore.trips.readers.delimited import read_delimited
from waylore.trips.readers.small_files import SMALL_BYTES, SourceFile, read_together
from waylore.trips.readers.table import read_table
from waylore.trips.rows import RowBuffer

_DELIMITED = (".csv", ".tsv")
_PARQUET = (".parquet", ".geoparquet", ".pq")
_LAYERS = (".geojson", ".gpkg", ".shp")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls")
_READERS = {
    ".gpx": "gpx.read_gpx",
    ".tcx": "tcx.read_tcx",
    ".kml": "kml.read_kml",
    ".fit": "fit.read_fit",
    ".plt": "ozi.read_ozi",
    **dict.fromkeys((".nmea", ".nma"), "nmea.read_nmea"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".geojsonl"), "json_records.read_json"),
    **dict.fromkeys(_WORKBOOKS, "workbook.read_workbook"),
}
"""By name, since some of these modules import a library of their own."""
_TRACK_FORMATS = (*_DELIMITED, *_PARQUET, *_LAYERS, *_READERS, *ZIPPED)
_TEXT_FORMATS = (".txt", ".log")
_SIDECARS = (".dbf", ".shx", ".prj", ".cpg")
_SELDOM_TRIPS = (".json", *_WORKBOOKS, *ZIPPED)
"""Text files are read from a folder that has no other formats than these."""
_GOOGLE_EXTRACTS = {"Semantic Location History", "Timeline Edits.json"}
_MAPS = (".pbf", ".osm")
_KMZ_DOCUMENT = re.compile(r"(?i)(?<=\.kmz)/doc\.kml$")
"""A KMZ file within a zip file goes by its own name, as it does in a folder."""
_NOTES = re.compile(r"(?i)read.?me|licen[cs]e|notes")
_UNSUPPORTED = {
    **dict.fromkeys((".xlsb", ".ods", ".numbers"), "Save it as .xlsx or as 'CSV UTF-8'."),
    **dict.fromkeys((".7z", ".tar", ".tgz", ".rar", ".xz", ".zst"), "Unpack it first."),
    ".fgb": "Convert it to GeoPackage.",  # GDAL gives invalid Arrow for its empty shapes
    **dict.fromkeys(_MAPS, "It is a map: pass it as `city=`."),
}


def read_paths(names: Sequence[PathLike], options: ReadOptions, rows: RowBuffer) -> None:
    """Append the rows of files, folders and globs."""
    found = (path for name in names for path in _expand(os.fspath(name), rows.report))
    paths = _in_order(_listed(found, "The input"))
    if not paths:
        raise InputError("No file of trips was named.")
    root = os.path.commonpath(list({path.parent for path in paths}))
    rows.folder = Path(root).name
    reader = _FileReader(options, rows)
    with frames.read_errors(root):
        files = _named(paths, root, "")
    with progress("Reading trips", sum(file.size for file in files)) as advance:
        reader.read_all(files, advance, is_sole=len(files) == 1)
    reader.check(set(_in_order(Path(name).expanduser() for name in names)))


def _in_order(paths: Iterable[Path]) -> list[Path]:
    absolute = {os.path.abspath(path) for path in paths}  # noqa: PTH100 (links keep their names)
    return [Path(path) for path in sorted(absolute, key=lambda path: path.split(os.sep))]  # noqa: PTH206


def _named(paths: list[Path], root: PathLike, prefix: str) -> list[SourceFile]:
    skipped = len(Path(root).parts)
    return [SourceFile(p, prefix + "/".join(p.parts[skipped:]), p.stat().st_size) for p in paths]


class _FileReader:
    """Reads files, and keeps count of those that had positions and those that had none."""

    def __init__(self, options: ReadOptions, rows: RowBuffer) -> None:
        self._options, self._rows = options, rows
        self._read: Counter[str] = Counter()
        self._without_positions: list[tuple[SourceFile, InputError]] = []

    def read_all(
        self, files: list[SourceFile], advance: Callable[[float], object], is_sole: bool = False
    ) -> None:
        with frames.read_errors("a .plt file"):
            plt = [f.path for f in files if _format(f.path) == ".plt" and not ozi.is_ozi(f.path)]
            repeats = geolife.drop_repeats(plt, self._rows.report)
        users = {path: geolife.user_folder(path) for path in plt}

        def group_of(file: SourceFile) -> Path | bool:
            small = file.size < SMALL_BYTES and file.path.suffix.lower() in (*_DELIMITED, ".txt")
            return users.get(file.path) or small

        for group, run in groupby((f for f in files if f.path not in repeats), group_of):
            some = list(run)
            if isinstance(group, Path):
                with frames.read_errors(some[0].name, pl.exceptions.ComputeError):
                    geolife.read_user([file.path for file in some], self._options, self._rows)
                self._count(some, advance)
                continue
            pools = read_together(some, self._options, self._rows) if group else [(some, False)]
            for pool, is_read in pools:
                if is_read:
                    self._count(pool, advance)
                for file in () if is_read else pool:
                    self._read_one(file, advance, is_sole)

    def _count(self, files: list[SourceFile], advance: Callable[[float], object]) -> None:
        self._read[_format(files[0].path)] += len(files)
        advance(sum(file.size for file in files))

    def _read_one(
        self, file: SourceFile, advance: Callable[[float], object], is_sole: bool
    ) -> None:
        done = 0.0  # the share of the file that the progress bar shows

        def reached(share: float) -> None:
            nonlocal done
            advance((share - done) * file.size)
            done = share

        try:
            with frames.read_errors(file.name, pl.exceptions.ComputeError):
                kind = self._kind(file)
                is_packed = file.path.suffix.lower() in PACKED
                if kind in ZIPPED or (is_packed and kind in (*_PARQUET, *_LAYERS, *_WORKBOOKS)):
                    self._read_packed(file, reached, is_sole)
                else:
                    _read_file(file, kind, self._options, self._rows, reached)
                    self._read[kind] += 1
        except frames.NoPositionsError as error:
            self._without_positions.append((file, error))
        reached(1.0)

    def _kind(self, file: SourceFile) -> str:
        """The extension of the format that a file has. Only .json and plain text may be several."""
        kind = _format(file.path)
        if kind in _UNSUPPORTED:
            raise InputError(f"Cannot read trips from {file.name}. {_UNSUPPORTED[kind]}")
        if kind == ".json" and json_records.is_geojson(file.path, file.name, self._options):
            return ".geojson"
        return ".nmea" if kind not in _TRACK_FORMATS and nmea.is_nmea(file.path) else kind

    def _read_packed(
        self, file: SourceFile, reached: Callable[[float], object], is_sole: bool
    ) -> None:
        def is_wanted(path: Path) -> bool:
            return _format(path) in (*_TRACK_FORMATS, *_TEXT_FORMATS, *_SIDECARS)

        with unpacked_folder(file.path, file.name, is_wanted) as folder:
            paths = _in_order(_in_folder(folder, self._rows.report, or_only=True))
            if len(paths) == 1:
                members = [SourceFile(paths[0], file.name, paths[0].stat().st_size)]
            else:
                root = os.path.commonpath(list({path.parent for path in paths}))
                members = _named(paths, root, "" if is_sole else f"{file.name}/")
                members = [m._replace(name=_KMZ_DOCUMENT.sub("", m.name)) for m in members]
            total, done = max(sum(member.size for member in members), 1), 0.0

            def advance(count: float) -> None:
                nonlocal done
                reached((done := done + count) / total)

            self.read_all(members, advance)

    def check(self, named: set[Path]) -> None:
        """Refuse a file without positions, unless it merely lies among the files of trips."""
        total, report = self._read.total(), self._rows.report
        for file, error in self._without_positions:
            kind = _format(file.path)
            is_usual = kind not in _SELDOM_TRIPS and self._read[kind] >= total / 2
            if not total or is_usual or file.path in named:
                raise error
        if names := [file.name for file, _ in self._without_positions]:
            more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
            report.warn("files", f"no positions were found in {', '.join(names[:3])}{more}")
        if total > 1:
            report.note("files", f"{total:,} read")


def _read_file(
    file: SourceFile,
    kind: str,
    options: ReadOptions,
    rows: RowBuffer,
    reached: Callable[[float], object],
) -> None:
    path, name, _ = file
    if kind in _READERS:
        module, function = _READERS[kind].split(".")
        getattr(import_module(f"waylore.trips.readers.{module}"), function)(
            path, name, options, rows
        )
        return
    if kind in _PARQUET:
        from waylore.trips.readers.parquet import open_parquet

        table = open_parquet(path, reached)
    elif kind in _LAYERS:
        from waylore.trips.readers.spatial import open_layer

        table = open_layer(path, name, options.layer, options.encoding)
    else:
        table = frames.TableBatches(read_delimited(path, name, options, rows.report, reached))
    read_table(table, name, options, rows)


def _format(path: Path) -> str:
    stem, suffix = os.path.splitext(path.name.lower())  # noqa: PTH122 (several times as fast)
    return os.path.splitext(stem)[1] if suffix in PACKED else suffix  # noqa: PTH122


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


def track_files(folder: Path) -> list[Path]:
    """The files of a folder that `read_trips` would read; there may be none."""
    try:
        return _in_folder(folder, ReadLog())
    except frames.NoPositionsError:
        return []


def _in_folder(folder: Path, report: ReadLog, or_only: bool = False) -> list[Path]:
    """A folder's track files; with `or_only`, else its only file, whatever that is called."""
    depth = len(folder.parts)
    files = [
        path
        for path in _listed(folder.rglob("*"), folder)
        if not any(part.startswith((".", "__MACOSX", "~$")) for part in path.parts[depth:])
        and path.is_file()
    ]
    if tracks := _tracks_among(files, report) or (files if or_only and len(files) == 1 else []):
        return tracks
    raise frames.NoPositionsError(
        f"{folder} holds no files of trips ({', '.join(_TRACK_FORMATS)})."
    )


def _tracks_among(files: list[Path], report: ReadLog) -> list[Path]:
    """The track files: not Waylore's output, nor plain text if there are other formats."""
    ours = own_files(files)
    if theirs := [path for path in files if path not in ours]:
        report.tally("files", "passed over (Waylore's output)", len(files) - len(theirs))
        files = theirs
    if any(path.name == "Records.json" for path in files):  # Takeout has its periods twice
        files = [path for path in files if _GOOGLE_EXTRACTS.isdisjoint(path.parts)]
    kinds = {path: _format(path) for path in files}
    tracks = [path for path, kind in kinds.items() if kind in _TRACK_FORMATS]
    texts = [path for path, kind in kinds.items() if kind in _TEXT_FORMATS]
    if logs := [path for path in texts if path.name != "labels.txt" and _is_nmea(path)]:
        tracks += logs
    elif all(kinds[path] in _SELDOM_TRIPS for path in tracks):
        tracks += [path for path in texts if kinds[path] == ".txt" and not _NOTES.match(path.name)]
    for path in sorted(set(files) - set(tracks)) if tracks else []:
        if path.name == "labels.txt" or (kind := kinds[path]) in _SIDECARS:
            continue
        report.tally("files", f"passed over ({kind or 'no extension'})", 1)
        may_hold_trips = kind in (".txt", *_UNSUPPORTED) and kind not in _MAPS
        if may_hold_trips and not _NOTES.match(path.name):
            report.warn("files", f"{kind} files were not read; name them if they hold trips")
    return tracks


def _is_nmea(path: Path) -> bool:
    with suppress(InputError), frames.read_errors(path):
        return nmea.is_nmea(path)
    return False
