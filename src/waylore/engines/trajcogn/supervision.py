"""Watching over a training run: its progress bar, and the files that outlive a kill."""

import os
import time
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from waylore._core.display import log, progress
from waylore._io import cache
from waylore.engines.common.checkpoints import discard, trim
from waylore.engines.trajcogn import team
from waylore.engines.trajcogn.training import Limit, Training

CHECKPOINT_EVERY_S = 20.0


def recall(path: Path) -> dict[str, Tensor] | None:
    """What `keep` wrote, unless it is missing or damaged. All processes get the same."""

    def read() -> bytes | None:
        with suppress(OSError):
            os.utime(path)  # what was used longest ago is removed first
        return cache.recall(path)

    team.check_same(path.name)
    content = team.handed_out(read)
    return None if content is None else load(content)


def keep(path: Path, state: dict[str, Tensor]) -> None:
    """If the cache cannot be written to, it holds what it held, and the run goes on."""
    if team.is_main():
        trim(path.parent)
        cache.remember(path, save(state))


def supervise(label: str, training: Training, limit: Limit, start: float, checkpoint: Path) -> None:
    """Train in a span that began at `start`, less what a killed run had used of it."""
    span_s = limit.deadline - start
    if state := recall(checkpoint):
        training.resume(state)
        start -= max(state["spent_s"].item() - (time.monotonic() - start), 0)
        log.info("Resuming an interrupted run from step %d.", training.step)
    shown, kept_at = 0.0, time.monotonic()

    def write() -> None:
        nonlocal kept_at
        if team.is_main():
            keep(checkpoint, training.state() | {"spent_s": torch.tensor(time.monotonic() - start)})
        kept_at = time.monotonic()

    with progress(label, limit.steps or max(span_s, 1)) as advance:

        def stepped() -> None:
            nonlocal shown
            done = training.step if limit.steps else time.monotonic() - start
            advance(done - shown)
            shown = done
            if time.monotonic() - kept_at >= CHECKPOINT_EVERY_S:
                write()

        training.run(limit._replace(deadline=start + span_s), stepped)
    if time.monotonic() - start >= CHECKPOINT_EVERY_S:
        write()
    if team.is_main():
        discard(checkpoint)
