"""Checkpoints and pretrained weights in the cache: their names, and how long they stay."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.metadata import version
from pathlib import Path

import numpy as np

from waylore._core.arrays import Array
from waylore._io.cache import cache_folder

MAX_BYTES = 1 << 30
"""For checkpoints, and as much again for pretraining."""
_UNUSED_S = 30 * 86_400
_IN_USE_S = 600
"""A file as new as this may be all that another run has."""
_SPENT: ContextVar[list[Path] | None] = ContextVar("spent", default=None)


def cache_path(kind: str, settings: object, inputs: Iterable[Array]) -> Path:
    """A place that only a run with these very settings and inputs will look in."""
    digest = hashlib.sha256(repr((version("waylore"), settings)).encode())
    for array in inputs:
        digest.update(np.ascontiguousarray(array).data if array.size else b"")
    return cache_folder() / kind / f"{digest.hexdigest()}.weights"


def trim(folder: Path) -> None:
    """Remove what was used longest ago, beyond a size or an age."""
    found, total = {}, 0
    with suppress(OSError):
        for path in folder.glob("[0-9a-f]" * 64 + ".*"):
            with suppress(OSError):  # another run may have just removed it
                found[path] = path.stat()
    for path in sorted(found, key=lambda path: -found[path].st_mtime):
        total, age_s = total + found[path].st_size, time.time() - found[path].st_mtime
        if age_s > (_IN_USE_S if total > MAX_BYTES else _UNUSED_S):
            with suppress(OSError):
                path.unlink()


def discard(checkpoint: Path) -> None:
    """Remove a finished run's checkpoint: now, or at the end of `checkpoints_held`."""
    if (spent := _SPENT.get()) is not None:
        spent.append(checkpoint)
        return
    with suppress(OSError):
        checkpoint.unlink()


@contextmanager
def checkpoints_held() -> Iterator[None]:
    """If the block fails after training, as on a full disk, the next try need not train again."""
    spent: list[Path] = []
    token = _SPENT.set(spent)
    try:
        yield
    finally:
        _SPENT.reset(token)
    for checkpoint in spent:
        discard(checkpoint)
