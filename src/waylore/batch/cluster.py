"""Partitions on Dask distributed. Workers are sent all they need, so they share no disk."""

import logging
import pickle
import threading
import uuid
import warnings
from collections import Counter, deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from waylore._core.display import log
from waylore._io import spill
from waylore.batch.journal import Run, Span, Tables, code_digest
from waylore.city import City
from waylore.errors import InputError, UnavailableError, missing_extra
from waylore.tasks import Dataset

try:
    from distributed import Client, Future, KilledWorker, get_worker
    from distributed.client import FutureCancelledError
except ImportError as error:
    raise missing_extra("cluster", "`cluster=` needs") from error

_CONNECT_S = 10
_LOOK_S = 2
_AHEAD = 3
"""Partitions under way for each worker: none waits for work, and results do not pile up."""


class _Sent(NamedTuple):
    worker: str | None
    future: Future


class _Payload:
    """A callable and its map. They travel as bytes, and are unpacked once on each worker."""

    def __init__(self, content: bytes, code: str) -> None:
        self._content, self._code, self._lock = content, code, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Payload, (self._content, self._code)

    @cached_property
    def _unpacked(self) -> tuple[Run, City | None]:
        if self._code != code_digest():
            raise UnavailableError("A worker has another Waylore; install the same on all.")
        run, city = pickle.loads(self._content)
        return run, city

    def run(self, trips: bytes, first: int) -> Tables:
        with self._lock:  # one partition at a time, on all the worker's threads
            run, city = self._unpacked
            return run(Dataset(pickle.loads(trips), city, get_worker().state.nthreads), first)


def on_cluster(
    address: str, run: Run, data: Dataset, spans: list[Span]
) -> Generator[Tables, None, None]:
    """Each partition's tables, in order. The scheduler gives a dead worker's to the others."""
    with _without_tracebacks(), closing(_connect(address)) as client:
        ended = threading.Event()
        threading.Thread(target=_watch, args=(client, address, ended), daemon=True).start()
        try:
            _check_workers(client)
            yield from _results(client, run, data, spans)
        except KilledWorker as error:
            raise UnavailableError(
                "Several workers died on one partition, perhaps for want of memory: see their "
                "logs. The same command carries on from here."
            ) from error
        except Exception as error:
            # A client that has given up on its scheduler fails in any way at all.
            lost = client.status != "running"
            if not lost and not isinstance(error, FutureCancelledError | OSError):
                raise
            cause = "its scheduler no longer answers" if lost else error
            raise UnavailableError(
                f"The cluster failed ({cause}). The same command carries on from here."
            ) from error
        finally:
            ended.set()


@contextmanager
def _without_tracebacks() -> Iterator[None]:
    """Dask logs a page about a lost scheduler, on top of the error that it raises."""

    def is_brief(record: logging.LogRecord) -> bool:
        return not record.exc_info

    (logger := logging.getLogger("distributed.client")).addFilter(is_brief)
    try:
        yield
    finally:
        logger.removeFilter(is_brief)


def _watch(client: Client, address: str, ended: threading.Event) -> None:
    """Say when no worker is there, since Dask waits for one in silence."""
    has_workers = True
    with suppress(Exception):  # the run itself reports a lost scheduler
        while not ended.wait(_LOOK_S):
            before, has_workers = has_workers, bool(client.nthreads())
            if before and not has_workers:
                log.warning("Waiting for a worker to join %s.", address)


def _connect(address: str) -> Client:
    if not isinstance(address, str) or not address.strip():  # or Dask would choose one itself
        raise InputError("`cluster=` takes a scheduler's address, such as tcp://HOST:8786.")
    try:
        return Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UnavailableError(f"No Dask scheduler answers at {address}: {error}") from error


def _check_workers(client: Client) -> None:
    """Dask's own error for a missing package speaks of failed deserialisation."""
    client.wait_for_workers(1)
    found = {"the scheduler": client.run_on_scheduler(find_spec, "waylore")}
    found |= client.run(find_spec, "waylore", on_error="ignore")
    if lacking := [machine for machine, spec in found.items() if spec is None]:
        raise UnavailableError(f"Waylore is not installed on {', '.join(lacking)}.")


def _results(client: Client, run: Run, data: Dataset, spans: list[Span]) -> Iterator[Tables]:
    # Dask's own pickles would make the arrays read-only, for which numba compiles everything anew.
    content = pickle.dumps((run, None if data.map is None else replace(data.map)))
    payload, pending = _submit(client, None, _Payload, content, code_digest()), deque[_Sent]()
    for first, last in spill.releasing(spans):
        trips = pickle.dumps(data.trips.take(np.arange(first, last)))
        # Left to itself, the scheduler would send them all to the worker that holds the payload.
        workers = client.nthreads()
        busy = Counter(sent.worker for sent in pending if not sent.future.done())
        worker = min(workers, key=busy.__getitem__, default=None)
        pending.append(_Sent(worker, _submit(client, worker, _Payload.run, payload, trips, first)))
        if len(pending) >= _AHEAD * len(workers):
            yield pending.popleft().future.result()
    while pending:
        yield pending.popleft().future.result()


def _submit(client: Client, worker: str | None, function: Any, *arguments: object) -> Future:
    with warnings.catch_warnings():
        # Data that is scattered instead, as the warning advises, is lost with its worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        key, preferred = f"waylore-{uuid.uuid4().hex}", [worker] if worker else None
        return client.submit(
            function, *arguments, key=key, workers=preferred, allow_other_workers=bool(worker)
        )
