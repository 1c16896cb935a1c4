"""The HTML page on a tag that `roads.classify` filled in."""

import numpy as np
import polars as pl

from waylore._core.display import as_distance, counted, percent
from waylore.city import City
from waylore.report.charts import PALETTE
from waylore.report.road_layout import (
    MAX_LISTED,
    UNSURE_BELOW,
    LinkedCell,
    RoadPage,
    as_percent,
    by_way,
    length_share,
    lengths_by,
)

_BANDS = {"Under 60%": 0, "60 to 75%": UNSURE_BELOW, "75 to 90%": 0.75, "90% or more": 0.9}


def tag_page(roads: pl.DataFrame, tag: str, held_out: pl.DataFrame, city: City) -> str:
    """The values, which were filled in, and how often that was right on `held_out` streets."""
    page, given = RoadPage(f"Filling in {tag}", city), pl.col(tag).is_not_null()
    source = pl.when("filled").then(pl.lit("Filled in")).when(given).then(pl.lit("Tagged"))
    roads = roads.with_columns(pl.col(tag).cast(pl.String), source=source.fill_null("No answer"))
    filled = roads.filter("filled")
    page.add_extent_tile(roads)
    for name in ("Tagged", "Filled in"):
        ways = counted(roads.filter(source=name)["way_id"].n_unique(), "way")
        page.add_tile(name, length_share(roads, pl.col("source") == name), f"of the length: {ways}")
    unsure = length_share(filled, pl.col("probability") < UNSURE_BELOW)
    below = f"of the filled length has a probability under {UNSURE_BELOW:.0%}"
    page.add_tile("Unsure", unsure, below)

    page.add_finding(
        f"With whole streets held out, {_right(held_out, 'answer')} of stretches get their {tag}.",
        f"The commonest value for the class gets {_right(held_out, 'commonest')}. Both are "
        "measured on tagged roads, which are often not typical of the rest.",
    )
    if unanswered_m := float(roads.filter(~given)["length_m"].sum()):
        detail = f"No road of its class has a {tag} to learn from."
        page.add_finding(f"{as_distance(unanswered_m)} of road has no answer.", detail)
    page.add_finding("A filled value is an estimate.", "Check it on the ground before you map it.")

    values = list(lengths_by(roads.filter(given), tag))
    if len(values) <= len(PALETTE):
        values.reverse()  # the rarest get the widest lines
    page.add_category_view("Values", f"Each street's {tag}, tagged or not.", roads, tag, values)
    order = ["No answer", "Tagged", "Filled in"]
    page.add_category_view("Source", "Which values the map gives.", roads, "source", order)
    page.add_probability_view(filled, tag)

    title, bars = ("Length filled in", filled) if len(filled) else ("Length", roads.filter(given))
    page.add_length_bars(f"{title}, by {tag}", bars, tag, list(lengths_by(bars, tag))[:12])
    _add_reliability(page, held_out.drop_nulls("probability"))
    surest = by_way(filled.sort("probability", "piece", descending=True)).head(10)
    columns = "street", "way_id", "url", "highway", tag, "probability"
    rows = [
        [street or "Unnamed road", LinkedCell(str(way), url), highway, value, percent(chance)]
        for street, way, url, highway, value, chance in surest.select(columns).rows()
    ]
    page.add_table("The surest values", ["Street", "Way", "highway", tag, "Probability"], rows)
    chance = as_percent("probability")
    facts = roads.select("piece", "url", "highway", tag, Source="source", Probability=chance)
    note = f"Figures are from every street. Lists hold up to {MAX_LISTED} ways; the table has all."
    return page.render(facts, note)


def _right(ways: pl.DataFrame, column: str) -> str:
    right = ways.filter(pl.col(column) == pl.col("tag"))
    return percent(float(right["stretches"].sum()), float(ways["stretches"].sum()))


def _add_reliability(page: RoadPage, held_out: pl.DataFrame) -> None:
    band = np.digitize(held_out["probability"].to_numpy(), list(_BANDS.values())[1:])
    rows = [
        [name, f"{ways['stretches'].sum():,}", _right(ways, "answer")]
        for number, name in enumerate(_BANDS)
        if len(ways := held_out.filter(band == number))
    ]
    note = "Tagged roads, each predicted while its whole street was held out."
    page.add_table("How often it is right", ["Probability", "Stretches", "Right"], rows, note=note)
