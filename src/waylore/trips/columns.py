"""Which column plays which role, from its name and its first cells."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

import polars as pl

from waylore.errors import InputError
from waylore.trips.ids import read_ids
from waylore.trips.pairs import end_roles, shared_roles
from waylore.trips.positions import hemisphere_signs
from waylore.trips.times import is_day_share, is_packed_clock, is_since_midnight, kind_of

Given: TypeAlias = Mapping[str, str | None]


def _ids(stems: str) -> str:
    forms: tuple[str, ...] = ("{}id", "id{}", "{}", "{}no", "{}nr", "{}number", "{}uuid", "{}name")
    forms += ("{}key", "{}ref", "{}code", "{}tag", "{}reg", "{}registration")
    return " ".join(form.format(stem) for stem in stems.split() for form in forms)


_RECEIVER_TIMES = "fixtime gpstime gpstimestamp gpsdatetime devicetime eventtime"
_USUAL = {
    "lon": "lon longitude lng long longitud longitudine längengrad 经度 経度"
    " x easting xcoord pointx",
    "lat": "lat latitude latitud latitudine breitengrad 纬度 緯度 y northing ycoord pointy",
    "geometry": "geometry geom wkt polyline thegeom wkbgeometry geometrywkt shape",
    "trip_id": _ids("trip traj trajectory journey ride")
    + " trackid trackfid tid orderid bookingid",
    "driver": _ids("driver user person participant courier rider") + " uid 司机id",
    "vehicle": _ids("vehicle taxi cab car truck van bus bike device tracker asset veh")
    + " unitid imei vin plate licenseplate licenceplate numberplate registration 车牌号"
    " platenumber regno unit unitname unitno fahrzeug kennzeichen matricula",
    "mode": "mode transportmode transportationmode travelmode modeoftransport",
    "occupied": "occupied occupancy isoccupied occupancystatus hired haspassenger passenger"
    " 载客状态",
    "departure": "departure departuretime depart departat departsat starttime startedat start",
    "time": f"time timestamp datetime trackedat {_RECEIVER_TIMES} recordedat "
    "ts t utc epoch unixtime unix localtime zeit zeitstempel hora heure 时间 "
    "timeofday secondsofday secondssincemidnight",
    "zone": "timezone tz",
    "half": "ampm meridiem",
}
_USUAL["trip_id"] += " track trackname trackno tracknumber sessionid"
_UNIT = r"(utc|gmt|local|iso|unix|epoch|ms|millis|s|secs?|seconds|deg|degrees|dd|wgs84|e[67])$"
_AXIS_WORDS = {"lon": {"lon", "lng", "long", "longitude"}, "lat": {"lat", "latitude"}}
_NOT_THE_FIX = r"pickup|dropoff|start|^end|end$|origin(?!al)|dest|depot|home|err|accuracy|sigma|std"
_TIMELY = r"time|date|epoch|stamp|utc|zeit|tm$"
_WHEN = r"(time|datetime|timestamp|at|ts|dt)(utc|local)?$"
_HEMISPHERE_NAMES = {
    "lon": r"ew|we|eastwest|(lon|lng|long|longitude)(ew|ref|dir|hem).*",
    "lat": r"ns|northsouth|(lat|latitude)(ns|ref|dir|hem).*",
}
_OCCUPIED = "1 1.0 true t yes y on occupied hired busy 重车 载客"
_VACANT = "0 0.0 false f no n off vacant free empty 空车"
OCCUPANCY = dict.fromkeys(_OCCUPIED.split(), True) | dict.fromkeys(_VACANT.split(), False)


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A name in lower case, without brackets and their content, spaces or punctuation."""
    name = unicodedata.normalize("NFKC", name).lower()
    return re.sub(r"[\W_]", "", re.sub(r"(?<=\w)\s*[(\[].*?[)\]]", "", name))


def words(name: str) -> set[str]:
    """The words of a name in snake case, camel case or prose."""
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def position_roles(names: Sequence[str], given: Given) -> dict[str, str]:
    """The `lon` and `lat` columns or else the `geometry` column or a route's ends; or nothing."""
    found = {role: _named(role, names, given) for role in ("lon", "lat", "geometry")}
    ends = {} if given.get("lon") else end_roles(names)
    apart = found["lon"] and found["lat"] and found["lon"] != found["lat"]
    if apart and not given.get("geometry") and found["lon"][0] not in ends.values():
        return {"lon": found["lon"][0], "lat": found["lat"][0]}
    return {"geometry": found["geometry"][0]} if found["geometry"] else ends or shared_roles(names)


def find_roles(sample: pl.DataFrame, given: Given, file: str) -> dict[str, str]:
    """Every role that a column plays. `plain_id` is an id column that does not say of what."""
    names = sample.columns
    for role, name in given.items():
        if name and not _named(role, names, given):
            raise InputError(f"{file} has no column {name!r} for {role}. {_listing(names)}")
    shapes = [name for name in _named("geometry", names, given) if _outranks_lon_lat(sample[name])]
    roles = position_roles(shapes[:1] if shapes and not given.get("lon") else names, given)
    if not roles:
        raise missing_position(file, names)
    for role in sorted(("trip_id", "driver", "vehicle", "mode", "occupied", "departure")):
        free = [name for name in _named(role, names, given) if name not in roles.values()]
        fitting = [name for name in free if role in given or _fits(role, sample[name], file)]
        roles |= {role: fitting[0]} if fitting else {}
    if "trip_id" not in given and _is_one_session(sample, roles):
        del roles["trip_id"]
    if "trip_id" in roles and "occupied" not in given:
        roles.pop("occupied", None)
    roles |= _time_roles(
        sample.drop(roles.values()),
        given,
        file,
        sample.get_column(roles.get("departure", ""), default=None),
    )
    if roles.get("time") == roles.get("departure"):
        roles.pop("departure", None)
    for role in ("zone", "half") if roles.keys() & {"time", "departure"} else ():
        texts = [n for n in _named(role, names, given) if sample[n].dtype == pl.String]
        roles |= {role: texts[0]} if texts and sample[texts[0]].count() else {}
    if "trip_id" not in roles and "trip_id" not in given:
        roles |= _plain_id(sample, roles, file)
        # In a timed log, a route is a bus line that is driven again and again.
        routes = [name for name in names if plain(name) in ("routeid", "route", "shapeid")]
        if routes and "time" not in roles and _fits("trip_id", sample[routes[0]], file):
            roles = {role: name for role, name in roles.items() if role != "plain_id"}
            roles["trip_id"] = routes[0]
    return roles | _hemisphere_roles(sample, roles)


def missing_position(file: str, names: Sequence[str]) -> InputError:
    """The error for a table without coordinates."""
    return InputError(
        f"{file} needs the columns lon and lat, or a geometry. {_listing(names)} "
        "Name them with --column ROLE=NAME, as in --column lon=NAME --column lat=NAME; "
        "without a header, NAME is the column's number. "
        "If one column holds both, call it lat_lon or lon_lat."
    )


def occupancy(cells: pl.Series) -> pl.Series:
    """Whether each cell says occupied; a number above zero does."""
    text = cells.cast(pl.String).str.strip_chars().str.to_lowercase()
    said = text.replace_strict(OCCUPANCY, default=None, return_dtype=pl.Boolean)
    return said.fill_null(text.cast(pl.Float64, strict=False) > 0)


def _listing(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:30]) for name in names[:30])
    return f"Found: {shown}{', ...' if len(names) > 30 else ''}."


def _named(role: str, names: Sequence[str], given: Given) -> list[str]:
    """The columns whose names suit a role, likeliest first."""
    if role in given:
        wanted = given[role]
        alike = [name for name in names if wanted and plain(name) == plain(wanted)]
        return [wanted] if wanted in names and wanted else alike
    usual = _USUAL.get(role, role).split()
    free = [name for name in names if name not in given.values()]
    ranked = []
    for name in free:
        forms = (plain(name), re.sub(_UNIT, "", plain(name)))
        ranked += [(usual.index(form), name) for form in forms if form in usual][:1]
    found = [name for _, name in sorted(ranked, key=lambda pair: pair[0])]
    if role == "departure" and not found:
        return _pickup_time(free)
    if role in _AXIS_WORDS and not (found and len(plain(found[0])) > 1):
        wordy = [name for name in free if words(name) & _AXIS_WORDS[role] and len(name) < 40]
        other = f"^({_HEMISPHERE_NAMES[role]})$|{_NOT_THE_FIX}"
        wordy = [name for name in wordy if not re.search(other, plain(name))]
        return wordy if len(wordy) == 1 else found
    return found


def _pickup_time(names: Sequence[str]) -> list[str]:
    """The one column for when a ride began, beside another for when it ended."""
    pickups, dropoffs = (
        [name for name in names if re.search(f"({end}){_WHEN}", plain(name))]
        for end in ("pickup|tripstart", "dropoff|tripend")
    )
    return pickups if len(pickups) == 1 and dropoffs else []


def _outranks_lon_lat(shapes: pl.Series) -> bool:
    """A spatial file's geometry has the stated CRS; beside a line, lon and lat mark one end."""
    if shapes.dtype != pl.String:
        return shapes.dtype == pl.Binary
    return shapes.head(100).str.contains(r"^\s*(\[\s*\[|(MULTI)?LINESTRING)").any()


def _fits(role: str, cells: pl.Series, file: str) -> bool:
    """Whether a column's cells bear out what its name suggests."""
    if cells.dtype.is_nested() or cells.null_count() == len(cells):
        return False
    if role == "occupied":
        said = cells.drop_nulls().head(1000).cast(pl.String).str.strip_chars().str.to_lowercase()
        return said.is_in(list(OCCUPANCY)).sum() >= 0.9 * len(said)
    if cells.dtype == pl.Boolean:
        return False
    if role == "departure":
        return kind_of(cells) in ("instant", "epoch", "serial") or "depart" in plain(cells.name)
    if plain(cells.name) == "track":  # receivers use the word for the heading
        return cells.dtype == pl.String and not cells.str.contains(r"^\d+([.,]\d+)?$").any()
    if plain(cells.name) == "uid" and cells.n_unique() == len(cells) > 20:  # a message's own id
        return False
    text = read_ids(cells, file).drop_nulls().head(1000).cast(pl.String)
    if role == "mode" and text.str.contains("^[23][dD]").any():  # the kind of fix
        return False
    # An odometer is called Trip too.
    is_odometer = plain(cells.name) == "trip" and (
        words(cells.name) & {"km", "mi", "miles", "m"}
        or text.str.contains(r"^\d+[.,]\d*[1-9]$").any()
    )
    return len(text) > 0 and not is_odometer


def _is_one_session(sample: pl.DataFrame, roles: dict[str, str]) -> bool:
    """Whether the trip id is just the session in which a fleet's log was made or exported."""
    if plain(roles.get("trip_id", "")) != "sessionid" or sample[roles["trip_id"]].n_unique() > 1:
        return False
    return bool(roles.keys() & {"driver", "vehicle"}) or "id" in map(plain, sample.columns)


def _time_roles(
    sample: pl.DataFrame, given: Given, file: str, departures: pl.Series | None
) -> dict[str, str]:
    """The `time` column, and the `date` column if it or the departure holds only times of day."""
    named = _named("time", sample.columns, given)
    if "time" in given and not named:
        return {}
    named = [name for name in named if sample[name].null_count() < len(sample)]
    kinds = {name: kind_of(sample[name]) for name in named}
    whole = [name for name in named if kinds[name] in ("instant", "epoch", "serial")]
    if whole and not given.get("date"):
        # Beside the receiver's own time, a plain timestamp is when a server got the message.
        own = [n for n in whole if plain(n) in _RECEIVER_TIMES.split() and kinds[n] == "instant"]
        return {"time": (own or whole)[0]}
    kinds = {cells.name: kind_of(cells) for cells in sample}
    clocks = named or [name for name, kind in kinds.items() if kind == "clock"]
    clocks = [name for name in clocks if kinds[name] in ("clock", "elapsed")]
    dates = _named("date", sample.columns, given)
    dates += [name for name, kind in kinds.items() if kind == "date" and "date" not in given]
    if departures is not None and dates and not named and kind_of(departures) == "clock":
        return {"date": dates[0]}
    if (
        clocks
        and dates
        and (
            kinds[clocks[0]] == "clock"
            or _is_time_of_day(sample[clocks[0]])
            or (departures is None and is_since_midnight(sample[clocks[0]]))
        )
    ):
        # A local time goes with the local date.
        return {
            "time": clocks[0],
            "date": max(dates, key=lambda n: len(words(n) & words(clocks[0]))),
        }
    others = [
        name
        for name, kind in kinds.items()
        if kind == "instant"
        or (
            kind in ("epoch", "serial") and (re.search(_TIMELY, plain(name)) or "at" in words(name))
        )
    ]
    if departures is not None:
        # A start time is no plan's if the rows have times of their own, or each its own start.
        starts = departures.n_unique()
        if "departure" in given or "depart" in plain(departures.name):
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
            "Choose one with --column time=NAME."
        )
    return {"time": others[0]}


def _is_time_of_day(cells: pl.Series) -> bool:
    """Whether numbers are times of day, such as hhmmss, and not a count from zero."""
    return cells.dtype == pl.Duration or is_day_share(cells) or is_packed_clock(cells)


def _plain_id(sample: pl.DataFrame, roles: dict[str, str], file: str) -> dict[str, str]:
    """A column called just `id`, unless it numbers the rows."""
    free = [name for name in sample.columns if name not in roles.values()]
    found = [name for name in free if plain(name) == "id" and _fits("trip_id", sample[name], file)]
    if not found:
        return {}
    owners = [roles[role] for role in ("driver", "vehicle") if role in roles]
    rows = sample.select(*set(roles.values()), found[0]).unique()
    numbers_rows = rows.select(found[0], *owners).n_unique() > 0.9 * len(rows)
    return {} if numbers_rows else {"plain_id": found[0]}


def _hemisphere_roles(sample: pl.DataFrame, roles: dict[str, str]) -> dict[str, str]:
    """Columns of N/S and E/W: named so, or a pair, since one alone may be a heading."""
    if "lon" not in roles:
        return {}
    found, named = {}, {}
    head = sample.drop(roles.values()).select(pl.col(pl.String)).head(1000)
    for axis, pattern in _HEMISPHERE_NAMES.items():
        place = sample.columns.index(roles[axis])
        for name in sorted(head.columns, key=lambda n: -abs(sample.columns.index(n) - place - 0.1)):
            if hemisphere_signs(head[name], axis).count() > 0.7 * head[name].count():
                if not words(name) & {"heading", "course", "bearing", "wind"}:
                    found[f"{axis}_hemisphere"] = name
                if re.fullmatch(pattern, plain(name)):
                    named[f"{axis}_hemisphere"] = name
    return found | named if len(set(found.values())) == 2 else named
