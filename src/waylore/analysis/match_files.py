"""The three tables that `match` and `analyze` write."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import polars as pl

from waylore.matching import MatchedTrips
from waylore.tables import ATTRIBUTION, parquet_writer


def write_matches(partitions: Iterable[MatchedTrips], folder: Path) -> pl.DataFrame:
    """Append each partition to the tables as it comes; returns the routes without geometry."""
    summaries = []
    with ExitStack() as stack:
        fixes, traversals, routes = (
            stack.enter_context(parquet_writer(folder / f"{name}.parquet", ATTRIBUTION))
            for name in ("fixes", "traversals", "routes")
        )
        for matched in partitions:
            fixes(matched.fix_table())
            traversals(matched.traversal_table())
            routes(table := matched.route_table())
            summaries.append(table.drop("geometry"))
    return pl.concat(summaries)
