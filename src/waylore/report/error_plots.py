"""How the errors on test trips are spread."""

import numpy as np
import polars as pl

from waylore._core.arrays import Floats
from waylore._core.display import counted
from waylore.report.charts import PALETTE, Axis, Chart, Series, by_hour

_FEWEST_IN_AN_HOUR = 5


def error_charts(rows: dict[str, pl.DataFrame], chosen: str, hour: Floats) -> list[Chart]:
    """For errors in metres or seconds, from each engine's rows and the hours of departure."""
    if "error_m" in rows[chosen]:
        errors = {name: frame["error_m"].to_numpy() for name, frame in rows.items()}
        return [_within("How far off the guess is", "Error in metres", errors)]
    if not {"error_s", "actual_s", "seconds"} <= set(rows[chosen].columns):
        return []
    actual, expected = rows[chosen].select("actual_s", "seconds").fill_null(0).to_numpy().T
    errors = {name: frame["error_s"].to_numpy() for name, frame in rows.items()}
    return [
        _expected_against_actual(actual / 60, expected / 60, chosen),
        _within("How far off the time is", "Error in seconds", errors),
        *_by_hour(errors[chosen], hour, chosen),
    ]


def _expected_against_actual(actual: Floats, expected: Floats, engine: str) -> Chart:
    x = Axis.reaching("Actual minutes", float(np.quantile(np.maximum(actual, expected), 0.99)))
    beyond, ends = int(np.sum(np.maximum(actual, expected) > x.top)), np.array([0, x.top])
    note = f"{engine} on {counted(len(actual), 'test trip')}. Below the line, a trip ran late."
    return Chart(
        "Expected against actual",
        f"{note} {beyond:,} off the scale." if beyond else note,
        x,
        x._replace(label="Expected minutes"),
        [Series("dots", actual, expected), Series("guide", ends, ends)],
    )


def _within(title: str, label: str, errors: dict[str, Floats]) -> Chart:
    shares = np.linspace(0, 1, 101)
    series = [
        Series("line", np.quantile(values, shares), 100 * shares, name, colour)
        for (name, values), colour in zip(errors.items(), PALETTE, strict=False)
    ]
    count = counted(len(next(iter(errors.values()))), "test trip")
    x = Axis.reaching(label, max(float(one.x[95]) for one in series))
    note = f"The share of {count} with an error this small. Higher is better."
    return Chart(title, note, x, Axis("% of trips", 100, 25), series)


def _by_hour(errors: Floats, hour: Floats, engine: str) -> list[Chart]:
    counts = np.bincount(hour.astype(int), minlength=24)
    enough = counts >= _FEWEST_IN_AN_HOUR
    if enough.sum() < 3:
        return []
    means = np.bincount(hour.astype(int), errors, 24) / np.where(enough, counts, np.nan)
    note = f"{engine}, in hours with {_FEWEST_IN_AN_HOUR} or more of those trips."
    return [by_hour("Mean error by hour", note, "Seconds", means)]
