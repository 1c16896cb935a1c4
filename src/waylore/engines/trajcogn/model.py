"""What the models of all tasks share: pretraining, fine-tuning, predicting, saving, explaining."""

import copy
import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
import polars as pl
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.display import log, progress
from waylore._core.geometry import LocalProjection
from waylore.engines.base import Estimator, Explanation, Predictor
from waylore.engines.common.checkpoints import cache_path
from waylore.engines.common.state import KnownSegments, load_state, save_state
from waylore.engines.trajcogn import team
from waylore.engines.trajcogn.assembly import assemble, make_job, sizes_for
from waylore.engines.trajcogn.backbone import Backbone, load_backbone
from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.engines.trajcogn.examples import Examples, Ground
from waylore.engines.trajcogn.hardware import capped_threads
from waylore.engines.trajcogn.network import Batch, Sizes, TrajCogn
from waylore.engines.trajcogn.presets import Config, configure
from waylore.engines.trajcogn.pretraining import pretrain
from waylore.engines.trajcogn.prompts import QUESTION, Form, Part, Prompts
from waylore.engines.trajcogn.supervision import supervise
from waylore.engines.trajcogn.training import Limit, Training
from waylore.engines.trajcogn.wording import PATTERN_WORDS
from waylore.errors import ModelError
from waylore.tasks import Dataset, TrainingData

Q = TypeVar("Q")
A = TypeVar("A")

_PRETRAINING_SHARE = 0.1
_CHECKED_BATCHES = 20
"""Of validation examples, by which training is stopped."""
_CHUNK = 16_384
_WEIGHTS = "weights.safetensors"


class Course(NamedTuple):
    """What a task gives a network to learn."""

    train: Examples
    held: Examples
    outputs: int
    labels: int = 0
    together: int = 1
    """Examples come in runs of so many, which no batch divides."""


class TaskModel(Estimator[Q, A]):
    """A task says what its examples are, what they cost, and how outputs become answers."""

    local = True
    suffix: ClassVar[str]
    form: ClassVar[Form] = QUESTION

    network: TrajCogn
    weights: dict[str, Tensor]
    """The network's own, from before LoRA was merged."""

    def __init__(self, config: Config, backbone: Backbone, ground: Ground) -> None:
        self.config, self.backbone, self.ground = config, backbone, ground
        self.arrays: dict[str, Array] = {}
        """What the task has learnt outside the network."""
        self.steps = {"pretraining_steps": 0, "steps": 0}

    @abstractmethod
    def course(self, history: TrainingData[Q, A], checked: Callable[[int], Ints]) -> Course:
        """Also fills `arrays`. `checked` picks which of so many validation questions to hold."""

    @abstractmethod
    def examples(self, questions: Any, rows: Ints) -> Examples:
        """For some of the questions."""

    @abstractmethod
    def loss(self, batch: Batch, training: bool) -> Tensor:
        """A mean over the batch. When not training, what early stopping should go by."""

    @abstractmethod
    def read_out(self, batch: Batch) -> Tensor:
        """[B, any]: what `predict` needs."""

    def prepared(self, questions: Q) -> Any:
        """Questions in the form that `examples` takes, which has a length."""
        return questions

    def start(self, course: Course) -> None:
        """Give a new network's head what is known beforehand."""

    def finish(self, course: Course) -> None:
        """Calibrate the trained network."""

    @classmethod
    def suited(cls, config: Config) -> Config:
        """The same shape, with any change of pace that fine-tuning for this task needs."""
        return config

    @classmethod
    def pretraining_share(cls, config: Config) -> float:
        return _PRETRAINING_SHARE

    @classmethod
    def unlabelled(cls, history: TrainingData[Q, A]) -> Dataset:
        """The trips to pretrain on."""
        return history.train if history.common is None else history.common()

    @classmethod
    def validation_limit(cls, effort: TrajCognConfig) -> int | None:
        """The validation trips that it can score in good time, if there is a limit."""
        return configure(effort).most_judged

    @classmethod
    def fit(cls, history: TrainingData[Q, A], effort: TrajCognConfig) -> Self:
        """Now and then `promising` is shown the model so far, and says whether to go on."""
        config, seed = configure(effort), history.seed
        promising = history.keep_training if effort.steps is None else None
        team.join()
        backbone = load_backbone(config)
        start, share = time.monotonic(), cls.pretraining_share(config)  # a download is no training
        trips = cls.unlabelled(history)
        ground = Ground.of(trips, cls.local, effort.road_model is not None)
        model, first = cls(cls.suited(config), backbone, ground), effort.pretraining_steps
        if first is None and effort.steps:
            first = round(effort.steps * share)
        early = replace(effort, budget=share * effort.budget_s, pretraining_steps=first)
        with capped_threads():
            seeds = model._seeds(effort.road_model, trips)
            on_trial = promising is not None and first is None
            state, first = pretrain(trips, ground, config, backbone, early, seed, seeds, on_trial)
            del trips
            limit = Limit(start + effort.budget_s, effort.steps)
            steps = model._fine_tune(history, state, limit, start, share < 1, promising)
        model.steps = {"pretraining_steps": first, "steps": steps}
        flags = f"--pretraining-steps {first} --steps {max(steps, 1)} --seed {seed}"
        log.info("Pretrained for %d steps and trained for %d; %s repeats it.", first, steps, flags)
        return model

    def _seeds(self, road_model: Any, trips: Dataset) -> dict[str, Tensor]:
        if road_model is None:
            return {}
        if not len(self.ground.known):
            log.warning("The road model is not used: this model has no segment table.")
            return {}
        from waylore.engines.trajcogn.seeds import TABLE, segment_seeds
        from waylore.roads.model import RoadModel

        width = self.config.segment_width or self.backbone.model.config.hidden_size
        return {
            TABLE: segment_seeds(RoadModel.load(road_model), trips.city, self.ground.known, width)
        }

    def _fine_tune(
        self,
        history: TrainingData[Q, A],
        state: dict[str, Tensor],
        limit: Limit,
        start: float,
        wanted: bool,
        promising: Callable[[Predictor[Q]], bool] | None,
    ) -> int:
        config, seed = self.config, history.seed
        random, most = np.random.default_rng(seed), _CHECKED_BATCHES * config.batch
        course = self.course(history, lambda size: np.sort(random.permutation(size)[:most]))
        sizes = sizes_for(course.train, self.ground, course.outputs, course.labels)
        sizes = sizes._replace(last_point=Part.POINTS not in self.form.foresee)
        self.network = assemble(config, self.backbone, sizes, seed, state, course.train)
        with torch.no_grad():
            self.start(course)

        def loss(prompts: Prompts, rows: Ints, training: bool) -> Tensor:
            return self.loss(prompts.batch(rows, [self.form]), training)

        train, held = self.prompts(course.train), self.prompts(course.held)
        job = make_job(self.network, config, train, held, loss, course.together)
        training = Training(job, config, seed)
        if promising is not None:
            # As many lessons as there are examples come first; each point foreseen is one.
            lessons = course.train.points.counts.mean() if self.form.foresee else 1
            limit = limit._replace(
                promising=lambda: promising(self._so_far(course)), trial_epochs=1 / lessons
            )
        if wanted:
            settings = (type(self).__name__, config, self.backbone.digest, limit.steps, seed)
            inputs = [*course.train.points, *course.train[4:], *course.held[4:], train.words]
            checkpoint = cache_path(
                "training", settings, [*inputs, *(state[name].numpy() for name in sorted(state))]
            )
            supervise("Training trajcogn", training, limit, start, checkpoint)
            if not training.best_step:
                log.warning("Training did not improve trajcogn. It needs more time or more trips.")
        # Afresh, as `load` does: merging into weights that were rounded would lose LoRA's detail.
        self.settle(sizes, self.network.own_state())
        self.finish(course)
        return training.step

    def _so_far(self, course: Course) -> Self:
        """A copy, so that no index made by these weights outlives them."""
        twin = copy.copy(self)
        twin.finish(course)
        return twin

    def settle(self, sizes: Sizes, weights: dict[str, Tensor]) -> None:
        """Make the network that predicts."""
        self.network = assemble(self.config, self.backbone, sizes, 0, weights, None)
        self.weights = weights

    def prompts(self, examples: Examples) -> Prompts:
        return Prompts(examples, self.config, self.backbone, self.suffix)

    def outputs(self, batch: Batch, among: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The head's, at the task token."""
        return self.network.head(*self.network(batch), among)  # type: ignore[no-any-return]

    @torch.inference_mode()
    def run(
        self,
        examples: Examples,
        read: Callable[[Batch], Tensor],
        form: Form,
        advance: Callable[[float], object] = float,
    ) -> Floats:
        """A row of `read` for each example."""
        prompts, found = self.prompts(examples), []
        runs = prompts.in_runs()
        with capped_threads():
            for rows in runs:
                found.append(read(prompts.batch(rows, [form])).cpu().numpy())
                advance(len(rows))
        return np.concatenate(found)[np.argsort(np.concatenate(runs))]

    def ask(
        self,
        questions: Any,
        columns: int,
        read: Callable[[Batch], Tensor] | None = None,
        form: Form | None = None,
    ) -> Floats:
        """[questions, columns] of `read_out`, or of another reading."""
        questions = self.prepared(questions)
        size, found = len(questions), [np.empty((0, columns), np.float32)]
        with progress("Reading trips by trajcogn", size) as advance:
            for first in range(0, size, _CHUNK):
                examples = self.examples(questions, np.arange(first, min(first + _CHUNK, size)))
                found.append(self.run(examples, read or self.read_out, form or self.form, advance))
        return np.concatenate(found)

    def embed(self, questions: Q) -> Floats:
        """The hidden state of the task token."""
        width = len(self.network.task_token)
        return self.ask(questions, width, lambda batch: self.network(batch).hidden, QUESTION)

    @torch.inference_mode()
    def explain(self, questions: Q) -> Explanation:
        embedder = self.network.embedder
        examples = self.examples(self.prepared(questions), np.arange(1))
        if embedder.projector is None:
            return Explanation()
        points = self.prompts(examples).batch(np.arange(1), [QUESTION]).points
        shares = embedder.projector.attention(embedder.plain(points))[0].mean(0).cpu().numpy()
        named = len(embedder.projector.patterns)
        words = {word.strip(): shares[:, n] for n, word in enumerate(PATTERN_WORDS[:named])}
        words["trained anchors"] = shares[:, named:].sum(axis=1)
        places = {"lon": examples.points.lon, "lat": examples.points.lat}
        return Explanation(words=pl.DataFrame(places | words))

    def save(self, folder: Path) -> None:
        facts = {
            "config": asdict(self.config),
            "sizes": self.network.sizes._asdict(),
            "backbone_digest": self.backbone.digest,
            "frame": self.ground.frame,
            "mapped": self.ground.mapped,
            "steps": self.steps,
        }
        save_state(folder, self.arrays | {"table_segments": self.ground.known.ids}, facts)
        (folder / _WEIGHTS).write_bytes(save(self.weights))

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        config = Config(**facts["config"] | {"without": tuple(facts["config"]["without"])})
        backbone = load_backbone(config)
        if backbone.digest != facts["backbone_digest"]:
            raise ModelError(f"{config.backbone} has other weights than {folder} was fitted on.")
        frame = facts["frame"] and LocalProjection(*facts["frame"])
        known = KnownSegments(arrays.pop("table_segments"))
        model = cls(config, backbone, Ground(frame, known, facts["mapped"]))
        model.arrays, model.steps = arrays, facts["steps"]
        model.settle(Sizes(**facts["sizes"]), load_file(folder / _WEIGHTS))
        return model

    def settings(self) -> dict[str, Any]:
        return asdict(self.config) | self.steps
