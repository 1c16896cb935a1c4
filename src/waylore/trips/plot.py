"""Trips on a plot."""

from typing import TYPE_CHECKING, Any

import numpy as np

from waylore.plots.axes import BLUE, GREEN, RED, Lines, MapPlot
from waylore.trips.model import Trips
from waylore.trips.summary import count_of, sampled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FEW_TRIPS = 20
"""Up to so many are drawn fix by fix."""
_MOST_DOTS = 20_000


def plot_trips(trips: Trips, ax: "Axes | None", trip: object, style: dict[str, Any]) -> "Axes":
    """See `Trips.plot`."""
    trips = trips if trip is None else trips.take(trips.find(trip))
    chart, shown = MapPlot(ax), sampled(trips)
    if len(shown) < len(trips):
        chart.note(f"a random {len(shown):,} of {len(trips):,} trips")
    few, lines = len(shown) <= FEW_TRIPS, Lines(shown.lon, shown.lat, shown.offsets)
    # Faint enough for the busier streets to stand out.
    alpha = float(np.clip(6 / np.sqrt(len(shown) + 1), 0.08, 1))
    chart.lines(lines, style, color=BLUE, linewidth=1.2 if few else 0.6, alpha=alpha, zorder=3)
    dots = np.repeat(shown.fix_counts == 1, shown.fix_counts) | (
        few and len(shown.lon) < _MOST_DOTS
    )
    chart.points(shown.lon[dots], shown.lat[dots], {}, color=style.get("color", BLUE), s=9)
    if few:
        mark_ends(chart, shown)
    return chart.finish(title_of(trips), chart.view(shown.lon, shown.lat))


def mark_ends(chart: MapPlot, trips: Trips) -> None:
    """Show which way each trip went."""
    ends = (("start", trips.at_start, "o", GREEN), ("end", trips.at_end, "s", RED))
    for name, at, marker, colour in ends:
        look = {"marker": marker, "color": colour, "edgecolor": "white", "linewidths": 1}
        chart.legend({name: chart.points(at(trips.lon), at(trips.lat), {}, s=60, zorder=5, **look)})


def title_of(shown: Trips) -> str:
    """The id of one trip, or the count of several."""
    if len(shown) == 1:
        return f"{'simulated ' if shown.simulated else ''}trip {shown.ids[0]}"
    return count_of(shown)
