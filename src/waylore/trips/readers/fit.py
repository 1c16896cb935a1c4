"""The records of a FIT activity or course, as one recording."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fitdecode
import polars as pl

from waylore._io import limits
from waylore.errors import InputError
from waylore.trips.options import ReadOptions
from waylore.trips.read_log import ReadLog
from waylore.trips.readers.frames import as_recordings
from waylore.trips.readers.table import read_fixes
from waylore.trips.rows import RowBuffer

_FIELDS = ("position_long", "position_lat", "timestamp", "enhanced_speed", "gps_accuracy")
_RECORD = 20
_DEGREES_PER_SEMICIRCLE = 180 / 2**31
_EPOCH_S = 631_065_600
"""31 December 1989."""
_FIRST_DATE = 0x10000000
"""Smaller times count from when the device was switched on."""
_DAMAGE = (fitdecode.FitError, struct.error, AssertionError, LookupError, TypeError, AttributeError)


def read_fit(path: Path, file: str, options: ReadOptions, rows: RowBuffer) -> None:
    """Append the records that have a position."""
    with path.open("rb") as raw:
        content = limits.whole(limits.unpacked(raw, path.suffix, file), file)
    try:
        records = list(_records(content, file, rows.report))
    except _DAMAGE as error:
        raise InputError(f"{file} is damaged, or is not a FIT file: {error}.") from error
    names = dict.fromkeys(("lon", "lat", "time_utc", "speed_mps", "accuracy_m"), pl.Float64)
    fixes = pl.DataFrame(records, names, orient="row", strict=False).drop_nulls(["lon", "lat"])
    rows.report.tally("not fixes", "records without a position", len(records) - len(fixes))
    time = pl.col("time_utc")
    fixes = fixes.with_columns(
        pl.col("lon", "lat") * _DEGREES_PER_SEMICIRCLE,
        pl.when(time >= _FIRST_DATE).then(((time + _EPOCH_S) * 1000).cast(pl.Datetime("ms"))),
    )
    read_fixes([as_recordings(fixes)], file, options, rows)


def _records(content: bytes, file: str, report: ReadLog) -> Iterator[tuple[Any, ...]]:
    is_cut = is_whole = False
    reader = fitdecode.FitReader(
        content,
        processor=None,
        check_crc=fitdecode.CrcCheck.READONLY,
        error_handling=fitdecode.ErrorHandling.IGNORE,  # devices give some fields odd sizes
    )
    try:
        for frame in reader:
            if isinstance(frame, fitdecode.FitHeader):
                is_whole = False
                is_cut = frame.header_size + frame.body_size + 2 > len(content)
            elif isinstance(frame, fitdecode.FitCRC):
                if frame.crc and not frame.matched:  # some apps leave it zero
                    raise fitdecode.FitCRCError("its checksum is wrong")
                is_whole = True
            elif isinstance(frame, fitdecode.FitDataMessage) and frame.global_mesg_num == _RECORD:
                # A developer's field may have the name of a standard one, which comes first.
                values = {field.name: field.value for field in reversed(frame.fields)}
                yield tuple(
                    v if isinstance(v, int | float) else None for v in map(values.get, _FIELDS)
                )
    except fitdecode.FitHeaderError:
        if not is_whole:  # otherwise it is padding after the checksum
            raise
    except fitdecode.FitEOFError:
        if not is_cut:
            raise
        report.warn("files", f"{file} is cut off; its records up to there were read")
