"""What a road node starts from: its form, and that of the street on which it lies.

These are the road features that reach only so far. Ranks within a city and flows across it would
make an embedding depend on how the map was cropped.
"""

import numpy as np
import polars as pl

from waylore.city import City
from waylore.roads.features.continuity import find_continuity
from waylore.roads.features.form import measure_form
from waylore.roads.features.streets import find_streets, total
from waylore.roads.labels import is_street

ALONG = "along"
"""Starts the name of each attribute that looks past the piece's own two junctions."""

_LONGEST_M = 2000
"""A street that leaves the map further off than this measures the same however it was cut."""
_SPREADS = (6, 40)
"""Steps along the street over which each attribute is averaged: a block or two, and a district."""


def road_attributes(city: City) -> pl.DataFrame:
    """A row per piece and a Float32 column per attribute, with nothing missing."""
    return city.derived(_measure)


def _measure(city: City) -> pl.DataFrame:
    streets = find_streets(city, is_street(city))
    continuity, length_m = find_continuity(streets), streets.graph.length_m
    degree = streets.degree[streets.graph.ends]
    columns = {
        name: values if values.dtype == bool else np.log1p(values)
        for name, values in measure_form(streets, continuity)._asdict().items()
    }
    columns |= {
        "length": np.log1p(length_m),
        "roundabout": streets.tags.roundabout,
        "least_degree": degree.min(axis=1),
        "most_degree": degree.max(axis=1),
    }
    for name in ("link", "stroke", "street"):
        whole_m = total(length_m, getattr(continuity, name))
        columns[f"{ALONG}_{name}_length"] = np.log1p(np.minimum(whole_m, _LONGEST_M))
    table = pl.DataFrame(columns).cast(pl.Float32)
    own, names = table.to_numpy(order="c"), table.columns
    for steps in _SPREADS:
        spread = continuity.spread(own, steps)
        table = table.hstack(
            pl.from_numpy(spread, [f"{ALONG}{steps}_{name}" for name in names], orient="row")
        )
    return table.with_columns(street=pl.Series(streets.kept, dtype=pl.Float32))
