"""The page of `roads align`."""

import polars as pl

from waylore._core.summaries import counted
from waylore.city import City
from waylore.report.charts import PALETTE
from waylore.report.roads import contents
from waylore.report.roads.contents import LISTED, SURE, Contents
from waylore.report.wording import Finding, Tile, percent

_MOST_TABULATED = 20


def alignment_contents(table: pl.DataFrame, city: City) -> Contents:
    """The labels, which were verified, how sure the rest are, and what each tag became."""
    roads = contents.by_piece(table, city).with_columns(
        pl.col("highway").fill_null("no class"),
        source=pl.when("verified").then(pl.lit("Verified")).otherwise(pl.lit("Predicted")),
    )
    labels, tags = _by_length(roads, "label"), _by_length(roads, "highway")
    predicted, verified = (
        roads.filter(~pl.col("verified")),
        contents.share(roads, pl.col("verified")),
    )
    unsure = contents.share(predicted, pl.col("probability") < SURE)
    tiles = [
        contents.extent(roads),
        Tile(
            "Labels given",
            f"{len(labels):,}",
            [f"from {counted(len(tags), 'class')} of the map"],
        ),
        Tile("Verified", verified, ["of the length keeps a label that you gave"]),
        Tile(
            "Unsure",
            unsure,
            [
                f"of the predicted length has a probability under {percent(SURE)}",
                "With few verified labels, probabilities only rank the roads",
            ],
        ),
    ]
    commonest = contents.share(roads, pl.col("label") == labels[0])
    findings = [
        Finding(f"The commonest label is {labels[0]}.", f"It covers {commonest} of the length."),
        Finding(
            "The predicted labels were learnt from the verified ones.",
            "This page does not score them; waylore roads evaluate-alignment does.",
        )
        if roads["verified"].any()
        else Finding(
            "No label was verified.",
            "All rest on a language model's reading of the class descriptions: check a sample.",
        ),
        *_most_divided(roads),
    ]
    facts = roads.select(
        "piece",
        Tag="highway",
        Label="label",
        Source="source",
        Probability=pl.when(~pl.col("verified")).then(contents.as_percent("probability")),
    )
    views = [
        contents.categories(
            "Labels",
            "Each road's label, verified or predicted.",
            roads,
            "label",
            labels[::-1] if len(labels) <= len(PALETTE) else labels,
        ),
        contents.certainty(predicted, "label"),
        contents.categories(
            "Verified", "Which labels you gave.", roads, "source", ["Verified", "Predicted"]
        ),
    ]
    crossing = contents.confusion(
        "What each tag became",
        f"Pieces, by tag (rows) and label (columns); up to {_MOST_TABULATED} of each.",
        roads.select("highway", "label"),
        tags[:_MOST_TABULATED],
        labels[:_MOST_TABULATED],
    )
    beside = contents.lengths("Length by label", roads, "label", labels[:_MOST_TABULATED])
    notes = [f"Figures are from every road. Lists hold up to {LISTED} ways; the table has all."]
    return Contents(
        "Roads in other classes", tiles, findings, beside, views, facts, [crossing], notes
    )


def _by_length(roads: pl.DataFrame, column: str) -> list[str]:
    totals = roads.group_by(column).agg(pl.col("length_m").sum())
    return totals.sort(-pl.col("length_m"), column)[column].to_list()


def _most_divided(roads: pl.DataFrame) -> list[Finding]:
    """The tag for which a lookup table would get the most length wrong."""
    pairs = roads.group_by("highway", "label").agg(pl.col("length_m").sum())
    strays = pairs.group_by("highway").agg(stray_m=pl.sum("length_m") - pl.max("length_m"))
    tag, stray_m = strays.sort(-pl.col("stray_m"), "highway").row(0)
    if not stray_m:
        return []
    own = roads.filter(highway=tag)
    parts = (
        f"{label} {contents.share(own, pl.col('label') == label)}"
        for label in _by_length(own, "label")[:3]
    )
    return [
        Finding(f"Roads tagged {tag} fall under several labels.", f"By length: {', '.join(parts)}.")
    ]
