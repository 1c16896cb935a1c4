"""What a piece's own tags and shape say."""

import numpy as np
import polars as pl

from waylore.city import City
from waylore.roads.graph import road_graph


def own_attributes(city: City) -> pl.DataFrame:
    """A row per piece."""
    graph = road_graph(city)
    return city.pieces.select(
        "maxspeed_kmh",
        "lanes",
        "bridge",
        "tunnel",
        "roundabout",
        oneway=pl.col("tagged_oneway") != 0,
        has_name=pl.col("name").is_not_null(),
        has_ref=pl.col("ref").is_not_null(),
        length=np.log1p(graph.length_m),
        neighbours=np.diff(graph.offsets),
    )
