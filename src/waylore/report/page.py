"""The page that `analyze` writes. It makes no network request and runs no script."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore.matching import FIX_STATUSES, MatchedTrips
from waylore.report.templates import render
from waylore.trips.summary import summarise

_LISTED = 10


class Section(NamedTuple):
    """One task's scores: tables as (title, header, rows), and notes on them."""

    task: str
    tables: Sequence[tuple[str, list[str], list[list[str]]]]
    notes: list[str]


def render_report(
    matched: MatchedTrips, trips: pl.DataFrame, sections: list[Section], skipped: dict[str, str]
) -> str:
    """The report on matched trips, their table of results, and the scores of each task."""
    fixes = np.bincount(matched.fixes.status, minlength=len(FIX_STATUSES))
    return render(
        "report.html",
        simulated=matched.trips.simulated,
        data=summarise(matched.trips),
        km=trips["length_m"].sum() / 1000,
        trip_statuses=trips["status"].value_counts(sort=True).rows(),
        fix_statuses=zip(FIX_STATUSES, fixes.tolist(), strict=True),
        oddest=trips.drop_nulls("anomaly_score")
        .sort("anomaly_score", descending=True)
        .head(_LISTED)
        .to_dicts(),
        worst=trips.filter(pl.col("parts") > 0).sort("quality").head(_LISTED).to_dicts(),
        sections=sections,
        skipped=skipped,
    )
