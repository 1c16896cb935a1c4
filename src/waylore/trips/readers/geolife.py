"""GeoLife's folders: USER/Trajectory/*.plt, and for some users USER/labels.txt."""

import hashlib
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._io.limits import check_size
from waylore.errors import InputError
from waylore.trips.clock import as_datetimes
from waylore.trips.options import ReadOptions
from waylore.trips.read_log import ReadLog
from waylore.trips.readers.coordinates import PositionConverter, read_coordinates
from waylore.trips.rows import RowBuffer

_HEADER_LINES = 6
_COLUMNS = ("lat", "lon", "zero", "altitude", "days", "date", "clock")
_COUNTS_AS = {"taxi": "car", "subway": "train"}


def user_folder(path: Path) -> Path:
    """The folder of the user whom a .plt file belongs to."""
    folder = path.absolute().parent
    return folder.parent if folder.name.lower() == "trajectory" else folder


def drop_repeats(paths: list[Path], report: ReadLog) -> set[Path]:
    """The files to skip because another user has them. A user with labels has priority.

    GeoLife has some files under several users, which would leak a test user's legs into training.
    """
    sizes = {path: path.stat().st_size for path in paths}
    alike = Counter(sizes.values())
    suspects = [path for path in paths if alike[sizes[path]] > 1]
    suspects.sort(key=lambda path: not (user_folder(path) / "labels.txt").is_file())
    owners: dict[bytes, Path] = {}
    repeats = set()
    for path in suspects:
        content, user = check_size(path).read_bytes(), user_folder(path)
        if owners.setdefault(hashlib.sha256(content).digest(), user) != user:
            repeats.add(path)
            report.reject("file repeated from another user", len(_fix_lines(content)))
    return repeats


def read_user(paths: list[Path], options: ReadOptions, rows: RowBuffer) -> None:
    """Add one user's files. A labelled interval is a trip; so is what a file has between them.

    Without cutting, each file is one trip, and the labels stay on its fixes.
    """
    folder = user_folder(paths[0])
    bodies = [_fix_lines(check_size(path).read_bytes()) for path in paths]
    source = np.repeat(np.arange(len(paths)), [len(lines) for lines in bodies])
    if not len(source):
        return
    cells = pl.read_csv(
        b"\n".join(b"\n".join(lines) for lines in bodies if lines),
        has_header=False,
        schema=dict.fromkeys(_COLUMNS, pl.String),
        quote_char=None,
        truncate_ragged_lines=True,
        missing_columns="insert",
    )
    # A row that was cut off within its seconds has no readable time.
    time = _seconds(cells["date"] + " " + cells["clock"].str.replace(r":\d$", ""))
    converter = PositionConverter(folder.name, options.crs, options.datum, rows.report)
    x, y = (read_coordinates(cells[axis], axis) for axis in ("lon", "lat"))
    lon, lat = converter.convert(x, y)
    converter.check()
    intervals = _read_labels(folder / "labels.txt")
    is_cut = options.cut and len(intervals) > 0
    if is_cut:  # a fix without a time belongs to no interval, nor between two
        timed = ~np.isnan(time)
        rows.report.drop("no readable time", (~timed & ~np.isnan(lon)).sum())
        lon, lat, time, source = lon[timed], lat[timed], time[timed], source[timed]
    interval = _interval_of(time, intervals)
    labelled = pl.Series(interval).replace(-1, None)
    name = pl.Series([path.stem for path in paths]).gather(source)
    if is_cut:
        start, end = (_stamps(intervals[edge]) for edge in ("start", "end"))
        passed = pl.Series(np.searchsorted(intervals["start"].to_numpy(), time)).cast(pl.String)
        name = (start + "-" + end).gather(labelled).fill_null(name + "+" + passed)
    mode = intervals["mode"].gather(labelled)
    attrs = pl.DataFrame({"trip_id": f"{folder.name}/" + name, "mode": mode})
    rows.add(lon, lat, time, attrs, file=folder.name, driver=folder.name, recorded=True)
    rows.report.note("layout", "GeoLife, with times in UTC and the user as driver")
    if len(intervals):
        rows.report.note("modes", "taxi counts as car, and subway as train")
    empty = len(intervals) - len(np.unique(interval[interval >= 0]))
    rows.report.tally("not fixes", "labelled intervals without fixes of their own", empty)


def _fix_lines(content: bytes) -> list[bytes]:
    return list(filter(bytes.strip, content.splitlines()[_HEADER_LINES:]))


def _stamps(seconds: pl.Series) -> pl.Series:
    return as_datetimes(seconds.to_numpy()).dt.strftime("%Y%m%d%H%M%S")


def _seconds(text: pl.Series) -> Floats:
    text = text.str.replace_all("/", "-", literal=True)
    instants = text.str.to_datetime("%Y-%m-%d %H:%M:%S", time_unit="ms", strict=False, cache=False)
    return (instants.dt.epoch("ms") / 1000).to_numpy()


def _read_labels(path: Path) -> pl.DataFrame:
    """The intervals by start; of two that start together, the longer first."""
    content = check_size(path).read_text(encoding="utf-8-sig") if path.is_file() else ""
    lines = content.splitlines()[1:]
    text = pl.Series([line for line in lines if line.strip()], dtype=pl.String)
    parts = text.str.extract_groups(r"^\s*(\S+ \S+)\s+(\S+ \S+)\s+(\S.*?)\s*$").struct
    start, end = _seconds(parts[0]), _seconds(parts[1])
    if (bad := np.isnan(start + end)).any():
        raise InputError(
            f"{path} has the line {text[int(bad.argmax())]!r}. Each needs a start, an end and a "
            "mode, with times such as 2008/04/02 11:24:21."
        )
    intervals = pl.DataFrame({"start": start, "end": end, "mode": parts[2].replace(_COUNTS_AS)})
    return intervals.sort("start", "end", "mode", descending=[False, True, False])


def _interval_of(time: Floats, intervals: pl.DataFrame) -> Ints:
    """The interval of each fix, or -1. Where intervals overlap, the one that starts later wins."""
    order = np.argsort(time, kind="stable")
    starts = np.searchsorted(time[order], intervals["start"].to_numpy())
    ends = np.searchsorted(time[order], intervals["end"].to_numpy(), side="right")
    found = np.full(len(time), -1)
    for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
        found[order[start:end]] = number
    return found
