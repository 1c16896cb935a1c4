"""The page that `analyze` writes."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from waylore._core.display import counted
from waylore.matching import MatchedTrips
from waylore.report import overview
from waylore.report.assets import Assets
from waylore.report.base_map import BaseMap
from waylore.report.cases import MOST_FIXES, Showcase, listed_rows, trips_data
from waylore.report.scores import Section
from waylore.report.templates import render
from waylore.report.traffic import passes, traffic_data
from waylore.tasks import Task


def render_report(
    matched: MatchedTrips,
    trips: pl.DataFrame,
    speed_sums: pl.DataFrame,
    shown: Showcase,
    sections: Sequence[Section],
    skipped: dict[Task[Any, Any], str],
) -> str:
    """The report on matched trips, from their tables of results and the scores of each task."""
    base = BaseMap.of(matched.city, passes(matched).reshape(-1, 2).sum(axis=1).astype(float))
    traffic, traffic_notes = traffic_data(matched, speed_sums, base)
    on_road = matched.fixes.row >= 0
    framed = on_road if on_road.any() else ~on_road
    data = {
        "map": base.data(matched.trips.lon[framed], matched.trips.lat[framed]),
        "traffic": traffic,
        **trips_data(matched, trips, shown),
    }
    hours, simulated = overview.Hours.of(matched), matched.trips.simulated
    leading = (
        one.finding()
        for one in sections
        if one.task.report_text.on_first_screen and not one.sampled
    )
    notes = [
        "Counts, speeds and volumes are worked out from every trip.",
        f"{len(listed_rows(shown.listings)):,} of {counted(len(trips), 'trip')} can be opened on "
        f"the map, each with up to {MOST_FIXES:,} fixes. Their tracks, ids and drivers, and the "
        "routes of trips like them, are in this file: mind whom you send it to.",
        *shown.details.notes,
        base.note("the most driven"),
        *traffic_notes,
    ]
    return render(
        "report.html",
        Assets.with_map(["traffic", "trip", "trips_page"], data),
        matched.city.credit,
        title=counted(len(trips), "simulated trip" if simulated else "trip"),
        subtitle=overview.period(matched.trips),
        simulated=simulated,
        tiles=overview.tiles(matched, trips),
        findings=[*overview.data_findings(matched, trips, hours), *filter(None, leading)],
        charts=hours.charts(),
        sections=sections,
        skipped=skipped,
        inferred=matched.trips.reading.inferred,
        listings=[
            (one["title"], [(data["trips"][it["trip"]]["id"], it["line"]) for it in one["items"]])
            for one in data["lists"]
        ],
        notes=notes,
    )
