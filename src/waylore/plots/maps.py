"""Layers in longitude and latitude, so that they stack with each other and with GeoPandas'."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE, Box
from waylore._core.summaries import counted
from waylore._io.tables import ATTRIBUTION
from waylore.plots.axes import as_axes, plain

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.collections import Collection

MOST_LINES = 100_000
_MOST_POINTS = 1_000_000
_LEAST_SPAN_M = 300
_NEARBY_M = 5_000
"""However tight the rest are, a point this close to them is no stray."""
_LEGEND_LETTERS = 110
_NOTES, _CREDIT = "waylore-notes", "waylore-credit"


class Lines(NamedTuple):
    """Line i has the points `offsets[i]:offsets[i + 1]`."""

    lon: Floats
    lat: Floats
    offsets: Ints

    def take(self, rows: Ints) -> "Lines":
        offsets, points = ragged.take(self.offsets, rows)
        return Lines(self.lon[points], self.lat[points], offsets)


class Map:
    """One call's layers on some axes."""

    def __init__(self, ax: "Axes | None") -> None:
        self.ax = as_axes(ax, 8, 6.5)
        self.first = not self.ax.has_data()
        self._box = Box(*np.ravel([self.ax.get_xlim(), self.ax.get_ylim()], order="F"))

    def lines(self, lines: Lines, style: dict[str, Any], **usual: Any) -> "Collection":
        """Draw lines as one collection. The caller's `style` overrides the `usual` one."""
        from matplotlib.collections import LineCollection

        offsets, points = lines.offsets, np.column_stack([lines.lon, lines.lat])
        if (step := len(points) // _MOST_POINTS + 1) > 1 and len(points) > 100 * len(offsets):
            offsets, kept = ragged.spans(offsets[:-1], -(-np.diff(offsets) // step), step)
            points = points[kept]
            self.note(f"one point in {step:,} is drawn")
        parts = [points[start:end] for start, end in pairwise(offsets.tolist())]
        drawn = LineCollection(parts, capstyle="round", joinstyle="round", **usual)
        drawn.set(**style)
        self.ax.add_collection(drawn, autolim=False)
        return drawn

    def points(self, lon: Floats, lat: Floats, style: dict[str, Any], **usual: Any) -> "Collection":
        """Draw points, above any lines."""
        drawn = self.ax.scatter(lon, lat, **{"zorder": 4, "linewidths": 0, **usual})
        drawn.set(**style)
        return drawn

    def scale(self, drawn: "Collection", label: str, **options: Any) -> None:
        """Add a colour bar of the map's own height."""
        bar = self.ax.inset_axes((1.02, 0.0, 0.03, 1.0))
        self.ax.figure.colorbar(drawn, cax=bar, label=plain(label), **options)

    def legend(self, entries: dict[str, "Artist"]) -> None:
        """Add to the legend, which lies below the map: a trip ends in a corner of its own."""
        known: dict[str, Any] = {}
        if (old := self.ax.get_legend()) is not None:
            known = {t.get_text(): h for t, h in zip(old.texts, old.legend_handles, strict=True)}
        known |= {plain(label): artist for label, artist in entries.items()}
        columns = max(_LEGEND_LETTERS // (max(map(len, known)) + 6), 1)
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.05)}
        self.ax.legend(known.values(), known, ncols=columns, frameon=False, fontsize=9, **place)

    def credit(self, text: str = ATTRIBUTION) -> None:
        """Say whose roads these are, once."""
        if text and self._corner(_CREDIT) is None:
            self._write(_CREDIT, text, 0.995, "right")

    def note(self, text: str) -> None:
        """Say what was left out, under what other layers have said."""
        if (notes := self._corner(_NOTES)) is None:
            self._write(_NOTES, text, 0.005, "left")
        else:
            notes.set_text(f"{notes.get_text()}\n{text}")

    def view(self, lon: Floats, lat: Floats) -> Box | None:
        """The box of these points, without the few that lie far from the rest."""
        if not len(lon):
            return None
        ends = (np.quantile(axis, [0.02, 0.98], method="inverted_cdf") for axis in (lon, lat))
        core = Box(*np.ravel(list(ends), order="F"))
        span_m = METRES_PER_DEGREE * max(core.east - core.west, core.north - core.south)
        near = core.grown(max(span_m / 2, _NEARBY_M)).holds(lon, lat)
        if strays := len(lon) - int(near.sum()):
            self.note(f"{counted(strays, 'far point')} out of view")
        return Box.of(lon[near], lat[near])

    def finish(self, title: str, box: Box | None, *, backdrop: bool = False) -> "Axes":
        """Show the box, and what earlier layers showed unless they were only a backdrop."""
        ax, shared = self.ax, not self.first and self.ax.get_gid() != "waylore-backdrop"
        if self.first or not backdrop:
            titles = dict.fromkeys([ax.get_title("left") if shared else "", plain(title)])
            ax.set_title("; ".join(filter(None, titles)), loc="left", fontsize="medium")
            ax.set_gid("waylore-backdrop" if backdrop else None)
        if box is None or (backdrop and not self.first):
            box = None if self.first else self._box
        else:
            box = framed(box)
            if shared:
                box = Box(*np.minimum(box, self._box)[:2], *np.maximum(box, self._box)[2:])
        if box is not None:
            ax.set(xlim=(box.west, box.east), ylim=(box.south, box.north))
            ax.set_aspect(1 / _squeeze(box))
        ax.ticklabel_format(useOffset=False, style="plain")
        ax.tick_params(labelsize="x-small", colors="#666666")
        ax.locator_params(nbins=6)
        return ax

    def _corner(self, name: str) -> Any:
        return next((text for text in self.ax.texts if text.get_gid() == name), None)

    def _write(self, name: str, text: str, x: float, side: str) -> None:
        ground = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
        place: dict[str, Any] = {"ha": side, "va": "bottom", "transform": self.ax.transAxes}
        self.ax.text(x, 0.005, text, gid=name, fontsize="x-small", bbox=ground, zorder=6, **place)


def framed(box: Box) -> Box:
    """With a margin, and widened until it is no strip: one trip may run due north."""
    squeeze, least = _squeeze(box), _LEAST_SPAN_M / METRES_PER_DEGREE
    wide, high = (box.east - box.west) * squeeze, box.north - box.south
    wide, high = 0.54 * max(wide, high, least) / squeeze, 0.54 * max(high, 0.6 * wide, least)
    lon, lat = (box.west + box.east) / 2, (box.south + box.north) / 2
    return Box(lon - wide, lat - high, lon + wide, lat + high)


def sample(count: int, most: int) -> Array:
    """Up to so many positions, in order, and the same every time."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def _squeeze(box: Box) -> float:
    """The length of a degree of longitude, in degrees of latitude."""
    return float(np.cos(np.radians(np.clip((box.south + box.north) / 2, -85, 85))))
