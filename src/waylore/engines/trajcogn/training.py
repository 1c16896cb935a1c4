"""Training to a time budget, in a way that a step count can repeat.

Nothing here depends on how long the run will be: the rate falls with the step alone, and an average
of recent weights does the work of annealing. So the clock only decides where to stop.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

BATCH = 64
_RATE = 1.5e-3
_WARM_UP = 20
_HALF_RATE_STEPS = 1_000
_AVERAGED_SHARE = 0.15
"""Roughly how much of the run so far the averaged weights remember."""
_CHECK_EVERY = (20, 250)
"""Steps between validations: an epoch, within these bounds."""
_PATIENCE = 5


class Job(NamedTuple):
    """What to train, and on what."""

    weights: list[nn.Parameter]
    examples: int
    loss: Callable[[NDArray[np.int64]], Tensor]
    validate: Callable[[], float]
    """Lower is better."""


def train(
    job: Job, deadline: float, steps: int | None, seed: int, tick: Callable[[], object]
) -> int:
    """Leave the best averaged weights in place, and return the number of steps taken.

    It ends by `deadline` (on `time.monotonic`) or when validation stops improving, unless `steps`
    is given.
    """
    optimiser = torch.optim.AdamW(job.weights, _RATE, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, _rate_factor)
    averaged = [weight.detach().clone() for weight in job.weights]
    every = int(np.clip(job.examples // BATCH, *_CHECK_EVERY))
    start = time.monotonic()
    best_score, best, best_step = job.validate(), [weight.clone() for weight in averaged], 0
    reserve_s = 2 * (time.monotonic() - start)
    step = 0
    for step, rows in enumerate(_batches(job.examples, seed), 1):
        optimiser.zero_grad()
        job.loss(rows).backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(job.weights, 1.0)
        optimiser.step()
        schedule.step()
        for mean, weight in zip(averaged, job.weights, strict=True):
            mean.lerp_(weight.detach(), 1 / (1 + _AVERAGED_SHARE * step))
        tick()
        last = step == steps if steps else time.monotonic() + reserve_s > deadline
        if last or step % every == 0:
            _swap(job.weights, averaged)
            score = job.validate()
            _swap(job.weights, averaged)
            if score < best_score:
                best_score, best, best_step = score, [mean.clone() for mean in averaged], step
            if last or (not steps and step - best_step >= _PATIENCE * every):
                break
    _swap(job.weights, best)
    return step


def _rate_factor(step: int) -> float:
    return min((step + 1) / _WARM_UP, 1) / math.sqrt(1 + 3 * step / _HALF_RATE_STEPS)


def _batches(examples: int, seed: int) -> Iterator[NDArray[np.int64]]:
    random = np.random.default_rng(seed)
    while True:
        yield from np.array_split(random.permutation(examples), max(examples // BATCH, 1))


def _swap(weights: list[nn.Parameter], others: list[Tensor]) -> None:
    for weight, other in zip(weights, others, strict=True):
        held = weight.detach().clone()
        weight.detach().copy_(other)
        other.copy_(held)
