"""Work on trips a partition at a time: in memory, to a journal that outlasts a kill, or on Dask."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.display import log, progress
from waylore._io import spill
from waylore._io.files import PathLike
from waylore.batch.digests import city_digest, code_digest, trips_digest
from waylore.batch.journal import Tables, journal_folder, open_journal
from waylore.tasks import Dataset

Span: TypeAlias = tuple[int, int]
Frames: TypeAlias = Callable[[str], Iterable[pl.DataFrame]]
"""Gives the table of this name from each partition in turn."""

PARTITION_FIXES = 100_000
_LEAST_FIXES = 10
"""What a trip counts for at least: a planned route is as much work as a track."""


class Job(ABC):
    """Work whose result for a partition depends on no other. A cluster gets it as a pickle."""

    label: str
    """For the progress bar."""
    divisible = True

    @abstractmethod
    def run(self, part: Dataset, first: int) -> Tables:
        """The tables for a run of trips, the first of which has this position in the input."""

    def identity(self) -> object:
        """Whatever else decides the result, beside the code, the map and the trips."""
        return self.label


@dataclass(frozen=True, repr=False)
class Written:
    """What a partitioned run wrote."""

    path: PathLike
    statuses: dict[str, int]
    """Rows by their `status`, commonest first."""
    unit: str = "rows"

    @classmethod
    def of(cls, path: PathLike, counts: Iterable[pl.DataFrame], unit: str = "rows") -> "Written":
        """From each partition's `status` and `count`."""
        totals = pl.concat(counts).cast({"count": pl.Int64}).group_by("status").sum()
        return cls(
            path, dict(totals.sort("count", "status", descending=[True, False]).rows()), unit
        )

    def __repr__(self) -> str:
        each = ", ".join(f"{count:,} {status}" for status, count in self.statuses.items())
        return f"{sum(self.statuses.values()):,} {self.unit} ({each}): {self.path}"


def in_memory(job: Job, data: Dataset) -> Frames:
    """Run every partition here, and keep the results."""
    spans = spans_of(job, data)
    results = list(_shown(job, spans, _here(job, data, spans)))
    return lambda name: [tables[name] for tables in results]


@contextmanager
def resumable(job: Job, data: Dataset, output: PathLike, cluster: str | None) -> Iterator[Frames]:
    """Run the partitions that no earlier run finished. The block writes `output` from them."""
    spans = spans_of(job, data)
    if len(spans) == 1 and (cluster is None or not len(data)):
        # A larger run to this output may be under way, or have left what is now of no use.
        with open_journal(output, []) if os.path.lexists(journal_folder(output)) else nullcontext():
            yield in_memory(job, data)
        return
    whole = repr([code_digest(), city_digest(data.map), job.identity()])
    keys = {
        span: hashlib.sha256(
            repr([whole, span, trips_digest(data.trips.take(np.arange(*span)))]).encode()
        ).hexdigest()
        for span in spill.paced(spans)
    }
    with open_journal(output, list(keys.values())) as journal:
        left = [span for span in spans if not journal.holds(keys[span])]
        if len(left) < len(spans):
            done = len(spans) - len(left)
            log.info("Resuming: %s of %s partitions are done.", f"{done:,}", f"{len(spans):,}")
        if cluster is None or not left:
            results = _here(job, data, left)
        else:
            from waylore.batch.cluster import on_cluster

            results = on_cluster(cluster, job, data, left)
        with closing(results):
            for span, tables in zip(left, _shown(job, left, results), strict=True):
                journal.add(keys[span], tables)
        yield journal.frames


def spans_of(job: Job, data: Dataset) -> list[Span]:
    """The partitions, which depend on the trips alone: not on threads, workers or memory."""
    work = ragged.offsets_from(np.maximum(data.trips.fix_counts, _LEAST_FIXES))
    spans = ragged.batches(work, PARTITION_FIXES) if job.divisible else []
    return spans or [(0, len(data))]


def _here(job: Job, data: Dataset, spans: list[Span]) -> Generator[Tables, None, None]:
    return (job.run(data.take(np.arange(*span)), span[0]) for span in spill.paced(spans))


def _shown(job: Job, spans: list[Span], results: Iterator[Tables]) -> Iterator[Tables]:
    if len(spans) == 1:  # its steps show their own progress
        yield from results
        return
    with progress(job.label, len(spans)) as advance:
        for tables in results:
            advance(1)
            yield tables
