"""Features of each piece, from its tags, shape and position in the network.

The `highway` tag only decides which ways are streets (`labels.is_street`), and POIs are not used. A
piece that is not a street is measured as if it were isolated. Saved models store the features'
names, so these cannot change.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Bools
from waylore.city import City
from waylore.roads.features.centrality import centrality_columns, measure_flows, weighted_by_flow
from waylore.roads.features.form import Columns, group_columns, measure_form, own_columns
from waylore.roads.features.streets import Continuity, StreetNetwork, find_continuity, find_streets
from waylore.roads.graph import cached_on_city
from waylore.roads.labels import is_street


class RoadFeatures(NamedTuple):
    """A street network and its features."""

    streets: StreetNetwork
    continuity: Continuity
    table: pl.DataFrame
    """A row per piece and a Float32 column per feature, with no missing values."""


@cached_on_city
def road_features(city: City) -> RoadFeatures:
    """The features of all a city's streets."""
    return masked_features(city, is_street(city))


def masked_features(city: City, kept: Bools, hidden: tuple[str, ...] = ()) -> RoadFeatures:
    """The features of a map that has only the `kept` pieces and lacks the `hidden` tags."""
    streets = find_streets(city, kept, hidden)
    continuity = find_continuity(streets)
    columns = (
        pl.Series(name, np.ascontiguousarray(values, np.float32))
        for name, values in _columns(streets, continuity)
    )
    return RoadFeatures(streets, continuity, pl.DataFrame(list(columns)))


def _columns(streets: StreetNetwork, continuity: Continuity) -> Columns:
    form = measure_form(streets, continuity)
    flows = measure_flows(streets, continuity, form)
    streets = weighted_by_flow(streets, flows)
    yield from own_columns(streets, continuity, form)
    for label, group in (("stroke", continuity.stroke), ("street", continuity.street)):
        for name, values in group_columns(streets, form, group):
            yield f"{label}_{name}", values
    yield from centrality_columns(streets, continuity, form, flows)
