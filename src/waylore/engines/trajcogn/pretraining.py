"""Pretraining, once for a set of trips: the result is cached, and every task starts from it."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from waylore._core import processes
from waylore._core.arrays import Array
from waylore._core.display import log
from waylore.engines.common.checkpoints import cache_path, checkpoints_held
from waylore.engines.trajcogn import team
from waylore.engines.trajcogn.assembly import assemble, make_job, sizes_for
from waylore.engines.trajcogn.backbone import Backbone
from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.engines.trajcogn.examples import Ground
from waylore.engines.trajcogn.fix_points import some_trips, trip_examples
from waylore.engines.trajcogn.hardware import device, precision
from waylore.engines.trajcogn.presets import Config
from waylore.engines.trajcogn.pretext import FORMS, TARGETS, pretext_loss
from waylore.engines.trajcogn.prompts import Prompts
from waylore.engines.trajcogn.supervision import keep, recall, supervise
from waylore.engines.trajcogn.training import Limit, Training
from waylore.tasks import Dataset

_EPOCHS = 20
_TRIAL_EPOCHS = 2
_MOST_POINTS = 2_000_000
_CHECKED_BATCHES = 2
_SHARED = ("embedder.", "encoder.")


class Pretrained(NamedTuple):
    """The embedder and LoRA."""

    state: dict[str, Tensor]
    steps: int


def pretrain(
    data: Dataset,
    ground: Ground,
    config: Config,
    backbone: Backbone,
    effort: TrajCognConfig,
    seed: int,
    first: dict[str, Tensor],
    on_trial: bool,
) -> Pretrained:
    """Within `effort`, all of which is for this. A cached run is used unless it had far less.

    `first` holds any weights to begin with.
    """
    start, data = time.monotonic(), data.take(np.flatnonzero(data.trips.fix_counts > 1))
    if effort.pretraining_steps == 0 or len(data) < 2 or not config.has("pretraining"):
        return Pretrained(first, 0)
    epochs = _TRIAL_EPOCHS if on_trial else _EPOCHS
    path = _path(
        data, ground, (config, backbone.digest, effort.pretraining_steps, epochs, seed), first
    )
    state, [budget_s] = recall(path), team.decided(effort.budget_s)
    if state and (effort.pretraining_steps or 2 * state["budget_s"].item() >= budget_s):
        log.info("Starting from an earlier pretraining on the same trips.")
    else:
        limit, partial = (
            Limit(start + budget_s, effort.pretraining_steps, epochs),
            path.with_suffix(".partial"),
        )
        with checkpoints_held():
            state = _train(data, ground, config, backbone, seed, first, limit, start, partial)
            keep(path, state | {"budget_s": torch.tensor(budget_s)})
    shared = {name: tensor for name, tensor in state.items() if name.startswith(_SHARED)}
    return Pretrained(shared, int(state["steps"]))


def _path(data: Dataset, ground: Ground, settings: object, first: dict[str, Tensor]) -> Path:
    trips, city = data.trips, data.map
    inputs: list[Array] = [trips.offsets, trips.lon, trips.lat, trips.time, trips.departure]
    inputs += [tensor.numpy() for tensor in first.values()]
    surroundings = None
    if city is not None:
        inputs += [ground.known.ids, city.pois.hash_rows().to_numpy()]
        surroundings = city.fingerprint, city.profile
    # Each of these rounds in its own way.
    machine = device().type, precision(), torch.get_num_threads(), processes.count()
    return cache_path(
        "pretraining", (settings, ground.frame, trips.timezone, surroundings, machine), inputs
    )


def _train(
    data: Dataset,
    ground: Ground,
    config: Config,
    backbone: Backbone,
    seed: int,
    first: dict[str, Tensor],
    limit: Limit,
    start: float,
    checkpoint: Path,
) -> dict[str, Tensor]:
    data = some_trips(data, config.points, _MOST_POINTS, seed)
    examples = trip_examples(data, ground, config.points)
    # It stops by trips of its own, since each task holds out different ones.
    order = np.random.default_rng(seed).permutation(len(data))
    checked = min(_CHECKED_BATCHES * config.batch, len(data) // 10 + 1)
    held, train = (
        Prompts(examples.take(rows), config, backbone, "") for rows in np.split(order, [checked])
    )
    sizes = sizes_for(examples, ground, len(TARGETS), len(ground.known) + 1)
    network = assemble(config, backbone, sizes._replace(places=0), seed, first, train.examples)

    def loss(prompts: Prompts, rows: Array, _: bool) -> Tensor:
        return pretext_loss(network, prompts.batch(rows, FORMS), config)

    training = Training(make_job(network, config, train, held, loss), config, seed)
    supervise("Pretraining trajcogn", training, limit, start, checkpoint)
    return network.own_state() | {"steps": torch.tensor(training.step)}
