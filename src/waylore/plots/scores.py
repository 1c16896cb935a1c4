"""Scores as bars."""

from collections.abc import Mapping, Sequence
from math import isfinite
from typing import TYPE_CHECKING, NamedTuple

from waylore._core.summaries import as_figure
from waylore.plots.axes import BLUE, GREY, as_axes, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    ax, row, names = as_axes(ax, 8, 1 + 0.3 * rows), 0, {}
    for heading, bars in groups.items():
        ends = [max(bar.value, *(bar.interval or (0,))) for bar in bars]
        unit = 1 if alike else max((end for end in ends if isfinite(end)), default=0) or 1
        place = {"transform": ax.get_yaxis_transform(), "va": "center", "weight": "bold"}
        ax.text(0.005, row + 0.1, plain(heading), fontdict=place)
        for bar, end in zip(bars, ends, strict=True):
            names[row := row + 1] = plain(bar.name)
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
    ax.set_title(plain(title), loc="left", fontsize="medium")
    return ax
