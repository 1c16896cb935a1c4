"""Charts, laid out as the coordinates and paths that the `chart` macro writes as SVG."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from waylore._core.arrays import Floats

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#777777")
"""Okabe and Ito's colours, which readers with any common colour blindness can tell apart."""
_DASHES = ("none", "7 4", "2 3", "10 3 2 3")
_WIDTH, _LEFT, _RIGHT, _TOP, _BELOW = 400, 48, 388, 8, 38


class Series(NamedTuple):
    """Points in the data's own units. A `guide` is a reference line that the legend leaves out."""

    kind: Literal["bars", "line", "dots", "guide"]
    x: Floats
    y: Floats
    name: str = ""
    colour: str = PALETTE[0]


class Axis(NamedTuple):
    """From 0 to `top`, with a tick every `step`."""

    label: str
    top: float
    step: float

    @classmethod
    def covering(cls, label: str, value: float) -> "Axis":
        """An axis with round ticks, the last of which is `value` or more."""
        rough = (value if value > 0 else 1) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return cls(label, step * max(math.ceil(value / step), 1), step)

    def ticks(self, start: float, end: float) -> list[tuple[float, str]]:
        values = np.arange(0, self.top + self.step / 2, self.step) if self.step else np.empty(0)
        places = self.place(values, start, end).tolist()
        return [
            (at, f"{value / 1000:,g}k" if self.top >= 10_000 and value else f"{value:,g}")
            for at, value in zip(places, values, strict=True)
        ]

    def place(self, values: Floats, start: float, end: float) -> Floats:
        return np.asarray(np.round(start + (end - start) * values / self.top, 1))


class Chart(NamedTuple):
    """A plot, with a `note` that says in words what it shows."""

    title: str
    note: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    height: int = 240

    @property
    def frame(self) -> tuple[int, int, int, int, int]:
        """The width; then the left, right, top and bottom of the plotted area."""
        return _WIDTH, _LEFT, _RIGHT, _TOP, self.height - _BELOW

    def paths(self) -> Iterator[tuple[Series, str, str]]:
        """Each series that has a point in range, with its SVG path and dash pattern."""
        bottom = self.height - _BELOW
        for number, series in enumerate(self.series):
            shown = (series.x <= self.x.top) & (series.y <= self.y.top)
            x = self.x.place(series.x[shown], _LEFT, _RIGHT).tolist()
            y = self.y.place(series.y[shown], bottom, _TOP).tolist()
            form = {"bars": f"M{{}} {bottom}V{{}}", "dots": "M{} {}h0"}.get(series.kind, "L{} {}")
            dashes = _DASHES[number % len(_DASHES)] if series.kind == "line" else "none"
            if shown.any():
                yield series, "M" + "".join(map(form.format, x, y))[1:], dashes


def by_hour(title: str, note: str, label: str, values: Floats, height: int = 240) -> Chart:
    """A bar for each of 24 values that is not NaN."""
    x, y = Axis("Local hour of departure", 24, 6), Axis.covering(label, float(np.nanmax(values)))
    return Chart(title, note, x, y, [Series("bars", np.arange(24) + 0.5, values)], height)
