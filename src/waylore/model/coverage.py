"""What a model was fitted on: its area, its segments and its trips."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.display import log
from waylore._core.geometry import Box
from waylore._io import spill
from waylore.city import City, Profile
from waylore.city.model import draw_roads, piece_lines
from waylore.engines.common.state import KnownSegments
from waylore.errors import InputError, ModelError
from waylore.plots.axes import BLUE, MOST_LINES, Lines, MapPlot, padded, sample
from waylore.tasks import Dataset
from waylore.trips import Trips

if TYPE_CHECKING:
    from matplotlib.axes import Axes

OUT_OF_AREA = "outside the model's area"
_MARGIN_M = 5_000


@dataclass(frozen=True, eq=False)
class Coverage:
    """The area and the segments that a model's training trips covered."""

    box: Box
    known: KnownSegments
    profile: Profile
    timezone: str

    @classmethod
    def of(cls, train: Dataset) -> "Coverage":
        city, trips = train.map, train.trips
        if city is None:
            return cls(trips.box, KnownSegments(np.empty(0, np.int64)), "car", trips.timezone)
        matched = train.matched
        on_road = matched.fixes.row >= 0
        box = Box.of(trips.lon[on_road], trips.lat[on_road]) if on_road.any() else city.box
        known = KnownSegments.among(city, matched.routes.segment)
        return cls(box, known, city.profile, trips.timezone)

    def holds(self, lon: Floats, lat: Floats) -> Bools:
        """Which points lie in or near the area."""
        return self._near.holds(lon, lat)

    @cached_property
    def _near(self) -> Box:
        return self.box.grown(_MARGIN_M)

    def check_profile(self, city: City) -> None:
        if len(self.known) and city.profile != self.profile:
            raise ModelError(
                f"The model is for the {self.profile} profile, not for {city.profile}."
            )

    def check(self, data: Dataset) -> None:
        """Refuse a map of another profile, and trips that were all made somewhere else."""
        trips = data.trips
        if data.map is not None:
            self.check_profile(data.map)
        if len(trips.lon) and not any(
            self.holds(trips.lon[fixes], trips.lat[fixes]).any()
            for fixes in spill.chunks(len(trips.lon))
        ):
            raise ModelError(
                f"The model belongs to another place.\n  model: {self.box}\n  trips: {trips.box}\n"
                "Fit a model on trips from this one."
            )

    def out_of_area(self, data: Dataset) -> Bools:
        """Which trips have no fix near the area."""
        trips = data.trips
        inside = self.holds(trips.lon, trips.lat)
        return np.asarray((ragged.sums(inside, trips.offsets) == 0) & (trips.fix_counts > 0))


def known_metres(coverage: Coverage | None, data: Dataset) -> pl.DataFrame:
    """One row: the length of the routes, and how much of it the model has `seen`."""
    seen_m = all_m = 0.0
    timed = np.flatnonzero(data.trips.timed)  # plans need no match
    if coverage is not None and data.map is not None and len(coverage.known) and len(timed):
        routes = data.take(timed).matched.routes
        seen = coverage.known.rows(data.city)[routes.segment] < len(coverage.known)
        metres = routes.metres.astype(float)
        seen_m, all_m = float(metres[seen].sum()), float(metres.sum())
    return pl.DataFrame([pl.Series("seen", [seen_m]), pl.Series("all", [all_m])])


def report_known_share(metres: Iterable[pl.DataFrame]) -> None:
    """Say how much of the routes the model has seen, unless all; a warning under half."""
    seen_m, all_m = np.sum([one.row(0) for one in metres], axis=0)
    share = seen_m / all_m if all_m else 1.0
    if round(share, 3) < 1:
        (log.info if share >= 0.5 else log.warning)(
            "The model knows %.1f%% of these routes by length; the rest is new to it.", 100 * share
        )


def trip_hashes(trips: Trips) -> Ints:
    """A number for each trip that is the same in any file: from its departure, ends and size.

    Positions are rounded to about a metre and times to a second, as another format may round them.
    """
    ends = [
        at(axis) * 1e5 for at in (trips.at_start, trips.at_end) for axis in (trips.lon, trips.lat)
    ]
    hashes = np.zeros(len(trips), np.uint64)
    for column in (*ends, trips.departure, trips.fix_counts):
        whole = np.rint(np.nan_to_num(column)).astype(np.int64).view(np.uint64)
        hashes = (hashes ^ whole) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes.view(np.int64)


def plot_coverage(
    coverage: Coverage, title: str, ax: "Axes | None", city: City | None, style: dict[str, Any]
) -> "Axes":
    """The area's box and, with a map, the known roads."""
    if city is not None and not isinstance(city, City):
        raise InputError("`city` takes a City: read the map with `read_city` first.")
    chart = MapPlot(ax)
    west, south, east, north = coverage.box
    lon, lat = np.array([[west, east, east, west, west], [south, south, north, north, south]])
    edge = chart.lines(Lines(lon, lat, np.array([0, 5])), {}, color="black", linestyle="dashed")
    chart.legend({"area of its trips": edge})
    if city is not None:
        if chart.first:
            draw_roads(chart, city, padded(coverage.box), {})
        pieces = np.unique(np.flatnonzero(coverage.known.rows(city) < len(coverage.known)) >> 1)
        if len(pieces) > MOST_LINES:
            chart.note(f"a random {MOST_LINES:,} of {len(pieces):,} known pieces of road")
        lines = piece_lines(city, pieces[sample(len(pieces), MOST_LINES)])
        chart.legend({"roads it has seen": chart.lines(lines, style, color=BLUE, linewidth=0.8)})
        chart.credit(city.credit)
    return chart.finish(title, coverage.box)
