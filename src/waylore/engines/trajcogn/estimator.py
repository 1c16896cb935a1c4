"""What the estimators of all tasks share: fitting, inference, saving and loading."""

import copy
import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.display import log, progress
from waylore._core.geometry import LocalProjection
from waylore.engines.base import Estimator
from waylore.engines.common.checkpoints import checkpoint_path
from waylore.engines.common.state import KnownSegments, load_state, save_state
from waylore.engines.trajcogn.backbone import Backbone, load_backbone
from waylore.engines.trajcogn.config import PRESETS, Hyperparameters, TrajCognConfig
from waylore.engines.trajcogn.distributed import join_process_group
from waylore.engines.trajcogn.examples import SpatialContext, TripExamples
from waylore.engines.trajcogn.hardware import capped_threads
from waylore.engines.trajcogn.network import (
    NetworkSizes,
    PromptBatch,
    TrajCogn,
    build_network,
)
from waylore.engines.trajcogn.presets import PROMPTED_WEIGHTS
from waylore.engines.trajcogn.pretraining import Pretrainer
from waylore.engines.trajcogn.prompts import QUESTION, PromptDataset, PromptFormat
from waylore.engines.trajcogn.training import (
    StoppingRule,
    Trainer,
    TrainingObjective,
    undertrained,
)
from waylore.errors import ModelError
from waylore.language.pretrained import full_name
from waylore.tasks import Dataset, TrainingData

Q = TypeVar("Q")
A = TypeVar("A")

_PRETRAINING_SHARE = 0.1
_PRETRAINING_EPOCHS = 20
_SHORT_PRETRAINING_EPOCHS = 2
"""When `keep_training` may soon end the fit."""
_VALIDATION_BATCHES = 20
_ROAD_EMBEDDING_SCALE = 0.5
_CHUNK_ROWS = 16_384


class FineTuningSet(NamedTuple):
    """A task's examples, and the sizes of the head that it needs."""

    train: TripExamples
    validation: TripExamples
    outputs: int
    labels: int = 0
    group_size: int = 1  # see `TrainingObjective`


class TrajCognEstimator(Estimator[Q, A]):
    """A subclass for each task defines the examples, the loss, and how outputs are decoded."""

    local = True
    suffix: ClassVar[str]
    prompt_format: ClassVar[PromptFormat] = QUESTION

    network: TrajCogn
    weights: dict[str, Tensor]
    """The network's `own_state`, from before LoRA was merged."""

    def __init__(self, params: Hyperparameters, backbone: Backbone, space: SpatialContext) -> None:
        self.params, self.backbone, self.space = params, backbone, space
        self.arrays: dict[str, Array] = {}  # what the task has learnt outside the network
        self.steps = {"pretraining_steps": 0, "steps": 0}
        self.warning = ""

    @abstractmethod
    def fine_tuning_set(self, training: TrainingData[Q, A]) -> FineTuningSet:
        """Build the examples with their targets, and fill `arrays`."""

    @abstractmethod
    def examples(self, questions: Any, rows: Ints) -> TripExamples:
        """The examples for these rows of what `preprocess` returns."""

    @abstractmethod
    def loss(self, batch: PromptBatch, is_training: bool) -> Tensor:
        """A mean over the batch. In validation, the measure for early stopping."""

    @abstractmethod
    def decode(self, batch: PromptBatch) -> Tensor:
        """Run the network, and return what `predict` needs: [B, any]."""

    def preprocess(self, questions: Q) -> Any:
        """The questions in the form that `examples` takes, which must have a length."""
        return questions

    def init_head(self, examples: FineTuningSet) -> None:
        """Put prior knowledge into a new network's head."""

    def calibrate(self, examples: FineTuningSet) -> None:
        """Fit what depends on the trained network."""

    @classmethod
    def fine_tuning_params(cls, params: Hyperparameters) -> Hyperparameters:
        """A task may change the optimiser's settings, but not the pretrained network's shape."""
        return params

    @classmethod
    def pretraining_share(cls, params: Hyperparameters) -> float:
        return _PRETRAINING_SHARE

    @classmethod
    def pretraining_trips(cls, training: TrainingData[Q, A]) -> Dataset:
        return training.train if training.common is None else training.common()

    @classmethod
    def validation_limit(cls, config: TrajCognConfig) -> int | None:
        return PRESETS[config.chosen_preset].most_judged

    @classmethod
    def fit(cls, training: TrainingData[Q, A], config: TrajCognConfig) -> Self:
        params, seed = PRESETS[config.chosen_preset], training.seed
        name = full_name(str(config.backbone or params.backbone))
        without = tuple(sorted({*params.without, *config.without}))
        params = replace(params, backbone=name, without=without)
        join_process_group()
        backbone = load_backbone(params)
        start, share = time.monotonic(), cls.pretraining_share(params)  # downloads are not timed
        trips = cls.pretraining_trips(training)
        space = SpatialContext.of(trips, cls.local, config.road_model is not None)
        model = cls(cls.fine_tuning_params(params), backbone, space)
        first = config.pretraining_steps
        if first is None and config.steps:
            first = round(config.steps * share)
        may_stop = training.keep_training is not None and first is None
        epochs = _SHORT_PRETRAINING_EPOCHS if may_stop else _PRETRAINING_EPOCHS
        with capped_threads():
            initial = model.road_embeddings(config.road_model, trips)
            rule = StoppingRule(time.monotonic(), share * config.budget_s, first, epochs)
            state, first = Pretrainer(params, backbone, space, initial, seed).run(trips, rule)
            del trips
            rule = StoppingRule(start, config.budget_s, config.steps)
            steps = model._fine_tune(training, state, rule)
        model.steps = {"pretraining_steps": first, "steps": steps}
        model.warning = undertrained(first + steps, model.params.batch, len(training.train))
        again = f"`pretraining_steps={first}` `steps={max(steps, 1)}` `seed={seed}`"
        log.info("Pretrained for %d steps and trained for %d; %s repeats it.", first, steps, again)
        return model

    def road_embeddings(self, road_model: Any, trips: Dataset) -> dict[str, Tensor]:
        """Initial weights for the segment table, by a random projection that all cities share."""
        if road_model is None:
            return {}
        if not len(known := self.space.known):
            log.warning("The road model is not used: this model has no segment table.")
            return {}
        from waylore.roads.model import RoadModel

        width = self.params.segment_width or self.backbone.model.config.hidden_size
        embedded = RoadModel.load(road_model).embed(trips.city, geometry=False)
        vectors = torch.from_numpy(embedded.select(r"^e\d+$").to_numpy().astype(np.float32))
        mix = torch.randn(vectors.shape[1], width, generator=torch.Generator().manual_seed(0))
        ids = embedded["segment_id"].to_numpy()
        used, table = np.isin(ids, known.ids), torch.zeros(len(known) + 1, width)
        unit = torch.nn.functional.normalize(vectors[torch.from_numpy(used)] - vectors.mean(0))
        table[np.searchsorted(known.ids, ids[used])] = _ROAD_EMBEDDING_SCALE * (unit @ mix)
        return {"embedder.segment.weight": table}

    def validation_rows(self, size: int, seed: int) -> Ints:
        """A sample of `size` validation questions, small enough for frequent early stopping."""
        order = np.random.default_rng(seed).permutation(size)
        return np.sort(order[: _VALIDATION_BATCHES * self.params.batch])

    def _fine_tune(
        self, training: TrainingData[Q, A], state: dict[str, Tensor], rule: StoppingRule
    ) -> int:
        params, seed, formats = self.params, training.seed, [self.prompt_format]
        data, predicts_points = self.fine_tuning_set(training), bool(self.prompt_format.predicted)
        sizes = NetworkSizes.of(data.train, len(self.space.known), data.outputs, data.labels)
        sizes = sizes._replace(last_point=not predicts_points)
        self.network = build_network(params, self.backbone, sizes, state, data.train, seed)
        with torch.no_grad():
            self.init_head(data)
        train, held = self.prompts(data.train), self.prompts(data.validation)
        objective = TrainingObjective(
            self.network.trainable(),
            len(train),
            lambda rows: self.loss(train.batch(rows, formats), True),
            len(held),
            lambda rows: self.loss(held.batch(rows, formats), False),
            data.group_size,
        )
        trainer = Trainer(objective, params, seed)
        if rule.steps is None and (keep_training := training.keep_training):
            # The first check comes after as many targets as there are examples.
            targets = data.train.points.counts.mean() if predicts_points else 1
            rule = rule._replace(
                keep_training=lambda: keep_training(self._snapshot(data)), min_epochs=1 / targets
            )
        if self.pretraining_share(params) < 1:
            settings = (type(self).__name__, params, self.backbone.digest, rule.steps, seed)
            inputs = [*data.train.points, *data.train[4:], *data.validation[4:], train.words]
            inputs += [state[name].numpy() for name in sorted(state)]
            checkpoint = checkpoint_path("training", settings, inputs)
            trainer.run("Training trajcogn", rule, checkpoint)
            if not trainer.best_step:
                log.warning("Training did not improve trajcogn. It needs more time or more trips.")
        # Rebuilt as `load` does it: merging into weights already rounded would lose LoRA's detail.
        self.set_weights(sizes, self.network.own_state())
        self.calibrate(data)
        return trainer.step

    def _snapshot(self, examples: FineTuningSet) -> Self:
        """The model so far: a copy, so that no search index built by it outlives these weights."""
        snapshot = copy.copy(self)
        snapshot.calibrate(examples)
        return snapshot

    def set_weights(self, sizes: NetworkSizes, weights: dict[str, Tensor]) -> None:
        """Build the network for inference."""
        self.network = build_network(self.params, self.backbone, sizes, weights)
        self.weights = weights

    def prompts(self, examples: TripExamples) -> PromptDataset:
        return PromptDataset(examples, self.params, self.backbone, self.suffix)

    def outputs(self, batch: PromptBatch, **options: Any) -> tuple[Tensor, Tensor]:
        """The head's outputs and logits at the task token."""
        return self.network.head(*self.network(batch), **options)  # type: ignore[no-any-return]

    @torch.inference_mode()
    def run(
        self,
        examples: TripExamples,
        decode: Callable[[PromptBatch], Tensor] | None = None,
        advance: Callable[[float], object] = float,
    ) -> Floats:
        """A row of `self.decode` for each example, or of another function of QUESTION prompts."""
        prompts, formats = self.prompts(examples), [QUESTION if decode else self.prompt_format]
        batches, results = prompts.sorted_batches(), []
        with capped_threads():
            for rows in batches:
                results.append((decode or self.decode)(prompts.batch(rows, formats)).cpu().numpy())
                advance(len(rows))
        return np.concatenate(results)[np.argsort(np.concatenate(batches))]

    def infer(
        self, questions: Any, columns: int, decode: Callable[[PromptBatch], Tensor] | None = None
    ) -> Floats:
        """[questions, columns]: `run` in chunks, with a progress bar."""
        questions = self.preprocess(questions)
        size, results = len(questions), [np.empty((0, columns), np.float32)]
        with progress("Running trajcogn", size) as advance:
            for first in range(0, size, _CHUNK_ROWS):
                rows = np.arange(first, min(first + _CHUNK_ROWS, size))
                results.append(self.run(self.examples(questions, rows), decode, advance))
        return np.concatenate(results)

    def embed(self, questions: Q) -> Floats:
        """The hidden state of the task token."""
        width = len(self.network.task_token)
        return self.infer(questions, width, lambda batch: self.network(batch).hidden)

    def save(self, folder: Path) -> None:
        facts = {
            "config": asdict(self.params),
            "sizes": self.network.sizes._asdict(),
            "backbone_digest": self.backbone.digest,
            "frame": self.space.frame,
            "mapped": self.space.mapped,
            "steps": self.steps,
            "warning": self.warning,
        }
        save_state(folder, self.arrays | {"table_segments": self.space.known.ids}, facts)
        (folder / PROMPTED_WEIGHTS).write_bytes(save(self.weights))

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        params = Hyperparameters(**facts["config"] | {"without": tuple(facts["config"]["without"])})
        backbone = load_backbone(params)
        if backbone.digest != facts["backbone_digest"]:
            raise ModelError(f"{params.backbone} has other weights than {folder} was fitted on.")
        frame = facts["frame"] and LocalProjection(*facts["frame"])
        known = KnownSegments(arrays.pop("table_segments"))
        model = cls(params, backbone, SpatialContext(frame, known, facts["mapped"]))
        model.arrays, model.steps = arrays, facts["steps"]
        model.warning = facts.get("warning", undertrained(sum(model.steps.values()), 1, 0))
        model.set_weights(NetworkSizes(**facts["sizes"]), load_file(folder / PROMPTED_WEIGHTS))
        return model

    def caveat(self) -> str:
        return self.warning

    def settings(self) -> dict[str, Any]:
        return asdict(self.params) | self.steps
