"""Pretraining by cross-reconstruction. The result is cached, and every task starts from it.

Each point is predicted from the POIs and the points before it, and the POIs from the trajectory.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from waylore._core import processes
from waylore._core.arrays import Array
from waylore._core.display import log
from waylore.engines.common.checkpoints import checkpoint_path, checkpoints_held, write_checkpoint
from waylore.engines.trajcogn.backbone import Backbone
from waylore.engines.trajcogn.config import Hyperparameters
from waylore.engines.trajcogn.distributed import broadcast, gather, gather_with_slice
from waylore.engines.trajcogn.examples import CHANNELS, SpatialContext, sample_trips, trip_examples
from waylore.engines.trajcogn.hardware import device, precision
from waylore.engines.trajcogn.network import NetworkSizes, PromptBatch, TrajCogn, build_network
from waylore.engines.trajcogn.prompts import (
    OPENING,
    TRAJECTORY,
    PromptDataset,
    PromptFormat,
    PromptPart,
)
from waylore.engines.trajcogn.training import StoppingRule, Trainer, TrainingObjective, load_cached
from waylore.tasks import Dataset

_POIS = (PromptPart.ORIGIN, PromptPart.DESTINATION)
FORMATS = (
    PromptFormat((*OPENING, *TRAJECTORY), (PromptPart.POINTS,)),
    PromptFormat((PromptPart.HEAD, *TRAJECTORY, *_POIS), _POIS),
)
_PLACE_AND_TIME = ("east", "north", "day_sin", "day_cos")
_MOTION = ("speed", "acceleration", "heading_east", "heading_north")
TARGET_CHANNELS = [CHANNELS.index(name) for name in (*_PLACE_AND_TIME, *_MOTION)]
_MAX_POINTS = 2_000_000
_VALIDATION_BATCHES = 2
_TRANSFERRED = ("embedder.", "encoder.")


def pretraining_loss(network: TrajCogn, batch: PromptBatch, params: Hyperparameters) -> Tensor:
    """Half the segments' cross-entropy, half the channels' squared error, and the POIs' loss."""
    points, hidden = batch.points, network(batch).hidden
    before_points, before_text = torch.split(hidden, [len(points.rank), len(batch.next_text)])
    segment = points.segments[points.offsets[1:] - 1]
    among: Tensor | slice = slice(None)
    if params.sampled_segments:
        among, segment = _in_batch_classes(segment)
    predicted, logits = network.head(before_points, among=among)
    known = points.channels[:, TARGET_CHANNELS].isfinite()
    error = (predicted - network.embedder.standard(points.channels)[:, TARGET_CHANNELS]) * known
    nats = nn.functional.cross_entropy(logits, segment, reduction="none")
    loss = gather(nats + error.square().mean(1)).mean() / 2
    if params.whole_text:  # the language model's own head, which is tied to its word embeddings
        classes, label = network.encoder.words, batch.text.words[batch.next_text]
    else:  # a phrase is one token here, so the batch's other phrases are its negatives
        classes, label = _in_batch_classes(network.embed_text(batch.text)[batch.next_text])
        classes = nn.functional.normalize(classes - classes.mean(0))
    nats = gather(nn.functional.cross_entropy(before_text @ classes.T, label, reduction="none"))
    return loss + nats.mean() if len(nats) else loss


def _in_batch_classes(targets: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct targets in the whole batch, and the index among them of each of these."""
    every, own = gather_with_slice(targets)
    classes, label = torch.unique(every, return_inverse=True, dim=0)
    return classes, label[own]


@dataclass(frozen=True)
class Pretrainer:
    """Pretrains the embedder and LoRA, starting from the weights in `initial`."""

    params: Hyperparameters
    backbone: Backbone
    space: SpatialContext
    initial: dict[str, Tensor]
    seed: int

    def run(self, data: Dataset, rule: StoppingRule) -> tuple[dict[str, Tensor], int]:
        """The weights and the steps taken. A cached run is used if it had half the budget."""
        data = data.take(np.flatnonzero(data.trips.fix_counts > 1))
        if rule.steps == 0 or len(data) < 2 or not self.params.has("pretraining"):
            return self.initial, 0
        path = self._cache_path(data, rule)
        state, [budget_s] = load_cached(path), broadcast(rule.budget_s)
        if state and (rule.steps or 2 * state["budget_s"].item() >= budget_s):
            log.info("Starting from an earlier pretraining on the same trips.")
        else:
            with checkpoints_held():
                state = self._train(data, rule, path.with_suffix(".partial"))
                if not processes.rank():
                    write_checkpoint(path, save(state | {"budget_s": torch.tensor(budget_s)}))
        weights = {name: tensor for name, tensor in state.items() if name.startswith(_TRANSFERRED)}
        return weights, int(state["steps"])

    def _cache_path(self, data: Dataset, rule: StoppingRule) -> Path:
        trips, city = data.trips, data.map
        inputs: list[Array] = [trips.offsets, trips.lon, trips.lat, trips.time, trips.departure]
        inputs += [tensor.numpy() for tensor in self.initial.values()]
        settings = [self.params, self.backbone.digest, rule.steps, rule.epochs, self.seed]
        settings += [self.space.frame, trips.timezone]
        # Each of these changes the rounding.
        settings += [device().type, precision(), torch.get_num_threads(), processes.count()]
        if city is not None:
            inputs += [self.space.known.ids, city.pois.hash_rows().to_numpy()]
            settings += [city.fingerprint, city.profile]
        return checkpoint_path("pretraining", settings, inputs)

    def _train(self, data: Dataset, rule: StoppingRule, checkpoint: Path) -> dict[str, Tensor]:
        params, backbone, seed, known = self.params, self.backbone, self.seed, len(self.space.known)
        data = sample_trips(data, params.points, _MAX_POINTS, seed)
        examples = trip_examples(data, self.space, params.points)
        # It has a validation set of its own, since each task holds out different trips.
        order = np.random.default_rng(seed).permutation(len(data))
        splits = np.split(order, [min(_VALIDATION_BATCHES * params.batch, len(data) // 10 + 1)])
        held, train = (PromptDataset(examples.take(rows), params, backbone, "") for rows in splits)
        sizes = NetworkSizes.of(examples, known, len(TARGET_CHANNELS), known + 1)._replace(places=0)
        network = build_network(params, backbone, sizes, self.initial, train.examples, seed)
        objective = TrainingObjective(
            network.trainable(),
            len(train),
            lambda rows: pretraining_loss(network, train.batch(rows, FORMATS), params),
            len(held),
            lambda rows: pretraining_loss(network, held.batch(rows, FORMATS), params),
        )
        trainer = Trainer(objective, params, seed)
        trainer.run("Pretraining trajcogn", rule, checkpoint)
        return network.own_state() | {"steps": torch.tensor(trainer.step)}
