"""Fitting engines on a history, and the choice that `auto` makes among them."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from waylore._core import processes
from waylore._core.display import log
from waylore._core.threads import limit_jobs
from waylore._io.files import PathLike
from waylore.analysis.model import Member, Model
from waylore.analysis.place import Place
from waylore.analysis.scoring import in_words, prepare
from waylore.analysis.trial import Trial, blends, merit
from waylore.engines import ASKING_ENGINE, ENGINE_TASKS, Estimator, check_engine, find_predictor
from waylore.engines.common.checkpoints import checkpoints_held
from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.errors import InputError, UnavailableError
from waylore.tasks import Dataset, Task, TrainingData

_Kind: TypeAlias = type[Estimator[Any, Any]]

_LEAST_NEURAL_S = 10.0


class _Replica(Model):
    """What a launcher's other processes hold of a model that they trained together."""

    def save(self, path: PathLike) -> None:
        """The main process writes it."""


class Fitted(NamedTuple):
    """A model, the time it took, and its predictions for the validation questions."""

    model: Model
    seconds: float
    validation: pl.DataFrame


def fit_model(
    task: Task[Any, Any], data: Dataset, engine: str, effort: TrajCognConfig, seed: int
) -> Model:
    """Fit on all usable trips but a validation share."""
    check_engines([engine], task.name)
    history, _, _, left_out = prepare(task, data, 0.0, seed)
    if left_out:
        log.warning("Left out of the fit: %s.", in_words(left_out))
    with limit_jobs(data.jobs):
        return fit_engines(history, [engine], effort)[engine].model


def check_engines(engines: Sequence[str], task: str) -> None:
    """Refuse a wrong name before any long work."""
    if not engines:
        raise InputError("Name at least one engine.")
    for engine in engines:
        check_engine("classic" if engine == "auto" else engine, task)


@checkpoints_held()
def fit_engines(
    history: TrainingData[Any, Any], engines: Sequence[str], effort: TrajCognConfig
) -> dict[str, Fitted]:
    """Fit each engine that learns. `auto` adds those that it can use, and its choice among them."""
    task, kinds = history.task, _kinds(history.task.name, engines, effort)
    judged, record = _judged(history, list(kinds.values()), effort), record_of(history)
    local = any(kind.local for kind in kinds.values())
    place = Place.of(history.train) if task.needs_map or local else None
    holder = _Replica if processes.rank() and "trajcogn" in kinds else Model
    fitted: dict[str, Fitted] = {}
    for engine, kind in kinds.items():
        log.info("Fitting %s by %s on %s trips.", task.name, engine, f"{len(history.train):,}")
        start, named = time.perf_counter(), engine in engines
        with _unless_unavailable(engine, named):
            if engine != "classic" and not named:
                trial = Trial(judged, fitted["classic"].validation)
                member = Member(
                    engine, kind.fit(replace(history, keep_training=trial.promising), effort)
                )
            else:
                member = Member(engine, kind.fit(history, effort))
            seconds, own_place = time.perf_counter() - start, task.needs_map or kind.local
            model = holder(task, (member,), place if own_place else None, record, history.train.map)
            answers = model.answer(judged.validation_set.questions)
            fitted[engine] = _scored(judged, model, seconds, answers)
    if "auto" in engines:
        fitted["auto"] = _choose(judged, list(fitted.values()))
    return fitted


def _kinds(task: str, engines: Sequence[str], effort: TrajCognConfig) -> dict[str, _Kind]:
    kinds = {}
    for engine in (name for name in ENGINE_TASKS if name != ASKING_ENGINE):
        if engine in engines or ("auto" in engines and _worth_trying(engine, task, effort)):
            with _unless_unavailable(engine, engine in engines):
                kinds[engine] = find_predictor(engine, task)
    return kinds


@contextmanager
def _unless_unavailable(engine: str, named: bool) -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        if named:
            raise
        log.warning("Going on without %s. %s", engine, error)


def _judged(
    history: TrainingData[Any, Any], kinds: list[_Kind], effort: TrajCognConfig
) -> TrainingData[Any, Any]:
    """With the same validation trips for all engines, as many as the slowest can score."""
    limits = (kind.validation_limit(effort) for kind in kinds)
    size = len(history.validation)
    if (most := min(filter(None, limits), default=size)) >= size:
        return history
    some = np.linspace(0, size - 1, most, dtype=int)
    return replace(history, validation=history.validation.take(some))


def _worth_trying(engine: str, task: str, effort: TrajCognConfig) -> bool:
    if engine == "classic" or task not in ENGINE_TASKS[engine]:
        return engine == "classic"
    if effort.steps is None and effort.budget_s < _LEAST_NEURAL_S:
        log.info(
            "Going on without %s, which needs a budget of %.0f s or more.", engine, _LEAST_NEURAL_S
        )
        return False
    return True


def _scored(
    history: TrainingData[Any, Any], model: Model, seconds: float, predictions: pl.DataFrame
) -> Fitted:
    scores = history.task.metrics(history.task.errors(history.validation_set, predictions))
    return Fitted(replace(model, record=model.record | {"scores": scores}), seconds, predictions)


def _choose(history: TrainingData[Any, Any], fitted: list[Fitted]) -> Fitted:
    """The best on validation data of each engine and some blends; `classic` wins a tie."""
    task, options = history.task, list(fitted)
    for other in fitted[1:]:
        first, second = fitted[0].model.members[0], other.model.members[0]
        for weight, blend in blends(task, fitted[0].validation, other.validation).items():
            members = (first._replace(weight=1 - weight), second._replace(weight=weight))
            options.append(_scored(history, replace(other.model, members=members), 0, blend))
    best = max(options, key=lambda option: merit(task, option.model.record["scores"]))
    return best._replace(seconds=sum(option.seconds for option in fitted))


def record_of(history: TrainingData[Any, Any]) -> dict[str, Any]:
    """What a manifest says about the trips that a model was made from."""
    shares, city = {"train": history.train, "validation": history.validation}, history.train.map
    return {
        "seed": history.seed,
        "inputs": {name: _digest(data) for name, data in shares.items()},
        "map_fingerprint": None if city is None else city.fingerprint,
        "simulated": history.train.trips.simulated,
        "trips": {name: len(data) for name, data in shares.items()},
    }


def _digest(data: Dataset) -> str:
    digest, trips = hashlib.sha256(), data.trips
    for column in (trips.offsets, trips.lon, trips.lat, trips.time):
        digest.update(np.ascontiguousarray(column).data)
    return digest.hexdigest()
