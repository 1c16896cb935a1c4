"""The page of `roads classify`."""

import numpy as np
import polars as pl

from waylore._core.summaries import as_distance, counted
from waylore.city import City
from waylore.report.roads import contents
from waylore.report.roads.contents import LISTED, SURE, Contents, Style, Table, View
from waylore.report.wording import Finding, Tile, percent
from waylore.roads.labels import CLASSES

_CAUTION = (
    "If the model was fitted on this map it has seen these tags, so agreement is no test of it. "
    "For that, run waylore roads evaluate."
)


def class_contents(table: pl.DataFrame, city: City) -> Contents:
    """Classes, suspect tags, probabilities and the confusion with the map's tags."""
    roads = contents.by_piece(table, city)
    tagged, untagged = (
        roads.drop_nulls("tagged_class"),
        roads.filter(pl.col("tagged_class").is_null()),
    )
    marked = roads.filter("suspect").sort("tag_support", "piece")
    suspects = contents.ways(marked)
    agreed = contents.share(tagged, pl.col("road_class") == pl.col("tagged_class"))
    unsure = contents.share(roads, pl.col("probability") < SURE)
    tiles = [
        contents.extent(roads),
        Tile(
            "Suspect tags",
            counted(len(suspects), "way"),
            [as_distance(float(marked["length_m"].sum()))],
        ),
        Tile(
            "Without a class",
            counted(untagged["way_id"].n_unique(), "way"),
            ["Each is given one"] * bool(len(untagged)),
        ),
        Tile("Unsure", unsure, [f"of the length has a probability under {percent(SURE)}"]),
    ]
    findings, details = _findings(suspects), []
    if len(tagged):
        findings.append(
            Finding(f"The model agrees with the tag on {agreed} of the tagged length.", _CAUTION)
        )
        pairs = tagged.select("tagged_class", "road_class")
        note = "Pieces, by the map's tag (rows) and the model's class (columns)."
        details.append(contents.confusion("Tags against the model", note, pairs, CLASSES, CLASSES))
    else:
        findings = [Finding("The map gives no road a class.", "Every class here is the model's.")]
    if len(suspects):
        details.append(_suspect_table(suspects))
    facts = roads.select(
        "piece",
        pl.col("road_class").alias("Model's class"),
        contents.as_percent("probability").alias("Probability"),
        contents.as_percent("tag_support").alias("Tag's support"),
        pl.col("suggested_class").alias("Suggested tag"),
    )
    views = [
        contents.categories(
            "Classes", "The class that the model gives each street.", roads, "road_class", CLASSES
        ),
        contents.categories(
            "Tags", "The class that the map gives it.", roads, "tagged_class", CLASSES
        ),
        _suspect_view(marked, suspects),
        contents.certainty(roads, "road_class"),
    ]
    beside = contents.lengths("Length by the model's class", roads, "road_class", CLASSES)
    notes = [f"Figures are from every street. Lists hold up to {LISTED} ways; the table has all."]
    return Contents("Road classes", tiles, findings, beside, views, facts, details, notes)


def _findings(suspects: pl.DataFrame) -> list[Finding]:
    if not len(suspects):
        return [
            Finding("No tag looks wrong.", "Each has support from its road's form or neighbours.")
        ]
    changes = suspects.group_by("tagged_class", "suggested_class").len()
    tag, suggested, count = changes.sort(
        -pl.col("len").cast(int), "tagged_class", "suggested_class"
    ).row(0)
    first = suspects.row(0, named=True)
    return [
        Finding(
            f"{counted(len(suspects), 'way has', 'ways have')} a tag worth checking.",
            f"The commonest case is {tag} where {suggested} fits better ({count:,}). "
            "These are leads to check, not verdicts.",
        ),
        Finding(
            f"The least supported tag is on {first['street'] or 'an unnamed road'}.",
            f"Way {first['way_id']} is {_change(first)}.",
        ),
    ]


def _change(way: dict[str, object]) -> str:
    return f"tagged {way['tagged_class']}, and looks {way['suggested_class']}"


def _suspect_view(marked: pl.DataFrame, suspects: pl.DataFrame) -> View:
    tag, suggested = (
        marked[name].cast(pl.Enum(CLASSES)).to_physical().to_numpy()
        for name in ("tagged_class", "suggested_class")
    )
    count = f"{min(len(suspects), LISTED):,} of {counted(len(suspects), 'way')}"
    listed = suspects.head(LISTED).iter_rows(named=True)
    return View(
        "Suspect tags",
        f"{count}, the least supported first.",
        [Style("Looks less important", "#d55e00", 5), Style("Looks more important", "#0072b2", 5)],
        marked["piece"].to_numpy(),
        np.asarray(suggested < tag, np.int64),
        [(way["pieces"], f"{_change(way)} · {as_distance(way['length_m'])}") for way in listed],
        dotted=True,
    )


def _suspect_table(suspects: pl.DataFrame) -> Table:
    rows = [
        [
            way["street"] or "Unnamed road",
            str(way["way_id"]),
            way["tagged_class"],
            way["suggested_class"],
            percent(way["tag_support"]),
        ]
        for way in suspects.head(10).iter_rows(named=True)
    ]
    return Table(
        "The least supported tags", ["Street", "Way", "Tagged", "Suggested", "Support"], rows
    )
