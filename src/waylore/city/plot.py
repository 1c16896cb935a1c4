"""A city's roads on a plot."""

from typing import TYPE_CHECKING, Any

import numpy as np

from waylore._core.arrays import Ints
from waylore._core.geometry import Box
from waylore.city.model import ROAD_CLASSES, City
from waylore.plots.maps import MOST_LINES, Lines, Map

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOOKS = {
    "motorway": (1.5, 0.5),
    "primary": (1.2, 0.56),
    "secondary": (0.9, 0.62),
    "tertiary": (0.7, 0.68),
    "local": (0.5, 0.76),
    "service": (0.35, 0.84),
    "path": (0.35, 0.84),
    "unknown": (0.5, 0.76),
}
"""Width in points, and lightness. Greys leave the colours to whatever is drawn on top."""


def plot_city(city: City, ax: "Axes | None", style: dict[str, Any]) -> "Axes":
    """See `City.plot`."""
    chart = Map(ax)
    draw_roads(chart, city, None, style)
    return chart.finish(f"roads for {city.profile}", city.box, backdrop=True)


def draw_roads(chart: Map, city: City, box: Box | None, style: dict[str, Any]) -> None:
    """The roads that may cross a box, under all else. Of too many, the least classes go first."""
    width, lightness = np.array([_LOOKS[name] for name in ROAD_CLASSES]).T
    pieces = np.arange(len(city.pieces)) if box is None else _crossing(city, box)
    classes = city.network.road_class[2 * pieces]
    if len(pieces) > MOST_LINES:
        chart.note(f"the {MOST_LINES:,} most important of {len(pieces):,} pieces of road")
    # Ties are broken at random: in the map's order, they would favour its oldest quarters.
    shuffled = np.random.default_rng(0).permutation(len(pieces))
    order = shuffled[np.argsort(lightness[classes[shuffled]], kind="stable")][:MOST_LINES][::-1]
    classes = classes[order]
    usual = {"linewidth": width[classes], "color": lightness[classes, None].repeat(3, axis=1)}
    chart.lines(piece_lines(city, pieces[order]), style, zorder=0.5, **usual)
    chart.credit(city.credit)


def piece_lines(city: City, pieces: Ints) -> Lines:
    """The shapes of these pieces."""
    return Lines(city.network.lon, city.network.lat, city.network.vertex_offsets).take(pieces)


def _crossing(city: City, box: Box) -> Ints:
    network, near = city.network, np.ones(len(city.pieces), bool)
    for axis, low, high in ((network.lon, box.west, box.east), (network.lat, box.south, box.north)):
        near &= np.maximum.reduceat(axis, network.vertex_offsets[:-1]) >= low
        near &= np.minimum.reduceat(axis, network.vertex_offsets[:-1]) <= high
    return np.flatnonzero(near)
