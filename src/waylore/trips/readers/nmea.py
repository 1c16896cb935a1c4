"""NMEA 0183 logs: one fix for each instant, from its RMC, GGA, GNS and GLL sentences."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import polars as pl

from waylore._io import limits
from waylore.trips.clock import DAY_S
from waylore.trips.options import ReadOptions
from waylore.trips.read_log import ReadLog
from waylore.trips.readers.coordinates import from_nmea, hemisphere_signs
from waylore.trips.readers.table import read_fixes
from waylore.trips.rows import RowBuffer

_SENTENCE = re.compile(r"\$(?!P)[A-Z]{2}(RMC|GGA|GNS|GLL|ZDA),[^$*\r\n]*(\*[0-9A-Fa-f]{2})?")
_FIELDS = {"RMC": 9, "GGA": 7, "GNS": 7, "GLL": 6, "ZDA": 4}
"""The fewest that a sentence must have."""
_NAMES = ("clock", "date", "valid", "lat", "ns", "lon", "ew", "speed_knots", "heading_deg")
_BATCH_SENTENCES = 200_000
_Sentence = tuple[str | None, ...]


def is_nmea(path: Path) -> bool:
    """Whether a file that could be any text starts with a receiver's sentences."""
    with path.open("rb") as raw:
        head = limits.unpacked(raw, path.suffix, path.name).read(8192).decode("latin-1")
    starts = re.findall(r"(?m)^(?:NMEA,|[\d\s:./TZ+-]*)\$G[A-Z]{4},", head)
    return len(starts) >= max(head.count("\n") / 4, 1)


def read_nmea(path: Path, file: str, options: ReadOptions, rows: RowBuffer) -> None:
    """Append a log. Its sentences are ASCII, and whatever lies between them is skipped."""
    with limits.open_text(path, file, options.encoding or "latin-1") as (text, _):
        sentences = _sentences(limits.lines(text, file), rows.report)
        batches = iter(lambda: list(islice(sentences, _BATCH_SENTENCES)), [])
        parsed = [_parsed(batch) for batch in batches]
    if parsed:
        fixes = _dated(_instants(pl.concat(parsed), rows.report), file, rows.report)
        read_fixes([fixes], file, options, rows)


def _sentences(lines: Iterable[str], report: ReadLog) -> Iterator[_Sentence]:
    import pynmea2

    has_checksums = False
    for found in (found for line in lines for found in _SENTENCE.finditer(line)):
        kind, has_checksums = found[1], has_checksums or bool(found[2])
        try:
            data = pynmea2.parse(found[0], check=has_checksums).data
        except pynmea2.ParseError:
            data = []
        if len(data) < _FIELDS[kind]:
            report.reject("damaged sentence", 1)
        elif kind == "RMC":
            valid = data[1] == "A" and data[11:12] != ["N"]
            yield data[0], data[8] if valid else None, _flag(valid), *data[2:8]
        elif kind == "ZDA":
            yield data[0], data[1] + data[2] + data[3][-2:], *[None] * 7
        elif kind == "GLL":
            yield data[4], None, _flag(data[5] == "A"), *data[:4], None, None
        else:  # GGA's quality is 0 without a fix, and GNS has an N for each system
            yield data[0], None, _flag(bool(data[5].strip("0N"))), *data[1:5], None, None


def _flag(valid: bool) -> str:
    return "1" if valid else "0"


def _parsed(sentences: list[_Sentence]) -> pl.DataFrame:
    cells = pl.DataFrame(sentences, dict.fromkeys(_NAMES, pl.String), orient="row")
    numbers = cells.drop("date", "ns", "ew").cast(pl.Float64, strict=False)
    lon, lat = (
        from_nmea(numbers[axis].to_numpy()) * hemisphere_signs(cells[letter], axis).to_numpy()
        for axis, letter in (("lon", "ew"), ("lat", "ns"))
    )
    clock = pl.col("clock")
    return numbers.with_columns(
        clock=(clock // 10_000 * 3600 + clock // 100 % 100 * 60 + clock % 100).round(3),
        midnight=cells["date"].str.to_date("%d%m%y", strict=False).dt.epoch("s"),
        lon=pl.Series(lon, nan_to_null=True),
        lat=pl.Series(lat, nan_to_null=True),
    )


def _instants(sentences: pl.DataFrame, report: ReadLog) -> pl.DataFrame:
    """Merge the sentences that follow each other with one time."""
    instants = sentences.group_by(pl.col("clock").rle_id().alias("run"), maintain_order=True).agg(
        pl.exclude("valid").drop_nulls().first(), pl.col("valid").min()
    )
    report.reject("the receiver had no fix", int((instants["valid"] == 0).sum()))
    return instants.filter(pl.col("valid").ne_missing(0))


def _dated(instants: pl.DataFrame, file: str, report: ReadLog) -> pl.DataFrame:
    """Only RMC and ZDA have a date. Other instants take the day that keeps them nearest to one."""
    clock = pl.col("clock")
    stated = pl.col("midnight") + clock
    if instants["midnight"].count():
        before, after = stated.forward_fill(), stated.backward_fill()
        ahead_s, behind_s = (clock - before) % DAY_S, (after - clock) % DAY_S
        nearer = pl.when(behind_s < ahead_s).then(after - behind_s).otherwise(before + ahead_s)
        time = pl.coalesce(stated, nearer, after - behind_s)
    else:
        if (instants["valid"] == 1).any():
            report.warn("times", f"{file} has no dates, so its times count from 1 January 1970")
        time = clock + (clock.diff() < -DAY_S / 2).fill_null(False).cum_sum() * DAY_S
    instants = instants.with_columns(time_utc=(time * 1000).round().cast(pl.Datetime("ms")))
    return instants.filter(valid=1).select("lon", "lat", "time_utc", *_NAMES[-2:])
