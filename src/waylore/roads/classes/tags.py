"""Fills in `maxspeed`, `lanes` or `surface`, from the ways of the same map that have the tag."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.display import counted
from waylore.city import City
from waylore.city.osm.road_tags import parse_maxspeed_kmh
from waylore.errors import InputError
from waylore.roads.classes.neighbour_votes import Neighbourhood, VoteModel
from waylore.roads.classes.tag_values import FILLED_TAGS, FilledTag, standard_values, typed_values
from waylore.roads.classes.ways import StreetWays, way_links
from waylore.roads.features import feature_table
from waylore.roads.graph import cached_on_city, components, segment_table
from waylore.roads.labels import (
    CLASSES,
    check_streets,
    folds,
    is_street,
    macro_f1,
    tagged_classes,
)
from waylore.roads.streets import StreetNetwork, text_codes

MIN_TAGGED_STREETS = 10
_MAX_VALUES = 12
"""Rarer values share one last label, which is never an answer but takes its probability."""
_FEATURES = [
    *("importance", "street_flow", "flow_5k", "stroke_length", "street_length", "way_length"),
    *("oneway", "dual", "ref", "named", "off_ground", "roundabout", "bend", "dead_end"),
    *("lanes", "limit", "near_lanes", "near_limit", "link_length", "far_link_length"),
    *("density_rank_130m", "density_rank_520m", "far_signals", "stroke_junctions"),
    *("near_square_junctions", "near_two_way_junctions"),
]


class TagFiller(NamedTuple):
    """One tag of one map."""

    model: VoteModel
    values: list[str]
    """The candidates, the commonest first."""
    labels: Ints
    """Per way: an index into `values`, one more for a rarer value, or -1 for no valid tag."""
    road_class: Ints  # per way

    def predict(self, labels: Ints, wanted: Ints, seed: int) -> tuple[Ints, Floats]:
        """The likeliest value of each `wanted` way and its probability, given these `labels`.

        A class that has no label gets -1: side streets say nothing of a motorway's limit.
        """
        probabilities = self.model.probabilities(labels, wanted, seed)[:, :-1]
        answered = np.isin(self.road_class[wanted], self.road_class[labels >= 0])
        best = np.where(answered, probabilities.argmax(axis=1), -1)
        return best, np.where(answered, probabilities.max(axis=1), np.nan)


@cached_on_city
def tag_filler(city: City, tag: FilledTag) -> TagFiller:
    """Measure a map's ways as if none had the tag, and collect the values that they have."""
    check_streets(city)
    streets = StreetNetwork(city, is_street(city), ("maxspeed_kmh" if tag == "maxspeed" else tag,))
    ways = StreetWays.of(streets)
    given = standard_values(city, tag).gather(ways.piece)
    uses = pl.DataFrame({"value": given, "street": ways.street}).drop_nulls().unique()
    if (count := uses["street"].n_unique()) < MIN_TAGGED_STREETS:
        raise InputError(
            f"The map has a valid {tag} on {counted(count, 'street')}, and filling it in needs "
            f"{MIN_TAGGED_STREETS} to learn from. Read a larger area, or tag some more."
        )
    common = uses["value"].value_counts().sort("count", "value", descending=[True, False])
    repeated = max(int((common["count"] > 1).sum()), 1)  # one street's value may be a slip
    values = common["value"].head(min(repeated, _MAX_VALUES)).to_list()
    numbers = given.replace_strict(values, range(len(values)), default=len(values))
    labels = np.where(given.is_null(), -1, numbers.cast(int))
    classes, (kinds, neighbourhoods) = tagged_classes(city), _groups(streets, ways, tag)
    model = VoteModel(
        ways, _features(streets, ways), _magnitude(tag, values), kinds, neighbourhoods
    )
    return TagFiller(model, values, labels, classes[ways.piece])


def _features(streets: StreetNetwork, ways: StreetWays) -> Floats:
    highway = pl.col("highway").fill_null("")
    kinds = streets.city.pieces.select(
        "link",
        living=highway == "living_street",
        unclassified=highway == "unclassified",
        trunk=highway.str.starts_with("trunk"),
    )
    means = streets.mean(feature_table(streets)[_FEATURES].to_numpy(), streets.tags.way)
    values = np.column_stack([means, kinds.to_numpy(), tagged_classes(streets.city)])[ways.piece]
    standard = (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-3)
    return np.asarray(standard.clip(-3, 3), np.float32)


def _magnitude(tag: FilledTag, values: list[str]) -> Floats:
    """A limit or a count of lanes on a log scale, 0 at the commonest value."""
    if tag == "surface":
        return np.zeros(len(values) + 1)
    parse = parse_maxspeed_kmh if tag == "maxspeed" else float
    level = np.log(np.array([*map(parse, values), None], float))
    return np.asarray(np.nan_to_num(3 * (level - level[0])).clip(-3, 3))


def _groups(
    streets: StreetNetwork, ways: StreetWays, tag: FilledTag
) -> tuple[list[Ints], list[Neighbourhood]]:
    pieces, form, tags = streets.city.pieces, streets.form, streets.tags
    highway, *others = (
        pieces.select(text_codes(pl.col(key))).to_series().to_numpy()
        for key in ("highway", *(key for key in FILLED_TAGS if key != tag))
    )
    classes, link = tagged_classes(streets.city), pieces["link"].to_numpy()

    def groups(*columns: Array) -> Ints:
        # `lanes` counts both directions, so it compares only among roads with as many.
        return ways.groups(*columns, form.oneway & (tag == "lanes"))

    kinds = [groups(classes, link), groups(highway)]
    by_form = groups(highway, form.oneway, form.dual, tags.roundabout)
    wide = [*kinds, by_form, groups(), groups(np.where(form.ref, tags.ref, -1 - tags.way), link)]
    close = [
        groups(each) for each in (streets.street, streets.stroke, streets.link, _zones(streets))
    ]
    close += [groups(*others), groups(classes, link, *others)]
    return [*kinds, by_form], [*(Neighbourhood(it, 2) for it in wide), *map(Neighbourhood, close)]


def _zones(streets: StreetNetwork) -> Ints:
    """The local streets that join without meeting a main road, as those of a 30 zone do."""
    classes, graph = tagged_classes(streets.city), streets.graph
    on_main = np.zeros(len(streets.degree), bool)
    on_main[graph.ends[(classes >= 0) & (classes < CLASSES.index("local"))]] = True
    inside = ~on_main[streets.city.network.source[streets.moves.target]]
    return components(graph.size, *np.stack(streets.moves.pieces)[:, inside])


def _filled_pieces(city: City, tag: FilledTag, seed: int) -> pl.DataFrame:
    """A row per piece: the tag or else the prediction, whether it was `filled`, `probability`."""
    filler, typed = tag_filler(city, tag), typed_values(city, tag)
    ways = filler.model.ways
    wanted = np.flatnonzero(typed.gather(ways.piece).is_null())
    best, probability = np.full(len(ways.piece) + 1, -1), np.full(len(ways.piece) + 1, np.nan)
    best[wanted], probability[wanted] = filler.predict(filler.labels, wanted, seed)
    filled = typed.is_null().to_numpy() & (best[ways.of_piece] >= 0)
    row = np.where(filled, ways.of_piece, -1)
    table = pl.DataFrame(
        {
            tag: typed.fill_null(pl.Series([*filler.values, None])[best[row]]),
            "filled": filled,
            "probability": pl.Series(probability[row], dtype=pl.Float32, nan_to_null=True),
        }
    )
    return table.with_columns(pl.col(tag).cast(city.pieces[tag].dtype))


def tag_table(city: City, tag: FilledTag, seed: int) -> pl.DataFrame:
    """The table that `roads.classify(target=tag)` returns, with a row per segment of a street."""
    answers = city.pieces["name", "highway"].hstack(_filled_pieces(city, tag, seed))
    pieces = np.flatnonzero(is_street(city))
    table = segment_table(city, pieces, answers.with_columns(way_links(city))[pieces])
    return _by_direction(table, city.pieces[pieces]) if tag == "maxspeed" else table


def _by_direction(table: pl.DataFrame, pieces: pl.DataFrame) -> pl.DataFrame:
    """With each direction's own limit where the two differ, and with `maxspeed_kmh`."""
    forward, backward = pieces["maxspeed_forward"], pieces["maxspeed_backward"]
    own = pieces.select(pl.concat_list(forward, backward).explode()).to_series()
    differs = forward.ne_missing(backward).gather(np.arange(len(own)) >> 1)
    limit = own.zip_with(differs, table["maxspeed"]).alias("maxspeed")
    kmh = {value: parse_maxspeed_kmh(value) for value in limit.drop_nulls().unique()}
    return table.with_columns(limit).insert_column(
        table.get_column_index("maxspeed") + 1,
        limit.replace_strict(kmh, return_dtype=pl.Float32).alias("maxspeed_kmh"),
    )


def held_out_tags(city: City, tag: FilledTag, split: str, seed: int) -> pl.DataFrame:
    """A row per tagged way, predicted in five folds of whole "streets" or of 1 km "blocks".

    The columns are its `tag` and number of `stretches`, the model's `answer` and `probability`,
    and the `commonest` value for its class.
    """
    filler = tag_filler(city, tag)
    ways, known = filler.model.ways, np.flatnonzero(filler.labels >= 0)
    if split == "streets":
        group = np.unique(ways.street[known], return_inverse=True)[1]
        fold = np.random.default_rng(seed).permutation(group.max() + 1)[group] % 5
    else:
        fold = folds(city, ways.piece[known], "blocks", seed)
    if len(np.unique(fold)) < 2:
        raise InputError(f"The roads with {tag} lie in one 1 km block. Give a larger extract.")
    answer, commonest, probability = *np.empty((2, len(known)), int), np.empty(len(known))
    for held in (fold == number for number in np.unique(fold)):
        labels, rest = filler.labels.copy(), known[~held]
        labels[known[held]] = -1
        answer[held], probability[held] = filler.predict(labels, known[held], seed)
        counts = np.zeros((len(CLASSES) + 1, len(filler.values) + 1))
        np.add.at(counts, (filler.road_class[rest], labels[rest]), ways.stretches[rest])
        counts += counts.sum(axis=0) / (counts.sum() + 1)  # for ties, and classes with no label
        commonest[held] = counts[:, :-1].argmax(axis=1)[filler.road_class[known[held]]]
    names = pl.Series([*filler.values, None])
    return pl.DataFrame(
        {
            "stretches": ways.stretches[known],
            "tag": standard_values(city, tag).gather(ways.piece[known]),
            "answer": names[answer],
            "probability": pl.Series(probability, nan_to_null=True),
            "commonest": names[commonest],
        }
    )


def evaluate_tag(city: City, tag: FilledTag, seed: int) -> Iterator[dict[str, Any]]:
    """Rows of scores for the model and for the commonest value, by streets and by blocks."""
    for split in ("streets", "blocks"):
        ways = held_out_tags(city, tag, split, seed)
        rows = ways[np.repeat(np.arange(len(ways)), ways["stretches"])]
        for model, column in (("classify", "answer"), ("commonest", "commonest")):
            both = pl.concat([rows["tag"], rows[column].fill_null("")]).rank("dense").to_numpy()
            actual, predicted = np.split(both.astype(int), 2)
            scores = {"macro_f1": macro_f1(actual, predicted), "pieces": len(rows)}
            yield {
                "model": model,
                "split": split,
                "accuracy": np.mean(actual == predicted),
                **scores,
            }
