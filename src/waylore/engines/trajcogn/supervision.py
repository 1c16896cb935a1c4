"""Watching over a training run: its progress bar, and the files that outlive a kill."""

import hashlib
import time
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from waylore.arrays import Array
from waylore.engines.trajcogn.training import Limit, Training
from waylore.errors import OutputError
from waylore.progress import log, progress
from waylore.storage import cache_folder, whole_file

CHECKPOINT_EVERY_S = 20.0


def cache_path(kind: str, settings: object, inputs: Iterable[Array]) -> Path:
    """A place that only a run with these very settings and inputs will look in."""
    digest = hashlib.sha256(repr((version("waylore"), settings)).encode())
    for array in inputs:
        digest.update(np.ascontiguousarray(array).data if array.size else b"")
    return cache_folder() / kind / f"{digest.hexdigest()}.safetensors"


def recall(path: Path) -> dict[str, Tensor] | None:
    """What `keep` wrote, unless it is missing or damaged."""
    with suppress(OSError, SafetensorError):
        return load(path.read_bytes())
    return None


def keep(path: Path, state: dict[str, Tensor]) -> None:
    """A cache that cannot be written to only costs time later."""
    with suppress(OSError, OutputError), whole_file(path) as staged:
        staged.write_bytes(save(state))


def supervise(label: str, training: Training, limit: Limit, start: float, checkpoint: Path) -> None:
    """Train in a span that began at `start`, less what a killed run had used of it."""
    span_s = limit.deadline - start
    if state := recall(checkpoint):
        training.resume(state)
        start -= max(state["spent_s"].item() - (time.monotonic() - start), 0)
        log.info("Resuming an interrupted run from step %d.", training.step)
    with progress(label, limit.steps or max(span_s, 1)) as advance:
        shown, kept_at = 0.0, time.monotonic()

        def stepped() -> None:
            nonlocal shown, kept_at
            spent_s = time.monotonic() - start
            done = training.step if limit.steps else spent_s
            advance(done - shown)
            shown = done
            if time.monotonic() - kept_at >= CHECKPOINT_EVERY_S:
                keep(checkpoint, training.state() | {"spent_s": torch.tensor(spent_s)})
                kept_at = time.monotonic()

        training.run(limit._replace(deadline=start + span_s), stepped)
    with suppress(OSError):
        checkpoint.unlink()
