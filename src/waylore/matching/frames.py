"""Matched trips as tables."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.city.route_lines import locate, route_wkb
from waylore.city.routes import Routes
from waylore.matching.track import FIX_STATUSES
from waylore.trips import Trips
from waylore.trips.clock import as_datetimes, local_time

if TYPE_CHECKING:
    from waylore.matching.result import MatchedTrips


def fixes_frame(matched: "MatchedTrips") -> pl.DataFrame:
    """A row for each fix."""
    trips, fixes, segment = matched.trips, matched.fixes, matched.fix_segments
    lon, lat = locate(matched.city, segment, fixes.offset_m)
    known = pl.Series(segment).set(pl.Series(segment < 0), None)
    return pl.DataFrame(
        {
            **_labels(trips, ragged.owners(trips.offsets)),
            "time": as_datetimes(trips.time),
            "lon": trips.lon,
            "lat": trips.lat,
            "status": pl.Series(FIX_STATUSES).gather(fixes.status),
            "segment_id": pl.Series(matched.city.network.segment_id).gather(known),
            "way_id": pl.Series(matched.city.way_ids).gather(known),
            "offset_m": _numbers(fixes.offset_m),
            "distance_m": _numbers(fixes.distance_m),
            "matched_lon": _numbers(lon),
            "matched_lat": _numbers(lat),
        }
    )


def traversals_frame(matched: "MatchedTrips") -> pl.DataFrame:
    """A row for each segment of each route, in driving order."""
    routes = matched.routes
    return pl.DataFrame(
        {
            **_labels(matched.trips, ragged.owners(routes.offsets)),
            "part": routes.part,
            "segment_id": matched.city.network.segment_id[routes.segment],
            "way_id": matched.city.way_ids[routes.segment],
            "enter": as_datetimes(matched.enter),
            "exit": as_datetimes(matched.exit),
            "length_m": routes.metres,
        }
    )


def routes_frame(matched: "MatchedTrips") -> pl.DataFrame:
    """A row for each trip, with its route as WKB."""
    return summary_frame(matched).with_columns(route_wkb(matched.city, matched.routes))


def summary_frame(matched: "MatchedTrips") -> pl.DataFrame:
    """A row for each trip, saying how well it matched."""
    trips, routes = matched.trips, matched.routes
    cases = [trips.fix_counts == 0, routes.counts == 0, ~matched.whole]
    statuses = pl.Series(["no fixes", "not matched", "partly matched", "matched"])
    return pl.DataFrame(
        {
            **_labels(trips, np.arange(len(trips))),
            "status": statuses.gather(np.select(cases, [0, 1, 2], 3)),
            "parts": routes.parts,
            "length_m": routes.length_m,
            "matched_share": matched.matched_share,
            "quality": matched.quality,
        }
    )


def speed_sums(matched: "MatchedTrips") -> pl.DataFrame:
    """Traversals, metres and seconds by `key`, which is 24 * segment + the local hour of entry."""
    routes, seconds = matched.routes, matched.exit - matched.enter
    timed = np.flatnonzero((seconds > 0) & (routes.metres > 0))
    hour = local_time(matched.enter[timed], matched.trips.timezone).hour.astype(np.int64)
    keys = routes.segment[timed].astype(np.int64) * 24 + hour
    counts = np.bincount(keys)
    seen = np.flatnonzero(counts)
    total_m, total_s = (np.bincount(keys, each[timed])[seen] for each in (routes.metres, seconds))
    sums = {"key": seen, "traversals": counts[seen], "metres": total_m, "seconds": total_s}
    return pl.DataFrame(sums).cast({"metres": pl.Float64, "seconds": pl.Float64})


def speeds_frame(sums: pl.DataFrame, city: City, simulated: bool) -> pl.DataFrame:
    """Total distance over total time, waits included, from `speed_sums`."""
    sums = sums.sort("key")
    seen = sums["key"].to_numpy()
    segments, which = np.unique(seen // 24, return_inverse=True)
    length_m, zeros = (
        city.network.length_m[segments].astype(np.float32),
        np.zeros_like(segments, np.int32),
    )
    whole = Routes(
        np.arange(len(segments) + 1), segments.astype(np.int32), 0 * length_m, length_m, zeros
    )
    table = pl.DataFrame(
        {
            "segment_id": city.network.segment_id[seen // 24],
            "way_id": city.way_ids[seen // 24],
            "hour": seen % 24,
            "traversals": sums["traversals"],
            "speed_kmh": 3.6 * (sums["metres"] / sums["seconds"]),
            "geometry": route_wkb(city, whole).gather(which),
        }
    )
    return table.with_columns(simulated=True) if simulated else table


def _labels(trips: Trips, rows: Ints) -> dict[str, pl.Series]:
    labels = {"trip_id": trips.ids.gather(rows)}
    if trips.simulated:
        labels["simulated"] = pl.repeat(True, len(rows), eager=True)
    return labels


def _numbers(values: Floats) -> pl.Series:
    return pl.Series(np.ascontiguousarray(values), nan_to_null=True)
