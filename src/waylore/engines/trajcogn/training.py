"""The training loop: it stops on a time budget, repeats from a step count, and resumes.

Nothing here depends on how long the run will be: the learning rate is a function of the step, and
weight averaging takes the place of annealing. So the clock only decides when to stop.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from waylore._core import processes
from waylore._core.arrays import Ints
from waylore._core.display import counted, log, progress
from waylore.engines.common.checkpoints import discard_checkpoint, read_checkpoint, write_checkpoint
from waylore.engines.trajcogn import distributed
from waylore.engines.trajcogn.config import CompactParams, Hyperparameters
from waylore.errors import UnavailableError

CHECKPOINT_EVERY_S = 20.0
_WARM_UP_STEPS = 20
_AVERAGED_SHARE = 0.15
"""Roughly the share of the steps so far that the moving average of the weights covers."""
_VALIDATE_EVERY = (20, 250)
"""Steps between validations: an epoch, within these bounds."""
_PATIENCE = 5
_FEWEST_STEPS, _LEAST_EPOCHS = 100, 0.1
"""A model that has had less says little about the method."""
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class TrainingObjective(NamedTuple):
    """The weights to train, and their losses as functions of a batch's rows."""

    weights: list[nn.Parameter]
    train_size: int
    train_loss: Callable[[Ints], Tensor]
    validation_size: int
    validation_loss: Callable[[Ints], Tensor]
    group_size: int = 1
    """Training examples come in consecutive groups of this size, which no batch splits."""


class StoppingRule(NamedTuple):
    """Stop after exactly `steps` if given; else at the first other limit, or by early stopping."""

    start: float  # on `time.monotonic`
    budget_s: float
    steps: int | None = None
    epochs: float = math.inf
    keep_training: Callable[[], bool] | None = None
    """Called with the averaged weights in place, each time that the run has doubled in length."""
    min_epochs: float = 1.0
    """Before the first such call."""


class Trainer:
    """AdamW with a moving average of the weights, of which the best on validation is kept."""

    def __init__(
        self, objective: TrainingObjective, params: Hyperparameters | CompactParams, seed: int
    ) -> None:
        self._objective, self._params, self._seed = objective, params, seed
        self._weights = weights = objective.weights
        self._batch_size = max(params.batch, objective.group_size)
        self._epoch_steps = max(objective.train_size // self._batch_size, 1)
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in weights if weight.ndim > 1]},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        self._optimiser = torch.optim.AdamW(
            groups, params.rate, weight_decay=params.weight_decay, fused=True
        )
        self._averaged = [weight.detach().clone() for weight in weights]
        self._best = [weight.clone() for weight in self._averaged]
        self.step, self.best_step, self.best_score = 0, 0, math.inf

    def run(self, label: str, rule: StoppingRule, checkpoint: Path) -> None:
        """Train with a progress bar and checkpoints. A resumed run gets the rest of its budget."""
        if state := load_cached(checkpoint):
            self._load_state(state)
            rule = rule._replace(start=min(rule.start, time.monotonic() - state["spent_s"].item()))
            log.info("Resuming an interrupted run from step %d.", self.step)
        shown, saved_at = 0.0, time.monotonic()
        with progress(label, rule.steps or max(rule.budget_s, 1)) as advance:
            for step in self.train(rule):
                done = step if rule.steps else time.monotonic() - rule.start
                advance(done - shown)
                shown = done
                if time.monotonic() - saved_at >= CHECKPOINT_EVERY_S:
                    self._save(checkpoint, rule)
                    saved_at = time.monotonic()
        if time.monotonic() - rule.start >= CHECKPOINT_EVERY_S:
            self._save(checkpoint, rule)
        if not processes.rank():
            discard_checkpoint(checkpoint)

    def train(self, rule: StoppingRule) -> Iterator[int]:
        """Yield after each step but the last, and then leave the best averaged weights in place."""
        deadline, steps, epoch = rule.start + rule.budget_s, rule.steps, self._epoch_steps
        every = int(np.clip(epoch, *_VALIDATE_EVERY))
        next_check = max(rule.min_epochs * epoch, _WARM_UP_STEPS)
        began = time.monotonic()
        self._validate(may_be_best=not self.step)  # a resumed run must not get an extra candidate
        # Time for a last validation, and for a calibration after it.
        reserve_s = 2 * (time.monotonic() - began)
        for rows in islice(self._batches(), self.step, steps):
            step_began = time.monotonic()
            self._train_step(rows)
            now = time.monotonic()
            out_of_time, past_half = distributed.broadcast(
                2 * now - step_began + reserve_s > deadline, 2 * now - began > deadline
            )
            last = self.step == steps if steps else out_of_time or self.step >= rule.epochs * epoch
            # Late in a run, this check would cost more time than it could save.
            if rule.keep_training and self.step >= next_check and not (last or past_half):
                next_check, last = 2 * self.step, not self._with_averaged(rule.keep_training)
            if last or self.step % every == 0:
                self._validate()
            if last or (not steps and self.step - self.best_step >= _PATIENCE * every):
                break
            yield self.step
        _copy(self._best, self._weights)

    def _batches(self) -> Iterator[Ints]:
        random = np.random.default_rng(self._seed)
        groups = np.arange(self._objective.train_size).reshape(-1, self._objective.group_size)
        while True:
            for batch in np.array_split(random.permutation(groups), self._epoch_steps):
                yield batch.ravel()

    def _train_step(self, rows: Ints) -> None:
        warm_up = min((self.step + 1) / _WARM_UP_STEPS, 1)
        decay = math.sqrt(1 + 3 * self.step / (self._params.rate_halved_at or math.inf))
        for group in self._optimiser.param_groups:
            group["lr"] = self._params.rate * (warm_up / decay)
        self._optimiser.zero_grad()
        # Seeded by the step, so that a resumed run and every process draw the same numbers.
        where = self._weights[0].device
        with torch.random.fork_rng([] if where.type == "cpu" else [where], device_type=where.type):
            torch.manual_seed(1_000_003 * self._seed + self.step)
            torch.autograd.backward(distributed.sharded_loss(self._objective.train_loss, rows))
        distributed.sum_gradients(self._weights)
        if not nn.utils.clip_grad_norm_(self._weights, 1.0).isfinite():
            raise UnavailableError(f"Training trajcogn diverged at step {self.step + 1}.")
        self._optimiser.step()
        self.step += 1
        for mean, weight in zip(self._averaged, self._weights, strict=True):
            mean.lerp_(weight.detach(), 1 / (1 + _AVERAGED_SHARE * self.step))

    def _with_averaged(self, measure: Callable[[], float]) -> float:
        """The main process's result of `measure`, with the averaged weights in place."""
        current = [weight.detach().clone() for weight in self._weights]
        _copy(self._averaged, self._weights)
        result = measure()
        _copy(current, self._weights)
        return distributed.broadcast(result)[0]

    @torch.no_grad()
    def _validation_loss(self) -> float:
        size, loss = self._objective.validation_size, self._objective.validation_loss
        batches = np.split(np.arange(size), range(self._batch_size, size, self._batch_size))
        losses = [distributed.sharded_loss(loss, rows).item() for rows in batches]
        return float(np.average(losses, weights=list(map(len, batches))))

    def _validate(self, may_be_best: bool = True) -> None:
        score = self._with_averaged(self._validation_loss)
        if may_be_best and score < self.best_score:
            self.best_score, self.best_step = score, self.step
            _copy(self._averaged, self._best)

    def _save(self, checkpoint: Path, rule: StoppingRule) -> None:
        if processes.rank():
            return
        counters = [self.step, self.best_step, self.best_score]
        state = {"counters": torch.tensor(counters, dtype=torch.float64)}
        state["spent_s"] = torch.tensor(time.monotonic() - rule.start)
        for i, weight in enumerate(self._weights):
            copies = {"weight": weight, "averaged": self._averaged[i], "best": self._best[i]}
            for name, tensor in (copies | self._optimiser.state[weight]).items():
                state[f"{name}.{i}"] = tensor.detach().cpu()
        write_checkpoint(checkpoint, save(state))

    def _load_state(self, state: dict[str, Tensor]) -> None:
        step, best_step, self.best_score = state["counters"].tolist()
        self.step, self.best_step = int(step), int(best_step)
        for i, weight in enumerate(self._weights):
            weight.detach().copy_(state[f"weight.{i}"])
            self._averaged[i].copy_(state[f"averaged.{i}"])
            self._best[i].copy_(state[f"best.{i}"])
            if f"step.{i}" in state:  # a weight that never had a gradient has no optimiser state
                self._optimiser.state[weight] = {
                    name: state[f"{name}.{i}"].to(weight.device, copy=True) for name in _ADAM_STATE
                }


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.detach().copy_(source)


def undertrained(steps: int, batch: int, trips: int) -> str:
    """What to say beside the scores of a model that hardly trained; else nothing."""
    if steps >= _FEWEST_STEPS and steps * batch >= _LEAST_EPOCHS * trips:
        return ""
    return f"hardly trained ({counted(steps, 'step')})"


def load_cached(path: Path) -> dict[str, Tensor] | None:
    """The tensors of a checkpoint, in every process; None if it is missing or damaged."""
    distributed.check_same_inputs(path.name)
    content = distributed.broadcast_bytes(lambda: read_checkpoint(path))
    return None if content is None else load(content)
