"""Axes to draw on, and text that is shown as it is."""

from typing import TYPE_CHECKING

from waylore._core.extras import missing_extra
from waylore._core.summaries import printable
from waylore.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a")
"""The first six are Okabe and Ito's, which colour-blind readers can tell apart."""
BLUE, RED, GREEN = COLOURS[:3]
GREY = "#b4b4b4"
_LONGEST_LABEL = 70


def as_axes(ax: "Axes | None", width_in: float, height_in: float) -> "Axes":
    """The caller's axes, or those of a new figure of this size."""
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise missing_extra("plot", "Plots need") from error
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(figsize=(width_in, height_in), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise InputError(f"`ax` takes matplotlib Axes, not {type(ax).__name__}.")
    return ax


def plain(label: object) -> str:
    """One short line, in which a dollar sign starts no formula."""
    text = printable(str(label))
    text = text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
    return text.replace("$", r"\$")
