"""The tables of matches, for any amount of trips."""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array
from waylore._core.display import progress
from waylore._io import spill
from waylore._io.files import PathLike, temporary_file, whole_folder
from waylore._io.manifest import MANIFEST
from waylore._io.tables import parquet_writer
from waylore.batch.journal import Tables
from waylore.batch.partitions import Frames, Job, Written, partition_spans, resumable, written
from waylore.city.routes import Routes
from waylore.engines.base import RouteLearner
from waylore.errors import ModelError
from waylore.matching import MatchedTrips
from waylore.matching.matched_trips import MatchedFixes
from waylore.model.files import write_pipeline
from waylore.model.pipeline import Pipeline
from waylore.tasks import Dataset

_TABLES = {
    "fixes": MatchedTrips.fix_table,
    "traversals": MatchedTrips.traversal_table,
    "routes": MatchedTrips.route_table,
}


def route_learner(model: Pipeline, data: Dataset | None = None) -> RouteLearner:
    """The estimator of a model that can match trips. Refuses any other, or another place's."""
    if not isinstance(model.estimator, RouteLearner):
        raise ModelError(
            f"`model=` takes a fitted recovery model. This one, for {model.task.name}, has "
            "learnt no routes."
        )
    if data is not None and model.coverage is not None:
        model.coverage.check(data)
    return model.estimator


def _file_digests(model: Pipeline | None) -> object:
    """What tells one model from another, whether it was just fitted or loaded."""
    if model is None:
        return None
    with temporary_file("model") as folder:
        write_pipeline(model, folder)
        return json.loads((folder / MANIFEST).read_bytes())["files"]


def _match(learner: RouteLearner | None, part: Dataset, first: int) -> Tables:
    """The bare columns, which are smaller than the tables."""
    matched = part.matched if learner is None else learner.match(part)
    routes = matched.routes
    rows = [routes.segment, routes.from_m, routes.to_m, routes.part]
    columns: dict[str, list[Array]] = {
        "counts": [routes.counts],
        "fixes": list(matched.fixes),
        "rows": [*rows, matched.enter, matched.exit, matched.traversal_confidence],
    }
    return {name: pl.DataFrame(arrays, orient="col") for name, arrays in columns.items()}


def save_matches(
    data: Dataset, output: PathLike, cluster: str | None, model: Pipeline | None = None
) -> Written:
    """Write the tables as a folder of their own, whole or not at all."""
    learner = None if model is None else route_learner(model, data)
    job = Job(partial(_match, learner), "Matching", partial(_file_digests, model))
    with (
        resumable(job, data, output, cluster) as frames,
        whole_folder(output, "matches") as folder,
    ):
        return written(output, _write(_matches(frames, data), folder, data), "trips")


def write_matches(data: Dataset, folder: Path) -> None:
    """Write the tables of matched trips into a folder that is being made."""
    parts = (data.matched.take(np.arange(*span)) for span in partition_spans(data))
    _write(parts, folder, data)


def _matches(frames: Frames, data: Dataset) -> Iterator[MatchedTrips]:
    spans = spill.releasing(partition_spans(data))
    for span, *tables in zip(spans, *map(frames, ("counts", "fixes", "rows")), strict=True):
        (counts,), fixes, (*rows, enter, exit_, confidence) = (
            [column.to_numpy(writable=True) for column in table] for table in tables
        )
        trips = data.trips.take(np.arange(*span))
        routes = Routes(ragged.offsets_from(counts), *rows)
        yield MatchedTrips(trips, data.city, MatchedFixes(*fixes), routes, enter, exit_, confidence)


def _write(parts: Iterable[MatchedTrips], folder: Path, data: Dataset) -> list[pl.DataFrame]:
    """Append each part to the tables; returns each part's counts by status."""
    counts = []
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(parquet_writer(folder / f"{name}.parquet", data.city.credit))
            for name in _TABLES
        }

        def append(name: str, matched: MatchedTrips) -> pl.DataFrame:
            writers[name](table := _TABLES[name](matched))
            return table

        pool = stack.enter_context(ThreadPoolExecutor(data.jobs))
        advance = stack.enter_context(progress("Writing", len(data)))
        for matched in parts:
            *_, routes = pool.map(append, _TABLES, [matched] * len(_TABLES))
            advance(len(matched))
            counts.append(routes["status"].value_counts())
    return counts
