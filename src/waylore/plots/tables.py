"""`plot`, for the results that are plain tables."""

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Ints
from waylore._core.display import counted
from waylore.errors import InputError
from waylore.plots.axes import (
    BLUE,
    COLOURS,
    GREY,
    MOST_LINES,
    Bar,
    Lines,
    MapPlot,
    draw_bars,
    sample,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import Collection

_DEFAULT_COLUMNS = ("minutes", "change_pct", "speed_kmh", "road_class", "label", "score", "quality")
"""A table is coloured by the first of these that it has, by default."""
_POSITION_COLUMNS = (("geometry",), ("lon", "lat"), ("first_lon", "first_lat"))
_MAX_ROUTES = 5_000


def plot(
    table: pl.DataFrame, column: str | None = None, *, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """Draw a table of roads, routes or places as a map, or one of road scores as bars.

    Args:
        table: One with `geometry`, with `lon` and `lat`, or with `split` and `macro_f1`.
        column: What to colour by, or the score to show; by default the table's main answer.
        ax: Axes to draw on, such as those of `city.plot()`.
        style: matplotlib's properties of the lines or points, such as `cmap` or `linewidth`.
    """
    if not isinstance(table, pl.DataFrame):
        raise InputError(
            f"`plot` takes a polars frame, not {type(table).__name__}. Trips, cities, models and "
            "evaluations have a `.plot()` of their own."
        )
    if column is not None and column not in table.columns:
        raise InputError(f"There is no column {column!r}; there are {', '.join(table.columns)}.")
    if {"split", "macro_f1"} <= set(table.columns):
        return _scores(table, column or "macro_f1", ax)
    if column is None and "color" not in style:
        column = next((name for name in _DEFAULT_COLUMNS if name in table.columns), None)
    places = next((names for names in _POSITION_COLUMNS if set(names) <= set(table.columns)), None)
    if places is None:
        raise InputError(
            "This table has no places to draw. Join it to `matched.route_table()` on trip_id."
        )
    chart, placed = MapPlot(ax), table.drop_nulls(places)
    if missing := len(table) - len(placed):
        chart.note(f"{counted(missing, 'row')} without a place")
    most = _MAX_ROUTES if "geometry" in places and "trip_id" in table.columns else MOST_LINES
    if len(placed) > most:
        chart.note(f"a random {most:,} of {len(placed):,} rows")
        placed = placed[sample(len(placed), most)]
    if "geometry" in places:
        lines, rows = _lines(placed["geometry"])
        lon, lat, drawn = lines.lon, lines.lat, chart.lines(lines, {}, linewidth=1.2, zorder=3)
    else:
        lon, lat = (placed[name].to_numpy() for name in places)
        rows, drawn = np.arange(len(placed)), chart.points(lon, lat, {}, s=style.pop("s", 14))
    if column is None or not len(rows):
        drawn.set_color(BLUE)
    else:
        _colour(chart, drawn, placed[column].gather(rows))
    drawn.set(**style)
    if "geometry" in places:
        chart.credit()
    title = counted(len(table), "simulated row" if "simulated" in table.columns else "row")
    return chart.finish(f"{title}, by {column}" if column else title, chart.view(lon, lat))


def _lines(geometry: pl.Series) -> tuple[Lines, Ints]:
    """The lines or outlines in a column of WKB, and the row that each comes from."""
    import shapely

    if geometry.dtype != pl.Binary:
        raise InputError("`geometry` must hold WKB, as in Parquet; a CSV file has it as text.")
    shapes = shapely.from_wkb(geometry.to_numpy())
    outlines = np.where(shapely.get_dimensions(shapes) == 2, shapely.boundary(shapes), shapes)
    parts, rows = shapely.get_parts(outlines, return_index=True)
    lon, lat = shapely.get_coordinates(parts).T
    return Lines(lon, lat, ragged.offsets_from(shapely.get_num_coordinates(parts))), rows


def _colour(chart: MapPlot, drawn: "Collection", values: pl.Series) -> None:
    """Colour numbers from their 1st to 99th percentile, and other values by category."""
    from matplotlib import colormaps
    from matplotlib.colors import to_rgba_array
    from matplotlib.lines import Line2D

    if values.dtype.is_numeric():
        numbers = np.ma.masked_invalid(values.cast(pl.Float64).to_numpy())
        drawn.set(array=numbers, cmap=colormaps["viridis"].with_extremes(bad=GREY))
        if numbers.count():
            drawn.set_clim(*np.quantile(numbers.compressed(), [0.01, 0.99], method="nearest"))
        chart.scale(drawn, values.name, extend="both")
        return
    if values.dtype.is_nested() or values.dtype == pl.Binary:
        raise InputError(f"Cannot colour by {values.name}; name a column of numbers or text.")
    names = values.cast(pl.String).alias("name")
    counts = names.drop_nulls().value_counts().sort("count", "name", descending=[True, False])
    kinds = sorted(counts["name"].head(len(COLOURS)))  # so that two plots of the same kinds agree
    number = names.replace_strict(kinds, range(len(kinds)), default=-1).fill_null(-1).to_numpy()
    drawn.set(color=to_rgba_array([*COLOURS, GREY])[number])
    colours = dict(zip(kinds, COLOURS, strict=False))
    if (number < 0).any():
        colours["other or none"] = GREY
    chart.legend({name: Line2D([], [], color=one, linewidth=3) for name, one in colours.items()})


def _scores(table: pl.DataFrame, metric: str, ax: "Axes | None") -> "Axes":
    """Bars for a table from `roads.evaluate` or `roads.evaluate_alignment`."""
    if not table[metric].dtype.is_numeric():
        raise InputError(f"{metric} is not a score; choose macro_f1 or accuracy.")
    groups: dict[str, list[Bar]] = {}
    for row in table.drop_nulls(metric).iter_rows(named=True):
        share = f"{100 * row['share']:g}% of the labels" if "share" in row else None
        heading = ", ".join(filter(None, (f"{row['split']} split", row.get("city"), share)))
        name = str(row.get("model", row.get("method", "")))
        name += "" if row.get("samples") is None else f", K = {row['samples']}"
        groups.setdefault(heading, []).append(Bar(name, row[metric]))
    return draw_bars(ax, metric, groups)
