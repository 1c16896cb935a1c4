"""Parses times and dates in the forms that people and tools write."""

import re
from collections.abc import Iterable
from datetime import date, timedelta
from typing import Literal, TypeAlias

import polars as pl

from waylore.errors import InputError
from waylore.trips.clock import DAY_S, zone_named
from waylore.trips.options import DATE_ORDERS
from waylore.trips.read_log import ReadLog

TimeKind: TypeAlias = Literal["instant", "date", "clock", "epoch", "serial", "elapsed"]
"""`clock` is a time of day, `serial` a spreadsheet's day number, `elapsed` seconds from zero."""
_SPREADSHEET_DAYS_TO_1970 = 25_569
_ISO_FORMATS = [  # the quickest to parse come first
    f"%Y-%m-%d{t}%H:%M:%S{fraction}{zone}"
    for fraction in ("", "%.3f", "%.f")
    for zone in ("Z", "", "%#z")
    for t in "T "
]
_COMPACT = r"^((?:19|20)\d\d[01]\d[0-3]\d)[T_ ]?([0-2]\d)([0-5]\d)([0-5]\d)?(\D.*)?$"
_CLOCK = (
    r"^(?:(?<date>.*?)[T\s_,:-]+)??(?<hour>[01]?\d|2[0-4]):(?<minute>[0-5]\d)"
    r"(?::(?<second>(?:[0-5]\d|60)(?:[.,]\d+)?))?\s*(?:(?<half>[AP])\.?\s?M\b\.?)?"
    r"\s*(?<zone>[A-Z]+(?:/[A-Z_]+)+|[A-Z]{1,5})?\s*(?:(?<sign>[+-])(?<hours>\d\d?):?(?<minutes>\d\d)?)?"
    r"(?:\s*[\[(].*[\])]|\s+[A-Z]{1,5})?(?<late>,?\s+\d[\d/.-]{3,})?$"
)
# Abbreviations with several meanings (CST, IST, BST, PST) are resolved only if they are local.
_ZONE_HOURS = {"Z": 0, "UTC": 0, "UT": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2}
_ZONE_HOURS |= {"EET": 2, "EEST": 3, "JST": 9, "EDT": -4, "MDT": -6, "PDT": -7, "MEZ": 1, "MESZ": 2}
_DAY_ZERO = r"^(1899-12-3[01]|1900-01-01)[T ]"
"""The date that spreadsheets and databases put before a time of day."""
_PAST_MIDNIGHT = r"^\s*(2[4-9]|[34]\d)(:[0-5]\d:[0-5]\d(?:\.\d+)?)\s*$"
"""A service day's clock runs on past midnight, as in 25:10:00."""
_MIDNIGHT = r"(?:[T ]|(\d{4}|[A-Za-z]{3}\d\d):)0?0:00(?::00)?(?:\.0+)?Z?$"
"""SAS puts a colon after the year, which is captured."""
_PARTS = ("year", "month", "day", "hour", "minute", "second")
_REWRITES = (
    (_COMPACT, "$1 $2:$3:$4$5"),
    (r"(:\d\d):(\D|$)", "$1$2"),
    (r"(?:\s|(-\d\d)-)(\d\d?)[.-](\d\d)[.-](\d\d(?:[.,]\d+)?(?: [AP]M)?)$", "$1 $2:$3:$4"),
    (r"(\d:\d\d:\d\d):(\d{3})", "$1.$2"),  # SQL Server
    (r"(?:^|\s)(\d\d?)\s?([AP]\.?M\.?)$", " $1:00 $2"),
    (r"(?:\bAM|上午|오전|午前)\s*(\d+:[\d:.]+)", " $1 AM"),
    (r"(?:\bPM|下午|오후|午後)\s*(\d+:[\d:.]+)", " $1 PM"),
    (r"(:\d\d(?:\.\d+)?(?: [AP]M)?)\s*\(([A-Z]{3,4}[\d:+-]*)\)$", "$1 $2"),
    (r"(\d)\s*(UHR|HRS?|H)$", "$1"),
)
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


def time_kind(cells: pl.Series) -> TimeKind | None:
    """The kind of time that most of a column's cells hold, or None."""
    if cells.dtype == pl.Datetime:
        return "clock" if cells.dt.year().max() in (1899, 1900) else "instant"
    if cells.dtype == pl.Duration:
        return "elapsed"
    if cells.dtype in (pl.Date, pl.Time):
        return "date" if cells.dtype == pl.Date else "clock"
    if not (cells.dtype.is_numeric() or cells.dtype == pl.String):
        return None
    cells = cells.drop_nulls().head(1000)
    numbers = _numbers(cells).drop_nulls()
    if len(numbers) > len(cells) / 2:
        return _kind_of_numbers(numbers)
    text = cells.cast(pl.String).str.replace(_DAY_ZERO, "").str.replace(_PAST_MIDNIGHT, "00$2")
    if text.str.contains(r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?Z?$").any():
        return "instant"
    parts = _standardised(text).str.extract_groups(_CLOCK).struct.unnest().drop_nulls("hour")
    if any(is_date(date) for date in _date_text(parts).drop_nulls().unique()):
        return "instant"
    if len(parts) > len(cells) / 2:
        return "clock"
    return "date" if sum(is_date(date) for date in text.head(20)) > min(len(text), 20) / 2 else None


def _kind_of_numbers(numbers: pl.Series) -> TimeKind:
    middle = numbers.sort()[len(numbers) // 2]
    if 19_700_101 <= middle <= 21_000_101 and is_date(f"{middle:.0f}"):
        return "date"
    if middle > 1e8:
        return "instant" if pl.Series([f"{middle:.0f}"]).str.contains(_COMPACT)[0] else "epoch"
    steps = numbers.unique().sort().diff().drop_nulls()
    # Days since 1900 from 1982 to 2064; as seconds, such steps would be too short for a receiver.
    # Sparser day numbers are recognised by long decimals that amount to whole seconds.
    whole_s, whole_ms = (((numbers * n + 0.01) % 1 < 0.02).all() for n in (DAY_S, 1000))
    days = (steps < 0.009).any() or (steps.is_empty() and middle % 1) or (whole_s and not whole_ms)
    if 30_000 < middle < 60_000 and days:
        return "serial"
    return "elapsed"


def read_times(cells: pl.Series, kind: TimeKind) -> pl.DataFrame:
    """`time` (seconds, null if unreadable), `naive`, `zone` and `date`, as in `rows.py`."""
    if isinstance(cells.dtype, pl.Datetime):
        return _frame(cells.dt.epoch("ms") / 1000, naive=cells.dtype.time_zone is None)
    if cells.dtype == pl.Duration:
        return _frame(cells.dt.total_milliseconds() / 1000, naive=False)
    if kind == "serial":
        # A day number with the usual ten decimals or fewer is only good to a fraction of a second.
        seconds = (_numbers(cells) - _SPREADSHEET_DAYS_TO_1970) * DAY_S
        return _frame(seconds.round(1), naive=True)
    if kind == "elapsed":
        return _frame(_numbers(cells), naive=False)
    if kind == "epoch":
        found = _frame(_epoch_seconds(_numbers(cells)), naive=False)
    else:
        found = _parse_iso(cells.cast(pl.String))
    if found["time"].null_count() == cells.null_count():
        return found
    rest = (found["time"].is_null() & cells.is_not_null()).arg_true()
    others = _parse_free_form(cells.gather(rest).cast(pl.String))
    return pl.DataFrame([column.scatter(rest, others[column.name]) for column in found])


def join_date(dates: pl.Series, clocks: pl.Series) -> pl.Series:
    """One text column from a date column and a time-of-day column."""
    if dates.dtype == pl.Datetime:
        dates = dates.dt.date()
    days = dates.cast(pl.String).str.replace(_MIDNIGHT, "$1")
    if time_kind(dates) == "elapsed":
        serials = _numbers(dates) - _SPREADSHEET_DAYS_TO_1970
        named = serials.cast(pl.Int32, strict=False).cast(pl.Date).cast(pl.String)
        days = named.zip_with(serials.is_between(0, 40_000), days.str.zfill(6))
    kind = time_kind(clocks)
    if kind == "elapsed" and is_day_fraction(clocks):
        clocks = as_durations(_numbers(clocks) * DAY_S)
    if clocks.dtype == pl.Duration:
        clocks, kind = clocks.dt.total_nanoseconds().cast(pl.Time, strict=False), "clock"
    text = clocks.dt.to_string() if clocks.dtype == pl.Time else clocks.cast(pl.String)
    text = text.str.strip_chars().str.replace(_DAY_ZERO, "")
    if kind == "elapsed":  # loggers write 63401 for 06:34:01
        text = ("00000" + text).str.replace(r"^0*(\d\d)(\d\d)(\d\d(?:\.\d+)?)$", "$1:$2:$3")
    return (days.str.strip_chars() + " " + text).alias(clocks.name)


def is_day_fraction(cells: pl.Series) -> bool:
    """Whether numbers are times of day as a spreadsheet keeps them: 0.5 for noon."""
    return cells.dtype != pl.Duration and _numbers(cells).is_between(0, 1, "left").all()


def is_hhmmss(cells: pl.Series) -> bool:
    """Whether numbers are times of day written as hhmmss."""
    text = cells.drop_nulls().cast(pl.String)
    packed = text.str.contains(r"^\d{0,2}[0-5]\d[0-5]\d(\.\d+)?$|^[0-5]?\d?[0-5]?\d$")
    return bool(packed.all() and (text.str.len_chars() >= 5).sum() > len(text) / 2)


def is_since_midnight(cells: pl.Series) -> bool:
    """Whether numbers are seconds of the day. A count from zero starts there and ends sooner."""
    if cells.dtype == pl.Duration or time_kind(cells) != "elapsed" or is_hhmmss(cells):
        return False
    seconds = _numbers(cells)
    late = (seconds > 60).all() or (seconds > 0.9 * DAY_S).any()
    return late and seconds.is_between(0, 2 * DAY_S).all()


def is_at_midnight(cells: pl.Series) -> bool:
    """Whether instants are all at midnight, and so stand for dates."""
    return cells.drop_nulls().head(1000).cast(pl.String).str.contains(_MIDNIGHT).all()


def wrap_clocks(clocks: pl.Series) -> tuple[pl.Series, pl.Series | float]:
    """Times of day that may run past midnight, as times of their own day and seconds to add."""
    if clocks.dtype == pl.Duration:
        milliseconds = clocks.dt.total_milliseconds()
        within = milliseconds % (DAY_S * 1000)
        return within.cast(pl.Duration("ms")), (milliseconds - within) / 1000
    if clocks.dtype != pl.String or not clocks.str.contains(_PAST_MIDNIGHT).any():
        return clocks, 0.0
    late = clocks.str.extract_groups(_PAST_MIDNIGHT).struct
    wrapped = (late[0].cast(pl.Int8) - 24).cast(pl.String) + late[1]
    return wrapped.fill_null(clocks).alias(clocks.name), late[0].is_not_null() * float(DAY_S)


def as_durations(seconds: pl.Series) -> pl.Series:
    """Seconds as a Duration column, which `join_date` cannot mistake for hhmmss."""
    return (_numbers(seconds) * 1000).round().cast(pl.Duration("ms"))


def has_other_epoch(counts: pl.Series) -> bool:
    """Whether most counts, if from 1970, fall outside this century, as Apple's and .NET's do."""
    years = 1970 + _epoch_seconds(_numbers(counts)).drop_nulls() / (365.25 * DAY_S)
    return years.is_between(1999.9, 2100).sum() < len(years) / 10


def join_parts(batch: pl.DataFrame) -> pl.DataFrame:
    """A table with a `time` column, if it has its times only as year, month and so on."""
    names = {name.strip().lower(): name for name in batch.columns}
    if not names.keys() >= set(_PARTS[:5]) or any(re.search("time|date", n) for n in names):
        return batch
    parts = (
        pl.col(names[part]).cast(pl.String).str.strip_chars().str.strip_suffix(".0").str.zfill(2)
        if part in names
        else pl.lit("00")
        for part in _PARTS
    )
    return batch.with_columns(time=pl.format("{}-{}-{} {}:{}:{}", *parts))


def _frame(seconds: pl.Series, naive: bool) -> pl.DataFrame:
    unknown = pl.lit(None, pl.String)
    return seconds.to_frame("time").with_columns(naive=naive, zone=unknown, date=unknown)


def _numbers(cells: pl.Series) -> pl.Series:
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.null_count() > cells.null_count():
        text = cells.str.strip_chars().str.replace_all(r"[,. \u00a0\u202f](\d{3})\b", "$1")
        grouped = cells.str.contains(r"^\s*\d{1,3}([,. \u00a0\u202f]\d{3}){3,}\s*$")
        text = text.zip_with(grouped, cells.str.strip_chars().str.replace(",", "."))
        numbers = text.cast(pl.Float64, strict=False)
    return numbers.set(~numbers.is_finite(), None)


def _epoch_seconds(numbers: pl.Series) -> pl.Series:
    """From 1973 to 5138, the size of a count since 1970 tells its unit."""
    count = pl.first()
    unit = pl.when(count < 1e11).then(1).when(count < 1e14).then(1e3).when(count < 1e17).then(1e6)
    return numbers.to_frame().select((count / unit.otherwise(1e9)).round(3)).to_series()


def _parse_iso(text: pl.Series) -> pl.DataFrame:
    """The fast path: parse ISO 8601 in the format that most of a sample of cells have."""
    sample = text.gather_every(len(text) // 20 + 1).drop_nulls()
    for form in _ISO_FORMATS:
        if sample.str.to_datetime(form, strict=False).count() > 0.8 * len(sample):
            parsed = text.str.to_datetime(form, time_unit="ms", strict=False, cache=False)
            parsed = parsed.set(text.str.slice(4, 1) != "-", None)  # %Y would take the 24 of 24-01
            return _frame(parsed.dt.epoch("ms") / 1000, naive=form[-1] not in "Zz")
    return _frame(pl.repeat(None, len(text), dtype=pl.Float64, eager=True), naive=False)


def _standardised(text: pl.Series) -> pl.Series:
    if text.str.contains(r"^[0-9/.-]+ [0-9]+:[0-9:]*[0-9]( [AP]M)?$").all():
        return text
    text = text.str.normalize("NFKC").str.strip_chars().str.to_uppercase()
    for pattern, spelling in _REWRITES:
        text = text.str.replace(pattern, spelling)
    return text


def _date_text(parts: pl.DataFrame) -> pl.Series:
    date = pl.concat_str("date", "late", ignore_nulls=True).str.strip_chars()
    return parts.select(date.replace("", None)).to_series()


def _parse_free_form(text: pl.Series) -> pl.DataFrame:
    """Parse the time of day, less any offset. The date stays text until all dates are known."""
    cells = text.unique()
    tidied = _standardised(cells)
    # Midnight is often written as the date alone.
    tidied = tidied.zip_with(tidied.str.contains(":"), tidied + " 00:00")
    parts = tidied.str.extract_groups(_CLOCK).struct.unnest()
    hour, minute, second, hours, minutes = (
        pl.col(name).str.replace(",", ".").cast(pl.Float64, strict=False)
        for name in ("hour", "minute", "second", "hours", "minutes")
    )
    afternoon = pl.col("half").replace_strict({"A": 0, "P": 12}, default=None)
    clock = (hour % 12 + afternoon).fill_null(hour) * 3600 + minute * 60 + second.fill_null(0)
    ahead = (hours * 3600 + minutes.fill_null(0) * 60) * (pl.col("sign") + "1").cast(pl.Float64)
    ahead = ahead.fill_null(pl.col("zone").replace_strict(_ZONE_HOURS, default=None) * 3600)
    date = _date_text(parts)
    known = parts.select(
        cell=cells,
        time=pl.when(date.is_not_null()).then(clock - ahead.fill_null(0)),
        naive=ahead.is_null(),
        zone=pl.when(ahead.is_null()).then("zone"),
        date=date,
    )
    return text.to_frame("cell").join(known, "cell", "left", maintain_order="left").drop("cell")


def with_header_zone(times: pl.DataFrame, header: str) -> pl.DataFrame:
    """Apply the zone that a column's name states, as in time_utc or Time (GMT+8)."""
    if found := re.search(
        r"(?i)(?:UTC(?!ome|h)|GMT)\s?([+-](?:0?\d|1[0-4])(?::?[0-5]\d)?\b)?", header
    ):
        ahead = zone_named(found[1] or "+0").utcoffset(None) or timedelta()
        shift_s = pl.col("naive") * ahead.total_seconds()
        return times.with_columns(pl.col("time") - shift_s, naive=False)
    if found := re.search(r"[(\[]([A-Z]{2,3}T)[)\]]", header):
        return times.with_columns(pl.col("zone").fill_null(found[1]))
    return times


def is_date(text: str) -> bool:
    """Whether the text is a date in any order."""
    return bool(_interpretations(text))


def read_dates(texts: Iterable[str], order: str | None, report: ReadLog) -> dict[str, float]:
    """Each date's midnight in seconds since 1970. All dates together decide day or month first."""
    readings = {text: found for text in sorted(texts) if (found := _interpretations(text))}
    ambiguous = {text: found for text, found in readings.items() if "any" not in found}
    chosen = _choose_order(ambiguous, order) if ambiguous else "any"
    if ambiguous:
        report.note("dates", _ORDER_NAMES[chosen])
    return {
        text: float(((found.get("any") or found[chosen]) - date(1970, 1, 1)).days * DAY_S)
        for text, found in readings.items()
    }


def _choose_order(readings: dict[str, dict[str, date]], given: str | None) -> str:
    misfit = {
        order: next((text for text, found in readings.items() if order not in found), None)
        for order in DATE_ORDERS
    }
    fitting = [order for order in DATE_ORDERS if misfit[order] is None]
    if not fitting:
        raise InputError(
            f"The dates mix orders: {misfit['dmy']} is not day first and {misfit['mdy']} is not "
            "month first. Write them all one way, such as 2024-01-31."
        )
    if given is not None:
        if given not in fitting:
            raise InputError(f"The date {misfit[given]} does not fit `date_order={given!r}`.")
        return given
    # Countries that write dates with dots put the day first.
    if "dmy" in fitting and all("." in text for text in readings):
        return "dmy"
    for text, found in readings.items():
        if len({found[order] for order in fitting}) > 1:
            ways = (f"{found[o].day} {found[o]:%B %Y} (`date_order={o!r}`)" for o in fitting)
            raise InputError(
                f"The date {text} is ambiguous: say whether it is {' or '.join(ways)}."
            )
    return fitting[0]


def _interpretations(text: str) -> dict[str, date]:
    """The date in each order that fits the text, or under "any" if it is unambiguous."""
    numbers = re.findall(r"\d+", text)
    months = [word[:3] for word in re.findall(r"[A-Z]+", text.upper()) if word[:3] in _MONTHS]
    if len(numbers) == 1 and (packed := re.fullmatch(r"(\d{4}|\d\d)(\d\d)(\d\d)", text)):
        numbers = list(packed.groups())
    if len(months) == 1 and len(numbers) == 2:
        day, year = numbers if len(numbers[0]) <= 2 else numbers[::-1]
        ways = {"any": (year, str(_MONTHS.index(months[0]) + 1), day)}
    elif len(numbers) == 3 and not months:
        a, b, c = numbers
        ways = {"any": (a, b, c)} if len(a) == 4 else {"dmy": (c, b, a), "mdy": (c, a, b)}
        if len(a) == len(b) == len(c) == 2:
            ways["ymd"] = (a, b, c)
    else:
        return {}
    return {order: found for order, parts in ways.items() if (found := _date(*parts))}


def _date(year: str, month: str, day: str) -> date | None:
    if len(year) not in (2, 4) or len(month) > 2 or len(day) > 2:
        return None
    century = 0 if len(year) == 4 else 1900 if int(year) >= 70 else 2000
    try:
        return date(century + int(year), int(month), int(day))
    except ValueError:
        return None
