"""Training to a time budget, in a way that a step count can repeat and a checkpoint can resume.

Nothing here depends on how long the run will be: the rate falls with the step alone, and an average
of recent weights does the work of annealing. So the clock only decides where to stop.
"""

import math
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from waylore._core.arrays import Ints
from waylore.engines.trajcogn import team
from waylore.engines.trajcogn.presets import Config
from waylore.errors import UnavailableError

_WARM_UP = 20
_AVERAGED_SHARE = 0.15
"""Roughly how much of the run so far the averaged weights remember."""
_CHECK_EVERY = (20, 250)
"""Steps between validations: an epoch, within these bounds."""
_PATIENCE = 5
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Job(NamedTuple):
    """What to train, and on what."""

    weights: list[nn.Parameter]
    examples: int
    loss: Callable[[Ints], Tensor]
    validate: Callable[[], float]
    """Lower is better."""
    together: int = 1
    """Examples come in runs of so many, which no batch divides."""


class Limit(NamedTuple):
    """When to stop: after exactly `steps` if given, and else by the first of the other limits.

    One of those is validation that no longer improves.
    """

    deadline: float
    """On `time.monotonic`."""
    steps: int | None = None
    epochs: float = math.inf
    promising: Callable[[], bool] | None = None
    """Asked with the averaged weights in place, whenever the run has doubled in length."""
    trial_epochs: float = 1.0
    """Before it is first asked."""


class Training:
    """A run, and all that it needs in order to go on."""

    def __init__(self, job: Job, config: Config, seed: int) -> None:
        self.job, self.config, self.seed = job, config, seed
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in job.weights if weight.ndim > 1]},
            {"params": [weight for weight in job.weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(
            groups, config.rate, weight_decay=config.weight_decay, fused=True
        )
        self.averaged = [weight.detach().clone() for weight in job.weights]
        self.best = [weight.clone() for weight in self.averaged]
        self.step, self.best_step, self.best_score = 0, 0, math.inf

    @property
    def epoch(self) -> int:
        """The steps in one pass over the examples."""
        return max(self.job.examples // max(self.config.batch, self.job.together), 1)

    def run(self, limit: Limit, stepped: Callable[[], object]) -> None:
        """Train, and leave the best averaged weights in place. Each step can be resumed from."""
        deadline, steps, epochs, promising, trial_epochs = limit
        every = int(np.clip(self.epoch, *_CHECK_EVERY))
        review = max(trial_epochs * self.epoch, _WARM_UP)
        began = time.monotonic()
        self._validate(counts=not self.step)  # a resumed run must not get one more choice
        # Time for a last validation, and for a calibration after it.
        reserve_s = 2 * (time.monotonic() - began)
        for rows in islice(self._batches(), self.step, steps):
            start = time.monotonic()
            self._learn(rows)
            now = time.monotonic()
            late, half_over = team.decided(
                2 * now - start + reserve_s > deadline, 2 * now - began > deadline
            )
            last = self.step == steps if steps else late or self.step >= epochs * self.epoch
            # Late in a run, a review would cost more than it could save.
            if promising and self.step >= review and not (last or half_over):
                review, last = 2 * self.step, not self._averaged(promising)
            if last or self.step % every == 0:
                self._validate()
            if last or (not steps and self.step - self.best_step >= _PATIENCE * every):
                break
            stepped()
        for weight, best in zip(self.job.weights, self.best, strict=True):
            weight.detach().copy_(best)

    def _batches(self) -> Iterator[Ints]:
        random, together = np.random.default_rng(self.seed), self.job.together
        runs = np.arange(self.job.examples).reshape(-1, together)
        while True:
            for some in np.array_split(random.permutation(runs), self.epoch):
                yield some.ravel()

    def _learn(self, rows: Ints) -> None:
        warmth = min((self.step + 1) / _WARM_UP, 1)
        decay = math.sqrt(1 + 3 * self.step / (self.config.rate_halved_at or math.inf))
        for group in self.optimiser.param_groups:
            group["lr"] = self.config.rate * (warmth / decay)
        self.optimiser.zero_grad()
        # So that a resumed run draws what the whole one would, and every process the same.
        place = self.job.weights[0].device
        with torch.random.fork_rng([] if place.type == "cpu" else [place], device_type=place.type):
            torch.manual_seed(1_000_003 * self.seed + self.step)
            team.batch_loss(self.job.loss, rows).backward()  # type: ignore[no-untyped-call]
        team.add_up_gradients(self.job.weights)
        if not nn.utils.clip_grad_norm_(self.job.weights, 1.0).isfinite():
            raise UnavailableError(f"Training trajcogn diverged at step {self.step + 1}.")
        self.optimiser.step()
        self.step += 1
        for mean, weight in zip(self.averaged, self.job.weights, strict=True):
            mean.lerp_(weight.detach(), 1 / (1 + _AVERAGED_SHARE * self.step))

    def _averaged(self, measure: Callable[[], float]) -> float:
        """What the main process finds with the averaged weights in place."""
        _swap(self.job.weights, self.averaged)
        found = measure()
        _swap(self.job.weights, self.averaged)
        return team.decided(found)[0]

    def _validate(self, counts: bool = True) -> None:
        score = self._averaged(self.job.validate)
        if counts and score < self.best_score:
            self.best_score, self.best_step = score, self.step
            self.best = [mean.clone() for mean in self.averaged]

    def state(self) -> dict[str, Tensor]:
        """Everything that has changed since the start."""
        counters = [self.step, self.best_step, self.best_score]
        state = {"counters": torch.tensor(counters, dtype=torch.float64)}
        for number, weight in enumerate(self.job.weights):
            held = {"weight": weight, "averaged": self.averaged[number], "best": self.best[number]}
            for name, tensor in (held | self.optimiser.state[weight]).items():
                state[f"{name}.{number}"] = tensor.detach().cpu()
        return state

    def resume(self, state: dict[str, Tensor]) -> None:
        """Go on from another run's `state`."""
        step, best_step, self.best_score = state["counters"].tolist()
        self.step, self.best_step = int(step), int(best_step)
        for number, weight in enumerate(self.job.weights):
            weight.detach().copy_(state[f"weight.{number}"])
            self.averaged[number].copy_(state[f"averaged.{number}"])
            self.best[number].copy_(state[f"best.{number}"])
            if f"step.{number}" in state:  # a weight that no loss reaches has no moments
                moments = {name: state[f"{name}.{number}"] for name in _MOMENTS}
                self.optimiser.state[weight] = {
                    name: moment.to(weight.device, copy=True) for name, moment in moments.items()
                }


def _swap(weights: list[nn.Parameter], others: list[Tensor]) -> None:
    for weight, other in zip(weights, others, strict=True):
        held = weight.detach().clone()
        weight.detach().copy_(other)
        other.copy_(held)
