"""Work on trips a partition at a time: in memory, with a journal for resuming, or on Dask."""

import hashlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.display import log, progress
from waylore._io import spill
from waylore._io.files import PathLike
from waylore.batch.journal import (
    Run,
    Span,
    Tables,
    city_digest,
    code_digest,
    journal_folder,
    open_journal,
    trips_digest,
)
from waylore.tasks import Dataset

Frames: TypeAlias = Callable[[str], Iterable[pl.DataFrame]]
"""Gives the table of this name from each partition in turn."""

PARTITION_FIXES = 100_000
_LEAST_FIXES = 10
"""The fixes that a trip counts for at least: a planned route is as much work as a track."""


class Job(NamedTuple):
    """Work whose result for a partition depends on no other partition."""

    run: Run
    label: str
    """For the progress bar."""
    identity: Callable[[], object] = lambda: None
    """Whatever else decides the result, beside the label, the code, the map and the trips."""
    divisible: bool = True


@dataclass(frozen=True, repr=False)
class Written:
    """What a partitioned run wrote."""

    path: PathLike
    statuses: dict[str, int]
    """Rows by their `status`, commonest first."""
    _unit: str = "rows"

    def __repr__(self) -> str:
        each = ", ".join(f"{count:,} {status}" for status, count in self.statuses.items())
        return f"{sum(self.statuses.values()):,} {self._unit} ({each}): {self.path}"


def written(path: PathLike, counts: Iterable[pl.DataFrame], unit: str = "rows") -> Written:
    """From each partition's `status` and `count`."""
    totals = pl.concat(counts).cast({"count": pl.Int64}).group_by("status").sum()
    ranked = totals.sort("count", "status", descending=[True, False])
    return Written(path, dict(ranked.rows()), unit)


def in_memory(job: Job, data: Dataset) -> Frames:
    """Run every partition here, and keep the results."""
    spans = partition_spans(data, job.divisible)
    results = list(_with_progress(job, spans, _run_locally(job, data, spans)))
    return lambda name: [tables[name] for tables in results]


@contextmanager
def resumable(job: Job, data: Dataset, output: PathLike, cluster: str | None) -> Iterator[Frames]:
    """Run the partitions that no earlier run finished. The block writes `output` from them."""
    spans = partition_spans(data, job.divisible)
    if len(spans) == 1 and (cluster is None or not len(data)):
        # A larger run to this output may be under way, or have left what is now of no use.
        with open_journal(output, []) if os.path.lexists(journal_folder(output)) else nullcontext():
            yield in_memory(job, data)
        return
    whole = repr([code_digest(), city_digest(data.map), job.label, job.identity()])
    keys = {
        span: hashlib.sha256(
            repr([whole, span, trips_digest(data.trips.take(np.arange(*span)))]).encode()
        ).hexdigest()
        for span in spill.releasing(spans)
    }
    with open_journal(output, list(keys.values())) as journal:
        left = [span for span in spans if not journal.holds(keys[span])]
        if len(left) < len(spans):
            done = len(spans) - len(left)
            log.info("Resuming: %s of %s partitions are done.", f"{done:,}", f"{len(spans):,}")
        if cluster is None or not left:
            results = _run_locally(job, data, left)
        else:
            from waylore.batch.cluster import on_cluster

            results = on_cluster(cluster, job.run, data, left)
        with closing(results):
            for span, tables in zip(left, _with_progress(job, left, results), strict=True):
                journal.add(keys[span], tables)
        yield journal.frames


def partition_spans(data: Dataset, divisible: bool = True) -> list[Span]:
    """The partitions, which depend on the trips alone: not on threads, workers or memory."""
    work = ragged.offsets_from(np.maximum(data.trips.fix_counts, _LEAST_FIXES))
    spans = ragged.batches(work, PARTITION_FIXES) if divisible else []
    return spans or [(0, len(data))]


def _run_locally(job: Job, data: Dataset, spans: list[Span]) -> Generator[Tables, None, None]:
    return (job.run(data.take(np.arange(*span)), span[0]) for span in spill.releasing(spans))


def _with_progress(job: Job, spans: list[Span], results: Iterator[Tables]) -> Iterator[Tables]:
    if len(spans) == 1:  # its steps show their own progress
        yield from results
        return
    with progress(job.label, len(spans)) as advance:
        for tables in results:
            advance(1)
            yield tables
