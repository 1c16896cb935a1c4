"""The change in speed between two periods, with intervals that allow for days and drivers.

Traversals on one day share its weather and events, and those of one driver share a manner of
driving. So the variance of the log ratio of the two speeds is cluster-robust in both directions.
"""

import numpy as np
import polars as pl
from scipy import special

from waylore._core.display import counted
from waylore.mobility.periods import DAY_MINUTES, Grouping, Period

WIDE_COLUMNS = ("change_pct", "change")
_LEVEL = 0.95
_LEAST_ERROR = 1e-3
"""Of the log ratio, so that rounding makes no change out of speeds that never vary."""


def compare(
    batch: pl.DataFrame, grouping: Grouping, periods: tuple[Period, Period], least: int
) -> pl.DataFrame:
    """A row for each `segment` and group with at least so many traversals in each period.

    A moment in both periods counts for the second.
    """
    minute = batch["minute"].to_numpy()
    group, (before, after) = grouping.groups(minute), (one.holds(minute) for one in periods)
    passes = batch.select(
        "driver",
        pl.col("metres", "seconds").cast(pl.Float64),
        key=pl.col("segment").cast(pl.Int64) * grouping.count + pl.Series(group),
        after=pl.Series(after),
        day=pl.col("minute") // DAY_MINUTES,
    ).filter((group >= 0) & (before | after))
    sides = passes.group_by("key", "after").agg(
        traversals=pl.len().cast(pl.Int64),
        days=pl.col("day").n_unique().cast(pl.Int64),
        speed_kmh=3.6 * pl.sum("metres") / pl.sum("seconds"),
    )
    first, second = (
        sides.filter(pl.col("traversals") >= least, after=side)
        .drop("after")
        .select("key", pl.exclude("key").name.suffix(suffix))
        for side, suffix in ((False, "_before"), (True, "_after"))
    )
    table = first.join(second, "key")
    table = table.join(_errors(passes.join(table, "key", "semi")), "key").sort("key")
    segment, group = np.divmod(table["key"].to_numpy(), grouping.count)
    labels = pl.DataFrame([pl.Series("segment", segment), *grouping.columns(group)])
    return labels.hstack(_with_intervals(table).drop("key", "error", "freedom"))


def with_q_values(table: pl.DataFrame) -> pl.DataFrame:
    """Add Benjamini and Hochberg's false discovery rate, over all the rows that were tested."""
    p_value = table["p_value"].to_numpy()
    ranked = np.argsort(p_value)[: table["p_value"].count()]
    rates = p_value[ranked] * (len(ranked) / np.arange(1, len(ranked) + 1))  # never rounded below p
    q_value = np.full(len(table), np.nan)
    q_value[ranked] = np.minimum.accumulate(rates[::-1])[::-1]
    place = table.get_column_index("p_value") + 1
    return table.clone().insert_column(place, pl.Series("q_value", q_value, nan_to_null=True))


def _errors(passes: pl.DataFrame) -> pl.DataFrame:
    """The standard `error` of each key's log ratio, and its degrees of `freedom`; null if none."""
    time, share = (
        pl.col(name) / pl.sum(name).over("key", "after") for name in ("seconds", "metres")
    )
    residuals = passes.with_columns(residual=time - share, share=share)
    days, drivers, both = (
        _clustered(residuals, by, name)
        for by, name in ((["day"], "day"), (["driver"], "driver"), (["day", "driver"], "both"))
    )
    day, driver = pl.col("day_variance"), pl.col("driver_variance")
    variance = pl.max_horizontal(day + driver - pl.col("both_variance"), day, driver)
    terms = (
        pl.col(f"{name}_variance") ** 2 / pl.col(f"{name}_freedom")
        for name in ("day", "driver", "both")
    )
    pooled = variance**2 / (pl.sum_horizontal(terms, ignore_nulls=False) + 1e-36)
    least = pl.min_horizontal("day_freedom", "driver_freedom")
    # One driver throughout is compared with themselves; one in a single period cannot be.
    freedom = pl.when(driver_clusters=1).then("day_freedom").otherwise(pooled.clip(least))
    return (
        days.join(drivers, "key")
        .join(both, "key")
        .select("key", error=variance.sqrt().clip(_LEAST_ERROR), freedom=freedom)
    )


def _clustered(residuals: pl.DataFrame, by: list[str], name: str) -> pl.DataFrame:
    """The bias-reduced (CR2) variance over some clusters, with Satterthwaite's degrees of freedom.

    The latter are null where a period has a single cluster.
    """
    share, rest = pl.col("share"), (1 - pl.col("share")).clip(1e-9)
    clusters = (
        residuals.group_by("key", "after", *by)
        .agg(pl.sum("residual", "share"))
        .with_columns(residual=pl.col("residual") / rest.sqrt(), weight=share**2 / rest)
    )
    # A day or driver in both periods moves both speeds, and so cancels out of their ratio.
    signed = pl.col("residual") * (2 * pl.col("after").cast(pl.Float64) - 1)
    variance = (
        clusters.group_by("key", *by)
        .agg(signed.sum())
        .group_by("key")
        .agg(variance=pl.col("residual").pow(2).sum(), clusters=pl.len())
    )
    weight, own = pl.col("weight"), pl.col("own")
    freedom = (
        clusters.group_by("key", "after")
        .agg(
            own=pl.col("residual").pow(2).sum() + 1e-18,
            inverse=share.pow(2).sum() + weight.sum() ** 2 - weight.pow(2).sum(),
            clusters=pl.len(),
        )
        .group_by("key")
        .agg(
            freedom=pl.when(pl.min("clusters") > 1).then(
                own.sum() ** 2 / (own**2 * pl.col("inverse")).sum()
            )
        )
    )
    return variance.join(freedom, "key").select("key", pl.exclude("key").name.prefix(f"{name}_"))


def _with_intervals(table: pl.DataFrame) -> pl.DataFrame:
    before, after, error, freedom = (
        table[name].to_numpy()
        for name in ("speed_kmh_before", "speed_kmh_after", "error", "freedom")
    )
    ratio = np.log(after / before)
    margin = special.stdtrit(freedom, (1 + _LEVEL) / 2) * error
    figures = {
        "change_kmh": after - before,
        "change_pct": 100 * np.expm1(ratio),
        "change_pct_low": 100 * np.expm1(ratio - margin),
        "change_pct_high": 100 * np.expm1(ratio + margin),
        "p_value": 2 * special.stdtr(freedom, -np.abs(ratio) / error),
    }
    kind = np.select([np.isnan(margin), ratio > margin, ratio < -margin], [0, 1, 2], 3)
    kinds = pl.Series("change", ["untested", "faster", "slower", "no clear change"])
    columns = (pl.Series(name, values, nan_to_null=True) for name, values in figures.items())
    return table.with_columns(*columns, kinds.gather(kind))


def overview(table: pl.DataFrame) -> str:
    """How many rows changed, and how many of those are more than the chance of testing many."""
    tested = table.drop_nulls("p_value")
    if tested.is_empty():
        return "No change could be tested: that needs passes on two or more days of each period."

    def changes(rows: pl.DataFrame) -> str:
        slower, faster = ((rows["change"] == kind).sum() for kind in ("slower", "faster"))
        return f"{slower:,} slower and {faster:,} faster"

    return (
        f"{counted(len(tested), 'row')} tested: {changes(tested)}. Allowing for chance among that "
        f"many (q_value under 0.05): {changes(tested.filter(pl.col('q_value') < 0.05))}."
    )
