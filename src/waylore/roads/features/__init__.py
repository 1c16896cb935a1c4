"""Named attributes of each piece that say nothing of its class but what its form and place do.

The `highway` tag decides which ways are streets at all (`labels.is_street`), and nothing more.
"""

import numpy as np
import polars as pl

from waylore.arrays import Floats
from waylore.city import City
from waylore.roads.features.own import own_attributes


def attributes(city: City) -> pl.DataFrame:
    """A row per piece and a Float32 column per attribute; NaN where the map does not say."""
    return city.derived(_attributes)


def network_input(city: City) -> Floats:
    """`attributes` as float32 [pieces, columns] for a neural network: standardised within the city.

    No value is NaN or beyond 4 either way, and every city gives the same columns.
    """
    table = attributes(city)
    known = pl.all().fill_nan(None)
    scaled = ((known - known.mean()) / (known.std(ddof=0) + 1e-6)).clip(-4, 4).fill_null(0)
    return np.asarray(table.select(scaled).to_numpy(order="c", writable=True), np.float32)


def _attributes(city: City) -> pl.DataFrame:
    return own_attributes(city).cast(pl.Float32).fill_null(np.nan)
