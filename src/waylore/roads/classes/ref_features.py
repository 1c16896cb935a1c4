"""The classifier's features: those of the road, and the standing of its route number in the map.

In most countries a road's class follows its number, and a shorter number means a greater road.
"""

import numpy as np
import polars as pl

from waylore.city import City
from waylore.roads.features import RANK_WEIGHT_M, road_features, weighted_rank
from waylore.roads.graph import cached_on_city
from waylore.roads.streets import StreetNetwork, street_network

_USUAL_DIGITS = 3


@cached_on_city
def class_features(city: City) -> pl.DataFrame:
    """A row per piece, with all the map's tags."""
    return with_ref_features(street_network(city), road_features(city))


def with_ref_features(streets: StreetNetwork, table: pl.DataFrame) -> pl.DataFrame:
    """Add to the `feature_table` of `streets` columns that are 0 for a road with no ref.

    A route is all the roads of one ref, and a series all those whose refs have one pattern.
    """
    numbered = (streets.tags.ref > 0) & streets.kept
    weight = np.minimum(streets.graph.length_m, RANK_WEIGHT_M) * numbered
    digits = streets.city.pieces["ref"].str.extract(r"(\d+)").str.len_chars()
    short = 1 / digits.fill_null(_USUAL_DIGITS).to_numpy()
    columns = {"short": short, "short_rank": weighted_rank(weight, short)}
    for label, code in (("route", streets.tags.ref), ("series", streets.tags.ref_form)):
        group = np.unique(code * streets.kept, return_inverse=True)[1]
        for name in ("importance", "dual", "trunk_flow_30k"):
            columns[f"{label}_{name}"] = streets.mean(table[name].to_numpy(), group)
        turnings = streets.mean(streets.form.square_junctions, group)
        columns[f"{label}_free_flow"] = 1 / (1 + 3 * turnings)
        columns[f"{label}_rank"] = weighted_rank(weight, columns[f"{label}_importance"])
    return table.with_columns(
        pl.Series(f"ref_{name}", values * numbered, pl.Float32) for name, values in columns.items()
    )
