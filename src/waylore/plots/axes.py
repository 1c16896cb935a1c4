"""Maps and bar charts on matplotlib's axes.

Maps are in longitude and latitude, so that they stack with each other and with GeoPandas layers.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import isfinite
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.display import as_figure, counted, printable
from waylore._core.geometry import METRES_PER_DEGREE, Box
from waylore._io.tables import ATTRIBUTION
from waylore.errors import InputError, missing_extra

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.collections import Collection

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a")
"""The first six are Okabe and Ito's, which colour-blind readers can tell apart."""
BLUE, RED, GREEN = COLOURS[:3]
GREY = "#b4b4b4"
_MAX_LABEL_LENGTH = 70
MOST_LINES = 100_000
_MAX_POINTS = 1_000_000
_MIN_SPAN_M = 300
_NEARBY_M = 5_000
"""A point this close to the rest is never left out of view as an outlier."""
_LEGEND_WIDTH_CHARS = 110
_NOTES, _CREDIT = "waylore-notes", "waylore-credit"


class Lines(NamedTuple):
    """Line i has the points `offsets[i]:offsets[i + 1]`."""

    lon: Floats
    lat: Floats
    offsets: Ints

    def take(self, rows: Ints) -> "Lines":
        offsets, points = ragged.take(self.offsets, rows)
        return Lines(self.lon[points], self.lat[points], offsets)


class MapPlot:
    """The layers that one call of `plot` adds to the axes."""

    def __init__(self, ax: "Axes | None") -> None:
        self.ax = _as_axes(ax, 8, 6.5)
        self.first = not self.ax.has_data()
        self._box = Box(*np.ravel([self.ax.get_xlim(), self.ax.get_ylim()], order="F"))

    def lines(self, lines: Lines, style: dict[str, Any], **defaults: Any) -> "Collection":
        """Draw lines as one collection. The caller's `style` overrides the defaults."""
        from matplotlib.collections import LineCollection

        offsets, points = lines.offsets, np.column_stack([lines.lon, lines.lat])
        if (step := len(points) // _MAX_POINTS + 1) > 1 and len(points) > 100 * len(offsets):
            offsets, kept = ragged.spans(offsets[:-1], -(-np.diff(offsets) // step), step)
            points = points[kept]
            self.note(f"one point in {step:,} is drawn")
        parts = [points[start:end] for start, end in pairwise(offsets.tolist())]
        drawn = LineCollection(parts, capstyle="round", joinstyle="round", **defaults)
        drawn.set(**style)
        self.ax.add_collection(drawn, autolim=False)
        return drawn

    def points(
        self, lon: Floats, lat: Floats, style: dict[str, Any], **defaults: Any
    ) -> "Collection":
        """Draw points, above any lines."""
        drawn = self.ax.scatter(lon, lat, **{"zorder": 4, "linewidths": 0, **defaults})
        drawn.set(**style)
        return drawn

    def scale(self, drawn: "Collection", label: str, **options: Any) -> None:
        """Add a colour bar of the map's own height."""
        bar = self.ax.inset_axes((1.02, 0.0, 0.03, 1.0))
        self.ax.figure.colorbar(drawn, cax=bar, label=_label_text(label), **options)

    def legend(self, entries: dict[str, "Artist"]) -> None:
        """Add to the legend, which lies below the map because trips often end in its corners."""
        known: dict[str, Any] = {}
        if (old := self.ax.get_legend()) is not None:
            known = {t.get_text(): h for t, h in zip(old.texts, old.legend_handles, strict=True)}
        known |= {_label_text(label): artist for label, artist in entries.items()}
        columns = max(_LEGEND_WIDTH_CHARS // (max(map(len, known)) + 6), 1)
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.05)}
        self.ax.legend(known.values(), known, ncols=columns, frameon=False, fontsize=9, **place)

    def credit(self, text: str = ATTRIBUTION) -> None:
        """Add the attribution of the roads, unless another layer has."""
        if text and self._corner(_CREDIT) is None:
            self._write(_CREDIT, text, 0.995, "right")

    def note(self, text: str) -> None:
        """Add a note on what was left out, below the notes of other layers."""
        if (notes := self._corner(_NOTES)) is None:
            self._write(_NOTES, text, 0.005, "left")
        else:
            notes.set_text(f"{notes.get_text()}\n{text}")

    def view(self, lon: Floats, lat: Floats) -> Box | None:
        """The bounding box of these points, without distant outliers."""
        if not len(lon):
            return None
        ends = (np.quantile(axis, [0.02, 0.98], method="inverted_cdf") for axis in (lon, lat))
        core = Box(*np.ravel(list(ends), order="F"))
        span_m = METRES_PER_DEGREE * max(core.east - core.west, core.north - core.south)
        near = core.grown(max(span_m / 2, _NEARBY_M)).holds(lon, lat)
        if outliers := len(lon) - int(near.sum()):
            self.note(f"{counted(outliers, 'far point')} out of view")
        return Box.of(lon[near], lat[near])

    def finish(self, title: str, box: Box | None, *, backdrop: bool = False) -> "Axes":
        """Show the box, and what earlier layers showed unless they were only a backdrop."""
        ax, shared = self.ax, not self.first and self.ax.get_gid() != "waylore-backdrop"
        if self.first or not backdrop:
            titles = dict.fromkeys([ax.get_title("left") if shared else "", _label_text(title)])
            ax.set_title("; ".join(filter(None, titles)), loc="left", fontsize="medium")
            ax.set_gid("waylore-backdrop" if backdrop else None)
        if box is None or (backdrop and not self.first):
            box = None if self.first else self._box
        else:
            box = padded(box)
            if shared:
                box = Box(*np.minimum(box, self._box)[:2], *np.maximum(box, self._box)[2:])
        if box is not None:
            ax.set(xlim=(box.west, box.east), ylim=(box.south, box.north))
            ax.set_aspect(1 / _lon_scale(box))
        ax.ticklabel_format(useOffset=False, style="plain")
        ax.tick_params(labelsize="x-small", colors="#666666")
        ax.locator_params(nbins=6)
        return ax

    def _corner(self, name: str) -> Any:
        return next((text for text in self.ax.texts if text.get_gid() == name), None)

    def _write(self, name: str, text: str, x: float, side: str) -> None:
        background = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
        place: dict[str, Any] = {"ha": side, "va": "bottom", "transform": self.ax.transAxes}
        self.ax.text(x, 0.005, text, gid=name, size="x-small", bbox=background, zorder=6, **place)


def padded(box: Box) -> Box:
    """The box with a margin, widened if it is a narrow strip, as for a trip due north."""
    lon_scale, least = _lon_scale(box), _MIN_SPAN_M / METRES_PER_DEGREE
    wide, high = (box.east - box.west) * lon_scale, box.north - box.south
    wide, high = 0.54 * max(wide, high, least) / lon_scale, 0.54 * max(high, 0.6 * wide, least)
    lon, lat = (box.west + box.east) / 2, (box.south + box.north) / 2
    return Box(lon - wide, lat - high, lon + wide, lat + high)


def sample(count: int, most: int) -> Array:
    """A sorted random sample of up to `most` indexes below `count`, with a fixed seed."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def _lon_scale(box: Box) -> float:
    """The length of a degree of longitude, in degrees of latitude."""
    return float(np.cos(np.radians(np.clip((box.south + box.north) / 2, -85, 85))))


class Bar(NamedTuple):
    """One score."""

    name: str
    value: float
    interval: tuple[float, float] | None = None
    baseline: bool = False


def draw_bars(
    ax: "Axes | None", title: str, groups: Mapping[str, Sequence[Bar]], *, alike: bool = True
) -> "Axes":
    """Bars under a heading for each group. Unless groups are `alike`, each has its own scale."""
    rows = sum(len(bars) + 1 for bars in groups.values())
    ax, row, names = _as_axes(ax, 8, 1 + 0.3 * rows), 0, {}
    for heading, bars in groups.items():
        ends = [max(bar.value, *(bar.interval or (0,))) for bar in bars]
        unit = 1 if alike else max((end for end in ends if isfinite(end)), default=0) or 1
        place = {"transform": ax.get_yaxis_transform(), "va": "center", "weight": "bold"}
        ax.text(0.005, row + 0.1, _label_text(heading), fontdict=place)
        for bar, end in zip(bars, ends, strict=True):
            names[row := row + 1] = _label_text(bar.name)
            if isfinite(bar.value):
                ax.barh(row, bar.value / unit, 0.7, color=GREY if bar.baseline else BLUE)
                ax.text(end / unit, row, f"  {as_figure(bar.value)}", va="center", size="small")
                if bar.interval:
                    ax.hlines(row, bar.interval[0] / unit, bar.interval[1] / unit, color="black")
        row += 1
    ax.set_yticks(list(names), list(names.values()))
    ax.tick_params(left=False, bottom=alike, labelbottom=alike)
    ax.spines[["top", "right", *([] if alike else ["bottom"])]].set_visible(False)
    ax.margins(x=0.12)
    ax.set_ylim(max(rows, 1) - 0.4, -0.6)
    ax.set_title(_label_text(title), loc="left", fontsize="medium")
    return ax


def _as_axes(ax: "Axes | None", width_in: float, height_in: float) -> "Axes":
    """The caller's axes, or those of a new figure of this size."""
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise missing_extra("plot", "Plots need") from error
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(figsize=(width_in, height_in), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise InputError(f"`ax=` takes matplotlib Axes, not {type(ax).__name__}.")
    return ax


def _label_text(label: object) -> str:
    """A label on one short line, with dollar signs escaped so that they start no formula."""
    text = printable(str(label))
    text = text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"
    return text.replace("$", r"\$")
