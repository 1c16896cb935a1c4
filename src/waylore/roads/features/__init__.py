"""Named attributes of each piece that say nothing of its class but what its form and place do.

The `highway` tag decides which ways are streets at all (`labels.is_street`), and nothing more.
No attribute reads a POI. A piece that is not a street is measured as if it stood alone.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Bools
from waylore.city import City
from waylore.roads.features.continuity import Continuity, find_continuity
from waylore.roads.features.form import Columns, group_columns, measure_form, own_columns
from waylore.roads.features.standing import standing_columns
from waylore.roads.features.streets import Streets, find_streets
from waylore.roads.features.traffic import measure_flows, weighed_by_traffic
from waylore.roads.labels import is_street


class Survey(NamedTuple):
    """A network, measured."""

    streets: Streets
    continuity: Continuity
    table: pl.DataFrame
    """A row per piece and a Float32 column per attribute, with nothing missing."""


def survey(city: City) -> Survey:
    """All of a city's streets, measured once for each city."""
    return city.derived(_whole)


def partial_survey(city: City, kept: Bools, hidden: tuple[str, ...] = ()) -> Survey:
    """The city as a poorer map would show it: only the `kept` pieces, without the `hidden` tags."""
    streets = find_streets(city, kept, hidden)
    continuity = find_continuity(streets)
    columns = (
        pl.Series(name, np.ascontiguousarray(values, np.float32))
        for name, values in _columns(streets, continuity)
    )
    return Survey(streets, continuity, pl.DataFrame(list(columns)))


def attributes(city: City) -> pl.DataFrame:
    """The table of the city's `survey`."""
    return survey(city).table


def _whole(city: City) -> Survey:
    return partial_survey(city, is_street(city))


def _columns(streets: Streets, continuity: Continuity) -> Columns:
    form = measure_form(streets, continuity)
    flows = measure_flows(streets, continuity, form)
    streets = weighed_by_traffic(streets, flows)
    yield from own_columns(streets, continuity, form)
    for label, group in (("stroke", continuity.stroke), ("street", continuity.street)):
        for name, values in group_columns(streets, form, group):
            yield f"{label}_{name}", values
    yield from standing_columns(streets, continuity, form, flows)
