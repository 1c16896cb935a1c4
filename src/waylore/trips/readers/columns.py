"""Infers the role of each column from its name and its first cells, and parses ids."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import TypeAlias

import polars as pl

from waylore.errors import InputError
from waylore.trips.options import ANY_ID
from waylore.trips.readers.coordinates import hemisphere_signs, is_encoded_polyline
from waylore.trips.readers.frames import NoPositionsError
from waylore.trips.readers.times import (
    is_at_midnight,
    is_day_fraction,
    is_hhmmss,
    is_since_midnight,
    time_kind,
)


def _id_names(stems: str) -> str:
    forms: tuple[str, ...] = ("{}id", "id{}", "{}", "{}no", "{}nr", "{}number", "{}uuid", "{}name")
    forms += ("{}key", "{}ref", "{}code", "{}tag", "{}reg", "{}registration")
    return " ".join(form.format(stem) for stem in stems.split() for form in forms)


NamedColumns: TypeAlias = Mapping[str, str | None]
_RECEIVER_TIMES = "fixtime gpstime gpstimestamp gpsdatetime devicetime eventtime"
_ROLE_NAMES = {
    "lon": "lon longitude lng long longitud longitudine längengrad 经度 経度"
    " x easting xcoord pointx",
    "lat": "lat latitude latitud latitudine breitengrad 纬度 緯度 y northing ycoord pointy",
    "geometry": "geometry geom wkt polyline thegeom wkbgeometry geometrywkt shape polyline5"
    " polyline6 encodedpolyline summarypolyline mapsummarypolyline overviewpolyline encodedpath",
    "trip_id": "tripidperformed "
    + _id_names("trip traj trajectory journey ride")
    + " tripidscheduled gtfstripid eventnotrip datedvehiclejourneyref"
    + " trackid trackfid tid orderid bookingid track trackname trackno tracknumber sessionid",
    "driver": _id_names("driver user person participant courier rider") + " uid 司机id",
    "vehicle": _id_names("vehicle taxi cab car truck van bus bike device tracker asset veh")
    + " unitid imei vin plate licenseplate licenceplate numberplate registration 车牌号"
    " platenumber regno unit unitname unitno fahrzeug kennzeichen matricula",
    "mode": "mode transportmode transportationmode travelmode modeoftransport",
    "occupied": "occupied occupancy isoccupied occupancystatus hired haspassenger passenger"
    " 载客状态",
    "departure": "departure departuretime depart departat departsat starttime startedat start"
    " startdatetime startdate",
    "service_date": "servicedate serviceday startdate tripstartdate operatingdate operatingday"
    " operationdate opddate dataframeref betriebstag",
    "time": f"time timestamp datetime trackedat {_RECEIVER_TIMES} recordedat "
    "ts tst t utc epoch unixtime unix localtime zeit zeitstempel hora heure 时间 "
    "timeofday secondsofday secondssincemidnight",
    "zone": "timezone tz tzid zoneoffset "
    + " ".join(
        f"{zone}{offset}{unit}"
        for zone in ("utc", "gmt", "tz", "timezone")
        for offset in ("offset", "ofst", "off", "diff")
        for unit in ("", "h", "hours", "min", "mins", "minutes")
    )
    + " offsetfromutc offset timeoffset",
    "half": "ampm meridiem",
}
_UNIT = r"(utc|gmt|local|iso|unix|epoch|ms|millis|s|secs?|seconds|deg|degrees|dd|wgs84|e[67])$"
_AXIS_WORDS = {"lon": {"lon", "lng", "long", "longitude"}, "lat": {"lat", "latitude"}}
_NOT_THE_FIX = r"pickup|dropoff|start|^end|end$|origin(?!al)|dest|depot|home|err|accuracy|sigma|std"
_PLAIN_OFFSET = r"^([+-]\d\d:\d\d|(UTC|GMT)\s?([+-][\d:]+)?)$"
_WHOLE_TIMES = ("instant", "epoch", "serial")
_TIME_WORDS = r"time|date|epoch|stamp|utc|zeit|tm$"
_TIME_SUFFIX = r"(time|datetime|timestamp|at|ts|dt)(utc|local)?$"
_HEMISPHERE_NAMES = {
    "lon": r"ew|we|eastwest|(lon|lng|long|longitude)(ew|ref|dir|hem).*",
    "lat": r"ns|northsouth|(lat|latitude)(ns|ref|dir|hem).*",
}
_OCCUPIED = "1 1.0 true t yes y on occupied hired busy 重车 载客"
_VACANT = "0 0.0 false f no n off vacant free empty 空车"
_OCCUPANCY = dict.fromkeys(_OCCUPIED.split(), True) | dict.fromkeys(_VACANT.split(), False)
END_ROLES = ("origin_lon", "origin_lat", "destination_lon", "destination_lat")
_LON, _LAT = "(?:longitude|long|lon|lng)", "(?:latitude|lat)"
_AXES = {
    "lon": f"(?:{_LAT}?{_LON}|{_LON}{_LAT}|x)",
    "lat": f"(?:{_LON}?{_LAT}|{_LAT}{_LON}|y)",
}
_ENDS = {
    "origin": "(?:origin|orig|o|from|start|pickup|source|src)",
    "destination": "(?:destination|dest|dst|d|to|end|dropoff|target)",
}
_HEADED_FOR = "(?:destination|dest|dst|to|dropoff)"
"""Beside a fix's own position, dx is a difference and end_lon the end of a step."""
_BOTH = f"(?:location|position|coordinates|coords|gps|point)?(?:{_LAT}{_LON}|{_LON}{_LAT})"
_FIXES_AS_SHAPES = {"trip_id", "time", "geometry"}
_PAIRS = ("lat_lon", "lon_lat")
_ROUNDED = r"^\s*\d([.,]\d{1,7})?E\+(09|[1-9]\d)\s*$"
"""How a spreadsheet saves a long number, having lost its last digits."""
_MISSING = ["", "NULL", "\\N", "#N/A", "<NA>", "NaN"]
_MISSING_AMONG_NUMBERS = ["NA", "N/A", "nan", "null", "None"]
"""Among names, these may be someone's initials."""


@lru_cache(maxsize=4096)
def normalise(name: str) -> str:
    """A name in lower case, without brackets and their content, spaces or punctuation."""
    name = unicodedata.normalize("NFKC", name).lower()
    return re.sub(r"[\W_]", "", re.sub(r"(?<=\w)\s*[(\[].*?[)\]]", "", name))


def name_words(name: str) -> set[str]:
    """The words of a name in snake case, camel case or prose."""
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def position_roles(names: Sequence[str], given: NamedColumns) -> dict[str, str]:
    """The `lon` and `lat` columns or else the `geometry` column or a route's ends; or nothing."""
    for role in filter(given.get, _PAIRS):
        return {axis: name for name in named_for(role, names, given)[:1] for axis in _AXES}
    found = {role: named_for(role, names, given) for role in ("lon", "lat", "geometry")}
    ends = {} if given.get("lon") else _end_roles(names, given)
    apart = found["lon"] and found["lat"] and found["lon"] != found["lat"]
    if apart and not given.get("geometry") and found["lon"][0] not in ends.values():
        return {"lon": found["lon"][0], "lat": found["lat"][0]}
    if found["geometry"] and not _is_lat_first(found["geometry"][0]):
        return {"geometry": found["geometry"][0]}
    # One column may hold both, if its name gives their order. Alone, "lat lon" is two columns.
    pair = _first(names, _BOTH) if len(names) > 1 else None
    pair = next(iter(found["geometry"]), pair)
    return ends or ({"lon": pair, "lat": pair} if pair else {})


def find_roles(sample: pl.DataFrame, given: NamedColumns, file: str) -> dict[str, str]:
    """The column for each role. `generic_id` is a column named just `id`."""
    names, sample = sample.columns, _without_now(sample, given)
    given = _with_any_id(names, given)
    for role, name in given.items():
        if name and not named_for(role, names, given):
            raise InputError(f"{file} has no column {name!r} for {role}. {_listing(names)}")
    shapes = [
        name for name in named_for("geometry", names, given) if _prefers_geometry(sample[name])
    ]
    is_named = any(map(given.get, ("lon", *_PAIRS)))
    roles = position_roles(shapes[:1] if shapes and not is_named else names, given)
    if not roles:
        raise missing_position(file, names)
    for role in ("departure", "driver", "mode", "occupied", "trip_id", "vehicle"):
        free = [name for name in named_for(role, names, given) if name not in roles.values()]
        fitting = [name for name in free if role in given or _fits(role, sample[name], file)]
        roles |= {role: fitting[0]} if fitting else {}
    if "trip_id" not in given and normalise(roles.get("trip_id", "")) == "sessionid":
        # A single session is just the one in which a fleet's log was made or exported.
        is_fleet = roles.keys() & {"driver", "vehicle"} or "id" in map(normalise, names)
        if is_fleet and sample[roles["trip_id"]].n_unique() == 1:
            del roles["trip_id"]
    if "trip_id" in roles and "occupied" not in given:
        roles.pop("occupied", None)
    departures = sample[roles["departure"]] if "departure" in roles else None
    zones = _zone_role(sample.drop(roles.values()), given)
    roles |= _time_roles(sample.drop(*roles.values(), *zones.values()), given, file, departures)
    if roles.get("time") == roles.get("departure"):
        roles.pop("departure", None)
    if roles.keys() & {"time", "departure"}:
        halves = [n for n in named_for("half", names, given) if sample[n].dtype == pl.String]
        roles |= zones | ({"half": halves[0]} if halves and sample[halves[0]].count() else {})
    roles |= _run_roles(sample, roles, given)
    roles |= _destination_roles(sample, roles, given)
    if "trip_id" not in roles and "trip_id" not in given:
        roles |= _generic_id(sample, roles, file)
        # In a timed log, a route is a bus line that is driven again and again.
        routes = [name for name in names if normalise(name) in ("routeid", "route", "shapeid")]
        if routes and "time" not in roles and _fits("trip_id", sample[routes[0]], file):
            roles = {role: name for role, name in roles.items() if role != "generic_id"}
            roles["trip_id"] = routes[0]
    return roles | _hemisphere_roles(sample, roles)


def _zone_role(unused: pl.DataFrame, given: NamedColumns) -> dict[str, str]:
    """The column that names each time's zone, or gives its offset from UTC."""
    for name in named_for("zone", unused.columns, given):
        cells = unused[name].drop_nulls().head(1000)
        if not len(cells) or not (cells.dtype == pl.String or cells.dtype.is_numeric()):
            continue
        vague = "zone" not in given and re.sub(_UNIT, "", normalise(name)).endswith("offset")
        vague = vague and not re.search("utc|gmt|tz|zone", name.lower())
        if not vague or cells.cast(pl.String).str.contains(_PLAIN_OFFSET).all():
            return {"zone": name}
    return {}


def _run_roles(sample: pl.DataFrame, roles: dict[str, str], given: NamedColumns) -> dict[str, str]:
    """The columns that tell apart the runs of a trip id: a service date, or else any date."""
    if not roles.keys() >= {"trip_id", "time", "lon"} and not roles.keys() >= _FIXES_AS_SHAPES:
        return {}
    for name in named_for("service_date", sample.columns, given):
        if "service_date" in given or _is_dates(sample[name]):
            # In GTFS Realtime, the runs of a trip by frequency differ only in start_time.
            starts = [n for n in sample.columns if normalise(n) in ("starttime", "tripstarttime")]
            starts = [n for n in starts if n != roles["time"] and time_kind(sample[n]) == "clock"]
            return {"service_date": name} | ({"service_start": starts[0]} if starts else {})
    dates = [name for name in sample.columns if normalise(name) in ("date", "day")]
    dates = [roles["date"]] if "date" in roles else [n for n in dates if _is_dates(sample[n])]
    return {"day": dates[0]} if dates and "service_date" not in given else {}


def _is_dates(cells: pl.Series) -> bool:
    kind = time_kind(cells)
    return kind == "date" or (kind == "instant" and is_at_midnight(cells))


def _with_any_id(names: list[str], given: NamedColumns) -> NamedColumns:
    """With `ANY_ID` replaced by the likeliest column of ids or names, if there is one."""
    if given.get("trip_id") != ANY_ID:
        return given
    ids = [name for name in names if normalise(name) == "id"]
    ids += [
        name
        for name in names
        if re.search(r"(?i)[\W_]id$|^(name|label|depot|store|stop|site|zone|customer)$", name)
    ]
    return {**given, "trip_id": next(iter(ids), "")}


def is_now(cells: pl.Series) -> pl.Series:
    """Whether each cell of a text column says "now"."""
    return cells.str.contains(r"(?i)^\s*now\s*$").fill_null(False)


def _without_now(sample: pl.DataFrame, given: NamedColumns) -> pl.DataFrame:
    """A sample whose departures are judged by their other cells, or else look like instants."""
    names = named_for("departure", sample.columns, given)
    if "lon" not in position_roles(sample.columns, given):
        names += named_for("time", sample.columns, given)
    for name in names:
        if sample[name].dtype == pl.String and (now := is_now(sample[name])).any():
            stand_in = "2000-01-01T00:00:00Z" if now.sum() == sample[name].count() else None
            sample = sample.with_columns(sample[name].set(now, stand_in))
    return sample


def missing_position(file: str, names: Sequence[str]) -> InputError:
    """The error for a table without coordinates."""
    return NoPositionsError(
        f"{file} needs the columns lon and lat, or a geometry. {_listing(names)} "
        'Name them with `columns={"lon": NAME}` and `columns={"lat": NAME}`; '
        "without a header, NAME is the column's number. "
        'If one column holds both, pass `columns={"lat_lon": NAME}`, or the same for lon_lat '
        "or geometry."
    )


def occupancy(cells: pl.Series) -> pl.Series:
    """Parse each cell as occupied or vacant. A number above zero means occupied."""
    text = cells.cast(pl.String).str.strip_chars().str.to_lowercase()
    said = text.replace_strict(_OCCUPANCY, default=None, return_dtype=pl.Boolean)
    return said.fill_null(text.cast(pl.Float64, strict=False) > 0)


def _listing(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:30]) for name in names[:30])
    return f"Found: {shown}{', ...' if len(names) > 30 else ''}." if names else "Found none."


def named_for(role: str, names: Sequence[str], given: NamedColumns) -> list[str]:
    """The columns whose names match a role, best match first."""
    if role in given:
        wanted = given[role]
        alike = [name for name in names if wanted and normalise(name) == normalise(wanted)]
        return [wanted] if wanted in names and wanted else alike
    usual = _ROLE_NAMES.get(role, role).split()
    free = [name for name in names if name not in given.values()]
    ranked = []
    for name in free:
        forms = (normalise(name), re.sub(_UNIT, "", normalise(name)))
        ranked += [(usual.index(form), name) for form in forms if form in usual][:1]
    found = [name for _, name in sorted(ranked, key=lambda pair: pair[0])]
    if role == "departure" and not found:
        return _pickup_time(free)
    if role in _AXIS_WORDS and not (found and len(normalise(found[0])) > 1):
        wordy = [name for name in free if name_words(name) & _AXIS_WORDS[role] and len(name) < 40]
        other = f"^({_HEMISPHERE_NAMES[role]})$|{_NOT_THE_FIX}"
        lettered = [name for name in wordy if re.search(r"(?i)\b(N/S|E/W)\b", name)]
        wordy = [name for name in wordy if not re.search(other, normalise(name))] or lettered
        if len(wordy) > 1 and not found:
            wordy = [name for name in wordy if "to" not in name_words(name)]
        return wordy if len(wordy) == 1 else found
    return found


def _pickup_time(names: Sequence[str]) -> list[str]:
    """The pickup time column, if there is exactly one and also a dropoff time column."""
    pickups, dropoffs = (
        [name for name in names if re.search(f"({end}){_TIME_SUFFIX}", normalise(name))]
        for end in ("pickup|tripstart", "dropoff|tripend")
    )
    return pickups if len(pickups) == 1 and dropoffs else []


def _prefers_geometry(shapes: pl.Series) -> bool:
    """Prefer a geometry that has a CRS, or holds lines: lon and lat are then only one end."""
    if shapes.dtype != pl.String:
        return shapes.dtype == pl.Binary
    lines = shapes.head(100).str.contains(r"^\s*(\[\s*\[|(MULTI)?LINESTRING)").any()
    return lines or ("polyline" in normalise(shapes.name) and is_encoded_polyline(shapes))


def _fits(role: str, cells: pl.Series, file: str) -> bool:
    """Whether a column's values are plausible for the role that its name suggests."""
    if cells.dtype.is_nested() or cells.null_count() == len(cells):
        return False
    name = normalise(cells.name)
    if role == "occupied":
        said = cells.drop_nulls().head(1000).cast(pl.String).str.strip_chars().str.to_lowercase()
        return said.is_in(list(_OCCUPANCY)).sum() >= 0.9 * len(said)
    if cells.dtype == pl.Boolean:
        return False
    if role == "departure":
        if name == "startdate":
            return time_kind(cells) in _WHOLE_TIMES and not is_at_midnight(cells)
        return time_kind(cells) in _WHOLE_TIMES or "depart" in name
    if name == "track":  # receivers use the word for the heading
        return cells.dtype == pl.String and not cells.str.contains(r"^\d+([.,]\d+)?$").any()
    if name == "uid" and cells.n_unique() == len(cells) > 20:  # a message's own id
        return False
    text = read_ids(cells, file).drop_nulls().head(1000).cast(pl.String)
    if role == "mode" and text.str.contains("^[23][dD]").any():  # a 2D or 3D fix
        return False
    # An odometer is called Trip too.
    is_odometer = name == "trip" and (
        name_words(cells.name) & {"km", "mi", "miles", "m"}
        or text.str.contains(r"^\d+[.,]\d*[1-9]$").any()
    )
    return len(text) > 0 and not is_odometer


def _time_roles(
    sample: pl.DataFrame, given: NamedColumns, file: str, departures: pl.Series | None
) -> dict[str, str]:
    """The `time` column, and the `date` column if it or the departure holds only times of day."""
    named = named_for("time", sample.columns, given)
    if "time" in given and not named:
        return {}
    named = [name for name in named if sample[name].null_count() < len(sample)]
    kinds = {name: time_kind(sample[name]) for name in named}
    whole = [name for name in named if kinds[name] in _WHOLE_TIMES]
    if whole and not given.get("date"):
        # Beside the receiver's own time, a plain timestamp is when a server got the message.
        own = [
            n for n in whole if normalise(n) in _RECEIVER_TIMES.split() and kinds[n] == "instant"
        ]
        return {"time": (own or whole)[0]}
    kinds = {cells.name: time_kind(cells) for cells in sample}
    clocks = named or [name for name, kind in kinds.items() if kind == "clock"]
    clocks = [name for name in clocks if kinds[name] in ("clock", "elapsed")]
    dates = named_for("date", sample.columns, given)
    dated = (name for name, kind in kinds.items() if kind in ("date", "instant"))
    dates += [name for name in dated if "date" not in given and _is_dates(sample[name])]
    if dates and not clocks and all(kinds[n] not in _WHOLE_TIMES or n in dates for n in kinds):
        clocks = [name for name in kinds if _counts_the_day(sample[name])]
    if departures is not None and dates and not named and time_kind(departures) == "clock":
        return {"date": dates[0]}
    if clocks and dates and (given.get("date") or _is_time_of_day(sample[clocks[0]], departures)):
        # A local time goes with the local date.
        date = max(dates, key=lambda name: len(name_words(name) & name_words(clocks[0])))
        return {"time": clocks[0], "date": date}
    timely = {n for n in kinds if re.search(_TIME_WORDS, normalise(n)) or "at" in name_words(n)}
    counts = {name for name in timely if kinds[name] in ("epoch", "serial")}
    others = [name for name, kind in kinds.items() if kind == "instant" or name in counts]
    if departures is not None:
        # A start time is not a planned departure if rows have their own times, or own starts.
        starts = departures.n_unique()
        if "departure" in given or "depart" in normalise(departures.name):
            others = []
        elif starts > max(0.9 * len(sample), 2) and not named:
            others = [departures.name]
        else:
            others = [name for name in others if sample[name].n_unique() > 2 * starts]
        clocks = []
    if "time" in given or not others:
        return {"time": (named or clocks)[0]} if named or clocks else {}
    if len(others) > 1:
        raise InputError(
            f"{file} has several columns of times. {_listing(others)} "
            'Choose one with `columns={"time": NAME}`.'
        )
    return {"time": others[0]}


def _counts_the_day(cells: pl.Series) -> bool:
    """Whether a column with a name such as ACT_TIME holds seconds since midnight, or hhmmss."""
    if "time" not in name_words(cells.name) or time_kind(cells) != "elapsed":
        return False
    late = (cells.cast(pl.Float64, strict=False) > 3600).sum() > cells.count() / 2
    return late and cells.n_unique() > 1 and (is_hhmmss(cells) or is_since_midnight(cells))


def _is_time_of_day(cells: pl.Series, departures: pl.Series | None) -> bool:
    """Whether cells are times of day, such as 08:00 or hhmmss, and not a count from zero."""
    if time_kind(cells) == "clock" or cells.dtype == pl.Duration or is_day_fraction(cells):
        return True
    return is_hhmmss(cells) or (departures is None and is_since_midnight(cells))


def _generic_id(sample: pl.DataFrame, roles: dict[str, str], file: str) -> dict[str, str]:
    """A column called just `id`, unless it numbers the rows."""
    free = [name for name in sample.columns if name not in roles.values()]
    found = [
        name for name in free if normalise(name) == "id" and _fits("trip_id", sample[name], file)
    ]
    if not found:
        return {}
    owners = [roles[role] for role in ("driver", "vehicle") if role in roles]
    rows = sample.select(*set(roles.values()), found[0]).unique()
    numbers_rows = rows.select(found[0], *owners).n_unique() > 0.9 * len(rows)
    if numbers_rows and (owners or not _has_own_destinations(sample, roles)):
        return {}
    return {"generic_id": found[0]}


def _has_own_destinations(sample: pl.DataFrame, roles: dict[str, str]) -> bool:
    """Whether the rows are headed for different places, which are not just the next fixes."""
    if not roles.keys() >= {"lon", "destination_lon"}:
        return False
    here, there = (sample[roles[role]].cast(pl.String) for role in ("lon", "destination_lon"))
    return there.drop_nulls().n_unique() > len(sample) / 2 > (there == here.shift(-1)).sum()


def _hemisphere_roles(sample: pl.DataFrame, roles: dict[str, str]) -> dict[str, str]:
    """Columns of N/S and E/W, by name or as a pair: one alone may be a heading."""
    if "lon" not in roles:
        return {}
    found, named = {}, {}
    head = sample.drop(roles.values()).select(pl.col(pl.String)).head(1000)
    head = pl.DataFrame([cells for cells in head if cells.str.contains(r"(?i)^\s*[NSEW]").any()])
    for axis, pattern in _HEMISPHERE_NAMES.items():
        place = sample.columns.index(roles[axis])
        for name in sorted(head.columns, key=lambda n: -abs(sample.columns.index(n) - place - 0.1)):
            if hemisphere_signs(head[name], axis).count() > 0.7 * head[name].count():
                if not name_words(name) & {"heading", "course", "bearing", "wind"}:
                    found[f"{axis}_hemisphere"] = name
                if re.fullmatch(pattern, normalise(name)):
                    named[f"{axis}_hemisphere"] = name
    return found | named if len(set(found.values())) == 2 else named


def _end_roles(
    names: Sequence[str], given: NamedColumns, ends: Mapping[str, str] = _ENDS
) -> dict[str, str]:
    """The columns of these ends of a route, if all are there."""
    found = {}
    for (end, stem), (axis, ending) in product(ends.items(), _AXES.items()):
        role = f"{end}_{axis}"
        usual = _first(names, f"{stem}{ending}|{ending}{stem}")
        if name := next(iter(named_for(role, names, given)), None) if role in given else usual:
            found[role] = name
    return found if len(found) == 2 * len(ends) else {}


def _destination_roles(
    sample: pl.DataFrame, roles: dict[str, str], given: NamedColumns
) -> dict[str, str]:
    """The columns that say where a trip under way is going."""
    if "time" not in roles or roles.keys() & END_ROLES:
        return {}
    unused = sample.drop(roles.values())
    names = [c.name for c in unused if c.dtype == pl.String or c.dtype.is_numeric()]
    return _end_roles(names, given, {"destination": _HEADED_FOR})


def _is_lat_first(name: str) -> bool:
    return bool(re.search(_LAT + _LON, _letters(name)))


def split_pair(cells: pl.Series, axis: str, given: NamedColumns) -> pl.Series:
    """One coordinate from cells such as "41.15, -8.61", "(41,15; -8,61)" or "POINT(41.1 -8.6)"."""
    lat_first = not given.get("lon_lat") and (given.get("lat_lon") or _is_lat_first(cells.name))
    place = int((axis == "lat") != bool(lat_first))
    if cells.dtype.is_nested():
        return cells.cast(pl.List(pl.Float64)).list.get(place, null_on_oob=True)
    text = cells.cast(pl.String).str.replace(r"(?i)^\s*(POINT|geo:)", "").str.strip_chars(" ()[]")
    # Take the first mark that gives two parts: a comma may be decimal, a space inside an angle.
    splits = (pl.first().str.split(mark) for mark in (";", ", ", ",", " "))
    halves = (pl.when(s.list.len() == 2).then(s.list.get(place, null_on_oob=True)) for s in splits)
    return text.to_frame().select(pl.coalesce(halves)).to_series()


def _first(names: Sequence[str], pattern: str) -> str | None:
    return next((name for name in names if re.fullmatch(pattern, _letters(name))), None)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]|deg(?:rees)?", "", name.lower())


def is_plain_id(text: str) -> bool:
    """Whether `read_ids` surely leaves this text as it is."""
    is_word = re.fullmatch(r"[\w.:/-]+( [\w.:/-]+)*", text) is not None
    return is_word and text not in _MISSING + _MISSING_AMONG_NUMBERS


def read_ids(cells: pl.Series, file: str) -> pl.Series:
    """Strip ids or modes, and turn the usual words for a missing value into null."""
    if cells.dtype.is_float():
        return cells.fill_nan(None)
    if cells.dtype == pl.Binary:
        return cells.bin.encode("hex")
    if cells.dtype != pl.String:
        return cells
    refuse_rounded(cells, file)
    cells = cells.str.replace_all("\u00a0", " ", literal=True).str.strip_chars(" \t\r\n\0\u3000")
    missing = cells.is_in(_MISSING + _MISSING_AMONG_NUMBERS)
    if not missing.any():
        return cells
    if cells.filter(~missing).cast(pl.Float64, strict=False).has_nulls():
        missing = cells.is_in(_MISSING)
    return cells.set(missing, None)


def refuse_rounded(cells: pl.Series, file: str) -> None:
    """Refuse numbers that a spreadsheet has rounded, such as 1.37E+18."""
    suspects = cells.filter(cells.str.contains("E+", literal=True))
    if len(suspects) and len(rounded := suspects.filter(suspects.str.contains(_ROUNDED))):
        raise InputError(
            f"Column {cells.name!r} of {file} has values such as {rounded[0]}: a "
            "spreadsheet has rounded them, so they can no longer be told apart. "
            "Use the original file, or import that column as text."
        )
