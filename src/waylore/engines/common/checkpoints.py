"""Checkpoints and pretrained weights in the cache: their paths, and how long they are kept."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.metadata import version
from pathlib import Path

import numpy as np

from waylore._core.arrays import Array
from waylore._io.cache import cache_folder, evict, read_entry, write_entry

MAX_BYTES = 1 << 30
"""For checkpoints, and as much again for pretraining."""
_MAX_AGE_S = 30 * 86_400
_MIN_AGE_S = 600
"""A newer file may be the only checkpoint of a run in progress."""
_PATTERN = "[0-9a-f]" * 64 + ".*"
_DEFERRED: ContextVar[list[Path] | None] = ContextVar("deferred", default=None)


def checkpoint_path(kind: str, settings: object, inputs: Iterable[Array]) -> Path:
    """A path in the cache that only a run with the same settings and inputs will use."""
    digest = hashlib.sha256(repr((version("waylore"), settings)).encode())
    for array in inputs:
        digest.update(np.ascontiguousarray(array).data if array.size else b"")
    return cache_folder() / kind / f"{digest.hexdigest()}.weights"


def read_checkpoint(path: Path) -> bytes | None:
    """The content, or None if the file is missing or damaged."""
    with suppress(OSError):
        os.utime(path)  # the least recently used files are evicted first
    return read_entry(path)


def write_checkpoint(path: Path, content: bytes) -> None:
    """Evict old files, then write. If the write fails, the previous checkpoint stays."""
    evict(path.parent, _PATTERN, max_bytes=MAX_BYTES, max_age_s=_MAX_AGE_S, min_age_s=_MIN_AGE_S)
    write_entry(path, content)


def discard_checkpoint(path: Path) -> None:
    """Remove a finished run's checkpoint: now, or at the end of `checkpoints_held`."""
    if (deferred := _DEFERRED.get()) is not None:
        deferred.append(path)
        return
    with suppress(OSError):
        path.unlink()


@contextmanager
def checkpoints_held() -> Iterator[None]:
    """Keep checkpoints until the block succeeds, so that a failed save needs no new training."""
    deferred: list[Path] = []
    token = _DEFERRED.set(deferred)
    try:
        yield
    finally:
        _DEFERRED.reset(token)
    for path in deferred:
        discard_checkpoint(path)
