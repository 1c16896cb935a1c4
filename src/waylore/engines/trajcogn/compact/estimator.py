"""What the compact estimators of all tasks share: the budget's shares, inference and files."""

import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.display import log, progress
from waylore._core.ragged import batches, offsets_from
from waylore._io.files import PathLike, file_digest
from waylore._io.manifest import MANIFEST, reading_manifest
from waylore.engines.base import Estimator
from waylore.engines.common.state import MODEL_FORMAT, load_state, save_state
from waylore.engines.trajcogn.compact.fixes import FixSequences
from waylore.engines.trajcogn.compact.inputs import Examples
from waylore.engines.trajcogn.compact.pretraining import (
    FixModel,
    Loss,
    Pretrained,
    RouteModel,
    Run,
    fingerprint,
    seeded,
    weights_of,
)
from waylore.engines.trajcogn.config import COMPACT, COMPACT_PARAMS, TrajCognConfig
from waylore.engines.trajcogn.distributed import join_process_group
from waylore.engines.trajcogn.hardware import capped_threads
from waylore.engines.trajcogn.presets import PROMPTED_WEIGHTS
from waylore.engines.trajcogn.training import StoppingRule, undertrained
from waylore.errors import ModelError
from waylore.tasks import Dataset, TrainingData

Q = TypeVar("Q")
A = TypeVar("A")
P = TypeVar("P", bound=Pretrained[Any])

VALIDATION_EXAMPLES = 3_000
"""For early stopping, which scores them often."""
CHUNK_TRIPS = 16_384
_BATCH_TOKENS = 4_096
_PRETRAINING_STEPS = 3
"""For each step that `steps` asks for."""
_LEAST_SHARE = 0.05
"""Of the budget, for each stage, even if preparing the examples has used up the rest."""
_HEAD_FILE, _FOLDER = "head.safetensors", "trajcogn"


class Fitting:
    """One fit's trips, options and clock."""

    def __init__(self, training: TrainingData[Any, Any], config: TrajCognConfig) -> None:
        self.training, self.config, self.start = training, config, time.monotonic()
        self.steps = {"pretraining_steps": 0, "steps": 0}
        self.is_pretrained = False
        self.carried_over: list[str] = []
        """The encoders that started from those of `init`."""

    def pretrain(self, kind: type[P], share: float, trips: Dataset | None = None) -> P:
        """An encoder, in this share of the budget. By default from the trips that tasks share."""
        config, training, steps = self.config, self.training, self.config.pretraining_steps
        if "pretraining" in config.without:
            steps = 0
        elif steps is None and config.steps:
            steps = _PRETRAINING_STEPS * config.steps
        is_local = trips is None
        if trips is None:
            trips = training.train if training.common is None or steps == 0 else training.common()
        initial = None if config.init is None else kind.load(_read_initial(config.init)[0])
        if initial is not None:
            self.carried_over.append(kind.name)
        elif config.init is not None:
            log.warning(
                "%s has no encoder of %s, so this one starts afresh.", config.init, kind.name
            )
        rule = StoppingRule(time.monotonic(), share * config.budget_s, steps)
        run = Run("Pretraining trajcogn", COMPACT_PARAMS[kind.name], rule, training.seed, (), ())
        model = kind.pretrain(trips, is_local, run, initial)
        self.steps["pretraining_steps"] = max(self.steps["pretraining_steps"], model.steps)
        self.is_pretrained |= bool(model.steps) or initial is not None
        return model

    def train(
        self,
        name: str,
        network: nn.Module,
        train: Loss,
        validation: Loss,
        share: float = 1.0,
        is_tuning: bool = False,
    ) -> None:
        """With the settings of this name, in this share of what is left of the budget."""
        training, now = self.training, time.monotonic()
        budget_s = self.config.budget_s
        own_s = max(share * (self.start + budget_s - now), _LEAST_SHARE * budget_s)
        rule = StoppingRule(now, own_s, self.config.steps)
        inputs = [*fingerprint(training.train), *fingerprint(training.validation)]
        inputs += [
            np.frombuffer(labels.to_frame().write_csv().encode(), np.uint8)
            for labels in training.task.label_columns(training.train)
        ]
        identity, is_tuning = (training.task.name, name), is_tuning and self.is_pretrained
        run = Run(
            "Training trajcogn",
            COMPACT_PARAMS[name],
            rule,
            training.seed,
            identity,
            inputs,
            is_tuning,
        )
        steps = run.train(network, train, validation)
        self.steps["steps"] = (
            self.steps["steps"] or steps
        )  # of the first stage, which is the main one

    def validation(self, most: int = VALIDATION_EXAMPLES) -> Dataset:
        held = self.training.validation
        return held.take(np.arange(0, len(held), len(held) // most + 1))


def _read_initial(path: PathLike) -> tuple[Path, dict[str, Any]]:
    """The folder of a model's encoders, and what a model that starts from them records of it."""
    with reading_manifest(path, MODEL_FORMAT) as (folder, manifest):
        if not (folder / _FOLDER).is_dir() or (folder / _FOLDER / PROMPTED_WEIGHTS).exists():
            raise ModelError(
                f'`init=` takes a model fitted with `engine="trajcogn"` and its default preset, '
                f"and {folder} is not one."
            )
        return folder / _FOLDER, {
            "model": folder.resolve().name,  # not the path, which may name its user
            "manifest_sha256": file_digest(folder / MANIFEST),
            **{key: manifest[key] for key in ("task", "trips", "inputs", "map_fingerprint")},
            "init": manifest["settings"][_FOLDER].get("init"),
        }


class CompactEstimator(Estimator[Q, A]):
    """A subclass for each task pretrains the encoders that it needs, and trains its own head."""

    local: ClassVar[bool] = True
    fixes: FixModel
    routes: RouteModel

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.facts: dict[str, Any] = {}
        self.head: Any = nn.Module()

    @abstractmethod
    def learn(self, fitting: Fitting) -> None:
        """Set the encoders, the head, and what else predicting needs in `arrays` and `facts`."""

    def new_head(self) -> nn.Module:
        """Untrained, from the encoders and `facts`."""
        return nn.Module()

    @classmethod
    def fit(cls, training: TrainingData[Q, A], config: TrajCognConfig) -> Self:
        join_process_group()
        initial = None if config.init is None else _read_initial(config.init)[1]
        model, fitting = cls(), Fitting(training, config)
        with capped_threads():
            model.learn(fitting)
        first, steps = fitting.steps.values()
        batch = COMPACT_PARAMS["fixes"].batch
        model.facts |= {
            "steps": fitting.steps,
            "warning": undertrained(first + steps, batch, len(training.train)),
        }
        if initial is not None:
            model.facts["init"] = initial | {"encoders": fitting.carried_over}
            if not model._encoders():
                log.warning("`init=` is not used: %s has no encoder.", training.task.name)
        log.info("Pretrained for %d steps and trained for %d.", first, steps)
        return model

    def mean_states(self, runs: FixSequences) -> Floats:
        """For each trip, over all its fixes."""
        return runs.trip_means(infer(runs, lambda rows: self.fixes.network.pooled(runs, rows)))

    def _encoders(self) -> list[Pretrained[Any]]:
        return [
            getattr(self, name) for name in (FixModel.name, RouteModel.name) if hasattr(self, name)
        ]

    def save(self, folder: Path) -> None:
        save_state(folder, self.arrays, self.facts)
        (folder / _HEAD_FILE).write_bytes(save(weights_of(self.head)))
        for encoder in self._encoders():
            encoder.save(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        model = cls()
        model.arrays, model.facts = load_state(folder)
        for kind in (FixModel, RouteModel):
            if (encoder := kind.load(folder)) is not None:
                setattr(model, kind.name, encoder)
        model.head = seeded(model.new_head, 0)
        model.head.load_state_dict(load_file(folder / _HEAD_FILE))
        return model

    def caveat(self) -> str:
        return str(self.facts["warning"])

    def settings(self) -> dict[str, Any]:
        encoders = {one.name: asdict(one.params) for one in self._encoders()}
        source = {"init": self.facts["init"]} if "init" in self.facts else {}
        return {"preset": COMPACT, **encoders, **self.facts["steps"], **source}


@torch.no_grad()
def infer(examples: Examples, answer: Callable[[Ints], Tensor]) -> Floats:
    """A row of `answer` for each of one or more examples, run in batches of a like length."""
    order = np.argsort(examples.counts, kind="stable")
    spans = batches(offsets_from(examples.counts[order]), _BATCH_TOKENS)
    with capped_threads():
        found = [answer(order[first:end]).float().cpu().numpy() for first, end in spans]
    return np.concatenate(found)[np.argsort(order)]


def in_chunks(sizes: Ints, columns: int, answer: Callable[[Ints], Array]) -> Array:
    """[questions, columns], from runs of questions whose sizes add up to a bounded number."""
    if len(sizes) == 1:  # a progress bar would slow a server's reply
        return answer(np.arange(1))
    found = [np.empty((0, columns), np.float32)]
    with progress("Running trajcogn", len(sizes)) as advance:
        for first, end in batches(offsets_from(sizes), 16 * CHUNK_TRIPS) if len(sizes) else ():
            found.append(answer(np.arange(first, end)))
            advance(end - first)
    return np.concatenate(found)
