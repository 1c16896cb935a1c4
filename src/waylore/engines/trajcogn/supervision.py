"""Watching over a training run: its progress bar, and the checkpoint that outlives a kill."""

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

from waylore.arrays import Array
from waylore.engines.contract import Effort
from waylore.engines.trajcogn.training import Training
from waylore.errors import OutputError
from waylore.progress import log, progress
from waylore.storage import cache_folder, whole_file


def checkpoint_path(settings: object, inputs: Iterable[Array]) -> Path:
    """A place that only a run with these very settings and inputs will look in."""
    digest = hashlib.sha256(repr((version("waylore"), settings)).encode())
    for array in inputs:
        digest.update(np.ascontiguousarray(array).data)
    return cache_folder() / "training" / f"{digest.hexdigest()}.safetensors"


def supervise(training: Training, effort: Effort, start: float, checkpoint: Path) -> None:
    """Train within a budget that began at `start`, less what a killed run had used of it."""
    with suppress(OSError, SafetensorError):  # none, or a damaged one: begin again
        state = load(checkpoint.read_bytes())
        training.resume(state)
        start -= state["spent_s"].item()
        log.info("Resuming an interrupted run from step %d.", training.step)
    with progress("Training trajcogn", effort.steps or max(effort.budget_s, 1)) as advance:
        shown = 0.0

        def stepped(resumable: bool) -> None:
            nonlocal shown
            spent_s = time.monotonic() - start
            done = training.step if effort.steps else spent_s
            advance(done - shown)
            shown = done
            if resumable:  # a cache that cannot be written to only costs the chance to resume
                with suppress(OSError, OutputError), whole_file(checkpoint) as staged:
                    staged.write_bytes(save(training.state() | {"spent_s": torch.tensor(spent_s)}))

        training.run(start + effort.budget_s, effort.steps, stepped)
    with suppress(OSError):
        checkpoint.unlink()
    steps = training.step
    log.info(
        "Trained for %d steps; --steps %d --seed %d repeats them.", steps, steps, training.seed
    )
