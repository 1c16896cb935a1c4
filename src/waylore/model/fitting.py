"""Fitting engines on training data, and the choice that `auto` makes among them."""

import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import polars as pl

from waylore._core import processes
from waylore._core.arrays import Ints
from waylore._core.display import by_kind, log
from waylore._core.threads import limit_jobs
from waylore.engines.base import Config, Engine, Estimator
from waylore.engines.chat import ChatConfig
from waylore.engines.common.checkpoints import checkpoints_held
from waylore.engines.registry import AUTO, ENGINES
from waylore.errors import ModelError, UnavailableError
from waylore.model.blending import Blend, EarlyStopping, Validated, merit, validation_scores
from waylore.model.coverage import Coverage, trip_hashes
from waylore.model.files import seen_at_start
from waylore.model.pipeline import Member, Pipeline
from waylore.model.splits import split_trips, usable_trips
from waylore.tasks import Dataset, Task, TrainingData


class Plan(NamedTuple):
    """What to fit."""

    engines: Sequence[Engine]
    """Those that the user named."""
    auto: bool
    configs: Mapping[str, Config]
    """By name, for those and for the engines that join `auto`."""

    def declines(self, engine: Engine, task: Task[Any, Any], trips: int) -> str | None:
        """Why `auto` goes on without an engine; one that the user named never declines."""
        if engine in self.engines:
            return None
        return engine.declines(self.configs[engine.name], task.kind, trips)


class Fitted(NamedTuple):
    """A model, the time that fitting it took, and its predictions for the validation questions."""

    pipeline: Pipeline
    seconds: float | None
    validation: pl.DataFrame | None = None


def fit_one(task: Task[Any, Any], data: Dataset, plan: Plan, seed: int) -> Pipeline:
    """Fit one engine, or `auto`, on all usable trips but a validation share."""
    usable = usable_trips(task, data)
    if usable.left_out:
        log.warning("Left out of the fit: %s.", by_kind(usable.left_out.items()))
    with limit_jobs(data.jobs):
        training = split_trips(task, data, 0.0, seed, usable).training
        return fit_engines(training, plan)[AUTO if plan.auto else plan.engines[0].name].pipeline


@checkpoints_held()
def fit_engines(training: TrainingData[Any, Any], plan: Plan) -> dict[str, Fitted]:
    """Fit each engine but the chat engines. `auto` adds those that it can use, and its choice."""
    task, engines = training.task, _candidates(training.task, len(training.train), plan)
    scored_on = _with_validation_limit(training, engines, plan)
    ids = scored_on.validation.trips.ids
    local = {one.name: task.needs_map or one.estimator(task).local for one in engines}
    coverage = Coverage.of(training.train) if any(local.values()) else None
    blank = described(training) if engines else None
    is_replica = processes.rank() > 0 and any(engine.is_neural for engine in engines)
    fitted: dict[str, Fitted] = {}
    for engine in engines:
        log.info(
            "Fitting %s by %s on %s trips.", task.name, engine.name, f"{len(training.train):,}"
        )
        start, named, given = time.perf_counter(), engine in plan.engines, training
        if not named and fitted:
            name, reference = next(iter(fitted.items()))
            stopping = EarlyStopping(scored_on, cast(pl.DataFrame, reference.validation), name)
            given = replace(training, keep_training=stopping.keep_training)
        with _skipped_if_unavailable(engine, named):
            estimator = engine.estimator(task).fit(given, plan.configs[engine.name])
            if not isinstance(estimator, Estimator):
                raise ModelError(f"{engine.name}'s `fit` must return the fitted estimator.")
            seconds = time.perf_counter() - start
            if caveat := estimator.caveat():
                log.warning("This %s model is %s.", engine.name, caveat)
            blank = cast(Pipeline, blank)
            pipeline = replace(
                blank,
                seen=np.union1d(cast(Ints, blank.seen), seen_at_start(plan.configs[engine.name])),
                members=(Member(engine, estimator),),
                coverage=coverage if local[engine.name] else None,
                is_replica=is_replica,
            )
            validation = scored_on.validation_set
            answers = pipeline.answer(validation.questions, ids.gather(validation.rows))
            fitted[engine.name] = _scored(scored_on, pipeline, seconds, answers)
    if plan.auto:
        joining = [one for one in fitted.values() if one.pipeline.members[0].engine.joins_auto]
        fitted[AUTO] = _choose(scored_on, joining)
    return fitted


def _candidates(task: Task[Any, Any], trips: int, plan: Plan) -> list[Engine]:
    """The engines that join `auto` come first, in order: the first is the others' reference."""
    joining = []
    for engine in ENGINES.values():
        if engine.joins_auto and engine in plan.engines:
            joining.append(engine)
        elif engine.joins_auto and plan.auto and engine.answers(task):
            if reason := plan.declines(engine, task, trips):
                log.info("Going on without %s, which %s.", engine.name, reason)
                continue
            with _skipped_if_unavailable(engine, named=False):
                engine.estimator(task)
                joining.append(engine)
    others = (one for one in plan.engines if not one.joins_auto)
    return [*joining, *(one for one in others if not issubclass(one.config, ChatConfig))]


@contextmanager
def _skipped_if_unavailable(engine: Engine, named: bool) -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        if named:
            raise
        log.warning("Going on without %s. %s", engine.name, error)


def _with_validation_limit(
    training: TrainingData[Any, Any], engines: list[Engine], plan: Plan
) -> TrainingData[Any, Any]:
    """With the same validation trips for all engines, as many as the slowest can score."""
    task, size = training.task, len(training.validation)
    limits = (one.estimator(task).validation_limit(plan.configs[one.name]) for one in engines)
    if (most := min(filter(None, limits), default=size)) >= size:
        return training
    some = np.linspace(0, size - 1, most, dtype=int)
    return replace(training, validation=training.validation.take(some))


def _scored(
    training: TrainingData[Any, Any], pipeline: Pipeline, seconds: float, answers: pl.DataFrame
) -> Fitted:
    record = pipeline.record | {"scores": validation_scores(training, answers)}
    return Fitted(replace(pipeline, record=record), seconds, answers)


def _choose(training: TrainingData[Any, Any], fitted: list[Fitted]) -> Fitted:
    """The best on validation data of each engine and its blend with the first, which wins a tie."""
    choices = list(fitted)
    first, *others = (
        Validated(one.pipeline.estimator, cast(pl.DataFrame, one.validation)) for one in fitted
    )
    for other, result in zip(others, fitted[1:], strict=True):
        blend = Blend.fit(training, (first, other))
        if blend.weight:
            members = (
                fitted[0].pipeline.members[0]._replace(weight=1 - blend.weight),
                result.pipeline.members[0]._replace(weight=blend.weight),
            )
            mixed = blend.mix(first.predictions, other.predictions)
            choices.append(_scored(training, replace(result.pipeline, members=members), 0, mixed))
    best = max(choices, key=lambda one: merit(training.task, one.pipeline.record["scores"]))
    return best._replace(seconds=sum(one.seconds or 0 for one in fitted))


def described(training: TrainingData[Any, Any]) -> Pipeline:
    """A pipeline with no members yet, and what a manifest says of the trips."""
    shares, city = {"train": training.train, "validation": training.validation}, training.train.map
    record = {
        "seed": training.seed,
        "inputs": {name: _input_hash(training.task, data) for name, data in shares.items()},
        "map_fingerprint": None if city is None else city.fingerprint,
        "simulated": training.train.trips.simulated,
        "training": training.task.training_facts(training.train),
        "trips": {name: len(data) for name, data in shares.items()},
    }
    seen = np.unique(np.concatenate([trip_hashes(data.trips) for data in shares.values()]))
    return Pipeline(training.task, (), record=record, seen=seen)


def _input_hash(task: Task[Any, Any], data: Dataset) -> str:
    digest, trips = hashlib.sha256(), data.trips
    for column in (trips.offsets, trips.lon, trips.lat, trips.time):
        digest.update(np.ascontiguousarray(column).data)
    for labels in task.label_columns(data):
        digest.update(labels.to_frame("label").write_csv().encode())
    return digest.hexdigest()
