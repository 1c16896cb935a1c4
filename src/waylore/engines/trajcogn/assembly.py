"""Putting a network together on its device, and the job of training it."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from waylore._core.arrays import Ints
from waylore.engines.trajcogn import team
from waylore.engines.trajcogn.backbone import Backbone
from waylore.engines.trajcogn.examples import CHANNELS, Examples, Ground
from waylore.engines.trajcogn.hardware import device, precision
from waylore.engines.trajcogn.network import Sizes, TrajCogn
from waylore.engines.trajcogn.presets import Config
from waylore.engines.trajcogn.prompts import Prompts
from waylore.engines.trajcogn.training import Job


def sizes_for(examples: Examples, ground: Ground, outputs: int, labels: int) -> Sizes:
    """The sizes of a network that reads such examples."""
    facts, places = examples.facts.shape[1], examples.places.shape[1]
    return Sizes(len(ground.known) + 1, len(CHANNELS), facts, places, outputs, labels)


def assemble(
    config: Config,
    backbone: Backbone,
    sizes: Sizes,
    seed: int,
    state: Mapping[str, Tensor],
    to_learn: Examples | None,
) -> TrajCogn:
    """A network with these weights. With nothing to learn, its LoRA is merged."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        network = TrajCogn(config, backbone, sizes)
    network.restore(state)
    if to_learn is None:
        network.encoder.merge()
    else:
        inputs = to_learn.points.channels, to_learn.places[:, : sizes.places], to_learn.facts
        network.learn_scales(*map(torch.from_numpy, inputs))
    network.encoder.lower(precision())
    return network.to(device())


def make_job(
    network: TrajCogn,
    config: Config,
    train: Prompts,
    held: Prompts,
    loss: Callable[[Prompts, Ints, bool], Tensor],
    together: int = 1,
) -> Job:
    """`loss` is told whether it is for training; if not, it may give the task's own measure."""

    @torch.no_grad()
    def validate() -> float:
        size = max(config.batch, together)
        batches = np.split(np.arange(len(held)), range(size, len(held), size))
        losses = [team.batch_loss(lambda some: loss(held, some, False), rows) for rows in batches]
        return float(np.average([part.item() for part in losses], weights=list(map(len, batches))))

    return Job(
        network.trained(), len(train), lambda rows: loss(train, rows, True), validate, together
    )
