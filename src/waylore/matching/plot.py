"""Matched trips on a plot: a few beside their fixes, or many as the traffic on each road."""

from typing import TYPE_CHECKING, Any

import numpy as np

from waylore._core.geometry import Box
from waylore._core.summaries import counted
from waylore._io import spill
from waylore.city.plot import draw_roads, piece_lines
from waylore.city.route_lines import route_points
from waylore.matching.result import MatchedTrips
from waylore.matching.track import FIX_STATUSES
from waylore.plots.axes import BLUE, RED
from waylore.plots.maps import MOST_LINES, Lines, Map, framed
from waylore.trips.plot import FEW_TRIPS, mark_ends, title_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FIX_LOOKS: dict[str, dict[str, Any]] = {
    "matched": {"color": "black", "s": 8},
    "outlier": {"color": RED, "marker": "x", "linewidths": 1.2, "s": 30},
    "off-road": {"color": "#e69f00", "marker": "^", "s": 26},
}


def plot_matched(
    matched: MatchedTrips, ax: "Axes | None", trip: object, style: dict[str, Any]
) -> "Axes":
    """See `MatchedTrips.plot`."""
    shown = matched if trip is None else matched.take(matched.trips.find(trip))
    chart, few = Map(ax), len(shown) <= FEW_TRIPS
    box = _draw_routes(chart, shown, style) if few else _draw_traffic(chart, shown, style)
    if chart.first and few and box is not None:
        draw_roads(chart, matched.city, framed(box), {})
    if lost := int((shown.routes.counts == 0).sum()):
        chart.note(f"{counted(lost, 'trip')} without a route")
    chart.credit(matched.city.credit)
    return chart.finish(title_of(shown.trips), box)


def _draw_routes(chart: Map, matched: MatchedTrips, style: dict[str, Any]) -> Box | None:
    trips, (points, offsets) = matched.trips, route_points(matched.city, matched.routes)
    route = Lines(points[:, 0], points[:, 1], offsets)
    chart.legend({"route": chart.lines(route, style, color=BLUE, linewidth=2.5, zorder=3)})
    for status, name in enumerate(FIX_STATUSES):
        if (fixes := matched.fixes.status == status).any():
            dots = chart.points(trips.lon[fixes], trips.lat[fixes], {}, **_FIX_LOOKS[name])
            chart.legend({f"{name} fix": dots})
    mark_ends(chart, trips)
    return chart.view(np.append(trips.lon, route.lon), np.append(trips.lat, route.lat))


def _draw_traffic(chart: Map, matched: MatchedTrips, style: dict[str, Any]) -> Box | None:
    """Every trip counts, since the work grows with the roads and not with the trips."""
    from matplotlib.colors import LogNorm

    counts = spill.tally(matched.routes.segment, len(matched.city)).reshape(-1, 2).sum(axis=1)
    if not (used := int(np.count_nonzero(counts))):
        return None
    if used > MOST_LINES:
        chart.note(f"the {MOST_LINES:,} busiest of {used:,} pieces of road")
    pieces = np.argsort(counts, kind="stable")[-min(used, MOST_LINES) :]
    lines, counts = piece_lines(matched.city, pieces), counts[pieces]
    usual: dict[str, Any] = {"linewidth": 0.5 + 2.5 * np.sqrt(counts / counts[-1]), "zorder": 2}
    if "color" not in style:
        usual |= {"array": counts, "cmap": "viridis_r", "norm": LogNorm(1, max(counts[-1], 10))}
    drawn = chart.lines(lines, style, **usual)
    if "color" not in style:
        chart.scale(drawn, "traversals, both ways", format="{x:,.0f}")
    return chart.view(lines.lon, lines.lat)
