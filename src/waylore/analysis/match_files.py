"""The three tables that `match` and `analyze` write."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from operator import call
from pathlib import Path

import polars as pl

from waylore.analysis.journal import Tables
from waylore.analysis.partitions import Job, Written, in_turn, resumable
from waylore.storage import PathLike, whole_folder
from waylore.tables import parquet_writer
from waylore.tasks import Dataset

_NAMES = ("fixes", "traversals", "routes")


class Matching(Job):
    """Put trips on roads."""

    label = "Matching"

    def run(self, part: Dataset, first: int) -> Tables:
        matched = part.matched
        tables = matched.fix_table(), matched.traversal_table(), matched.route_table()
        return dict(zip(_NAMES, tables, strict=True))


def save_matches(data: Dataset, output: PathLike, cluster: str | None) -> Written:
    """Write the tables as a folder of their own, whole or not at all."""
    with (
        resumable(Matching(), data, output, cluster) as frames,
        whole_folder(output, "matches") as folder,
    ):
        _write(zip(*map(frames, _NAMES), strict=True), folder, data)
        return Written.of(output, frames("routes"), "trips")


def write_matches(data: Dataset, folder: Path) -> None:
    """Write the tables into a folder that is being made."""
    _write((tables.values() for tables in in_turn(Matching(), data)), folder, data)


def _write(partitions: Iterable[Iterable[pl.DataFrame]], folder: Path, data: Dataset) -> None:
    with ExitStack() as stack:
        writers = [
            stack.enter_context(parquet_writer(folder / f"{name}.parquet", data.city.credit))
            for name in _NAMES
        ]
        pool = stack.enter_context(ThreadPoolExecutor(data.jobs))
        for tables in partitions:
            list(pool.map(call, writers, tables))
