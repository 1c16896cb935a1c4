"""The fleet's past trips, and what a request says of those that resemble its own.

A question sees only the trips that had ended before it, and nothing that names a trip or a driver.
"""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE
from waylore.city import City
from waylore.city.routes import Routes
from waylore.engines.trajmllm.prompt import WEEKDAYS, metres, with_count
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.errors import ModelError
from waylore.tasks import Dataset
from waylore.tasks.destination import HIDDEN_FIXES, HORIZONS, Horizon, TripEnds
from waylore.tasks.tracks import along_tracks
from waylore.tasks.travel_time.questions import RecentTrips

_MOST_TRIPS = 50_000
_SHARES = np.linspace(0, 1, 4)
"""Where along two trips they are compared."""
_LISTED = 5
_SIMILAR_SHARE = 0.5
"""Of a trip's length: a past trip that differs by more, in place and length, is not listed."""
_SAME_ENDS_SHARE = 0.15
_HOUR_SHARE, _DAY_SHARE = 0.03, 0.08
"""What an hour's difference, and a weekend against a weekday, add to that share."""
_FEWEST_FOR_SPREAD, _ENOUGH_FOR_SPREAD = 8, 20
_RECENT_S = 3_600.0
_FEWEST_RECENT = 3


class History(NamedTuple):
    """A summary of each past trip, in order of arrival. Places are longitude and latitude."""

    arrival: Floats
    """Minus infinity for a trip without times."""
    hour: Floats
    weekday: Floats
    duration_s: Floats
    length_m: Floats
    free_flow_s: Floats
    """NaN unless the trip is timed and wholly matched."""
    places: Floats
    """[trips, `_SHARES`, 2]."""
    approach: Floats
    """[trips, `HORIZONS`, 2, 2]: where it was a few fixes before that horizon, and at it."""
    end_id: Ints

    @classmethod
    def of(cls, data: Dataset, seed: int) -> Self:
        """The latest of these trips."""
        arrival = np.nan_to_num(data.trips.at_end(data.trips.time), nan=-np.inf)
        rows = np.argsort(arrival, kind="stable")[-_MOST_TRIPS:]
        matched = data.take(rows).matched
        trips, count = matched.trips, len(rows)
        clock = trips.local_time(trips.departure)
        owner, share = np.repeat(np.arange(count), len(_SHARES)), np.tile(_SHARES, count)
        shown = trips.fix_counts - HIDDEN_FIXES, np.random.default_rng(seed).random(count)
        now = np.column_stack([shown[0] - 1, shown[1] * (trips.fix_counts - 1)]).astype(int)
        fixes = trips.offsets[:-1, None, None] + (now[..., None] - [HIDDEN_FIXES, 0]).clip(0)
        is_usable = matched.whole & (matched.duration_s > 0)
        return cls(
            arrival[rows],
            clock.hour,
            clock.weekday,
            matched.duration_s,
            matched.distance_m,
            np.where(is_usable, free_flow_s(matched.city, matched.routes), np.nan),
            np.column_stack(along_tracks(trips, owner, share)).reshape(count, -1, 2),
            np.stack([trips.lon[fixes], trips.lat[fixes]], axis=-1),
            TripEnds.of(matched).segment_id,
        )

    def before(self, instant: float) -> Self:
        """The trips that had ended by then; all of them if the time is unknown."""
        count = len(self.arrival) if np.isnan(instant) else np.searchsorted(self.arrival, instant)
        return type(self)(*(column[:count] for column in self))  # type: ignore[arg-type]

    def save(self, path: Path) -> None:
        arrays = {name: np.ascontiguousarray(one) for name, one in self._asdict().items()}
        path.write_bytes(save(arrays))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls(**load_file(path))
        except (SafetensorError, TypeError) as error:
            raise ModelError(f"{path} is damaged ({error}). Fit the model again.") from error

    def describe_times(self, route: Trajectory, hour: float, weekday: float) -> list[str]:
        """Lines on how long trips take at this hour, and how long the most similar ones took."""
        ratio = self.duration_s / self.free_flow_s
        hours = np.abs((self.hour - hour + 12) % 24 - 12)
        other_day = (self.weekday >= 5) != (weekday >= 5)
        lines, same_day = [], ~other_day & np.isfinite(ratio)
        alike = ratio[same_day & (hours <= 1)]
        alike = alike if len(alike) >= _ENOUGH_FOR_SPREAD else ratio[same_day & (hours <= 3)]
        if len(alike) >= _FEWEST_FOR_SPREAD:
            low, usual, high = np.quantile(alike, [0.1, 0.5, 0.9])
            lines.append(
                f"The fleet's {len(alike)} trips near this hour of such days took {usual:.2f} "
                f"times their free-flow time, and mostly {low:.1f} to {high:.1f} times."
            )
        apart_m = _apart_m(self.places, _places_along(route)).mean(axis=1)
        share = (apart_m + np.abs(self.length_m - route.length_m) / 2) / max(route.length_m, 1)
        unlike = share + _HOUR_SHARE * hours + _DAY_SHARE * other_day
        return lines + [
            f"A past trip about {metres(apart_m[row])} from this route, {self._when(row)}: "
            f"{metres(self.length_m[row])} in {self.duration_s[row]:.0f} s, "
            f"{ratio[row]:.1f} times free flow."
            for row in _least(unlike, (share <= _SIMILAR_SHARE) & np.isfinite(ratio), _LISTED)
        ]

    def describe_lengths(self, track: Trajectory) -> list[str]:
        """A line on how far the trips between the same two places drove."""
        apart_m = _apart_m(self.places[:, [0, -1]], _places_along(track)[[0, -1]]).max(axis=1)
        rows = _least(apart_m, apart_m <= _SAME_ENDS_SHARE * track.net_m, _LISTED)
        lengths = ", ".join(map(metres, np.sort(self.length_m[rows])))
        return [f"Past trips between about the same places drove {lengths}."] if len(rows) else []

    def similar_ends(
        self, prefix: Trajectory, horizon: Horizon, reach_m: float, most: int, within: float
    ) -> tuple[Floats, Floats]:
        """Where the trips ended that had got to about here from about there, and their weights.

        `within` is a share of the reach.
        """
        fixes = [max(len(prefix.lon) - 1 - HIDDEN_FIXES, 0), -1]
        own = np.column_stack([prefix.lon[fixes], prefix.lat[fixes]])
        earlier, now = _apart_m(self.approach[:, HORIZONS.index(horizon)], own).T / reach_m
        unlike = now + earlier / 2
        rows = _least(unlike, unlike <= within, most)
        return self.places[rows, -1], np.exp(-3 * unlike[rows])

    def _when(self, row: int) -> str:
        return f"{WEEKDAYS[int(self.weekday[row])][:3]} {int(self.hour[row])} h"


def free_flow_s(city: City, routes: Routes) -> Floats:
    """The time that each route takes at the map's speeds."""
    return ragged.sums(routes.metres / city.network.speed_mps[routes.segment], routes.offsets)


def describe_traffic(recent: RecentTrips, route: Trajectory, asked_at: float) -> list[str]:
    """A line on the trips that ended in the last hour: on all roads, and on this route's."""
    assert route.route is not None
    first, end = recent.count_before(np.array([asked_at - _RECENT_S, asked_at]))
    if end - first < _FEWEST_RECENT:
        return []
    routes, network = recent.trips.known, recent.trips.city.network
    rows = slice(routes.offsets[first], routes.offsets[end])
    segment, taken_s = routes.segment[rows], recent.row_s[rows]
    free_s = (routes.to_m[rows] - routes.from_m[rows]) / network.speed_mps[segment]
    text = (
        f"Traffic now: the {with_count(end - first, 'trip')} that ended in the last hour took "
        f"{taken_s.sum() / free_s.sum():.2f} times their free-flow time"
    )
    assert route.city is not None
    own = route.city.network.segment_id[route.route.segment]
    shared = np.isin(network.segment_id[segment], own)
    if free_s[shared].sum() > 0:
        covered = route.route.metres[np.isin(own, network.segment_id[segment])].sum()
        text += (
            f", and {taken_s[shared].sum() / free_s[shared].sum():.2f} times on the "
            f"{covered / route.length_m:.0%} of this route that they drove"
        )
    return [f"{text}."]


def _places_along(trajectory: Trajectory) -> Floats:
    along_m = np.append(0, np.cumsum(trajectory.step_m))
    axes = trajectory.lon, trajectory.lat
    return np.column_stack([np.interp(_SHARES * along_m[-1], along_m, axis) for axis in axes])


def _apart_m(places: Floats, own: Floats) -> Floats:
    """[trips, points], from places [trips, points, 2] to one trip's [points, 2]."""
    east = (places[..., 0] - own[:, 0]) * np.cos(np.radians(own[0, 1]))
    north = places[..., 1] - own[:, 1]
    return np.asarray(METRES_PER_DEGREE * np.sqrt(east * east + north * north))


def _least(values: Floats, allowed: Array, most: int) -> Ints:
    rows = np.flatnonzero(allowed)
    return rows[np.argsort(values[rows], kind="stable")[:most]]
