"""The table of speeds, summed a partition at a time."""

from functools import reduce

import polars as pl

from waylore._io.files import PathLike
from waylore._io.tables import write_table
from waylore.batch.journal import Tables
from waylore.batch.partitions import Job, resumable
from waylore.matching.matched_trips import speed_sums, speeds_frame
from waylore.tasks import Dataset


class _Summing(Job):
    label = "Matching for speeds"

    def run(self, part: Dataset, first: int) -> Tables:
        return {"sums": speed_sums(part.matched)}


def save_speeds(data: Dataset, output: PathLike, cluster: str | None) -> int:
    """Write the speed on each segment in each hour; returns the number of rows."""
    with resumable(_Summing(), data, output, cluster) as frames:
        sums = reduce(_added, frames("sums"))
        write_table(speeds_frame(sums, data.city, data.trips.simulated), output, data.city.credit)
    return len(sums)


def _added(first: pl.DataFrame, second: pl.DataFrame) -> pl.DataFrame:
    return pl.concat([first, second]).group_by("key").sum()
