"""Fitting an engine that asks a chat model, and joining it with its ground."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from waylore._core.display import by_kind, log
from waylore._core.threads import limit_jobs
from waylore._io.files import PathLike, as_path
from waylore.engines.base import Config, Engine
from waylore.engines.chat import ChatConfig, ChatEstimator
from waylore.engines.registry import AUTO, ENGINES, engine_for
from waylore.errors import InputError
from waylore.model.coverage import trip_hashes
from waylore.model.files import ROUNDS, read_pipeline, unfitted_pipeline
from waylore.model.fitting import Fitted, Plan, described, fit_engines
from waylore.model.grounding import Cascade, Grounded, GroundedConfig, wrap
from waylore.model.model import Model
from waylore.model.pipeline import Member, Pipeline
from waylore.model.splits import split_trips, usable_trips
from waylore.tasks import Dataset, Task, TrainingData, UnsuitableDataError


def fit_chat_alone(
    task: Task[Any, Any], data: Dataset, engine: Engine, config: ChatConfig, seed: int
) -> Pipeline:
    """Fit on all usable trips. A validation share is set apart only if a ground is fitted too."""
    usable = usable_trips(task, data, ChatEstimator.fewest_trips)
    if usable.left_out:
        log.warning("Left out of the fit: %s.", by_kind(usable.left_out.items()))
    with limit_jobs(data.jobs):
        training = TrainingData(task, data.take(usable.rows), data.take(usable.rows[:0]), seed)
        ground = _ground_of(task, engine, config)
        if isinstance(ground, Engine):
            training = split_trips(task, data, 0.0, seed).training
        elif ground is not None and ground.seen is not None and config.calibrate:
            is_new = ~np.isin(trip_hashes(training.train.trips), ground.seen)
            log.info("%s trips are new to the ground, and so of use.", f"{is_new.sum():,}")
            training = replace(training, train=training.train.take(np.flatnonzero(is_new)))
        return fit_chat(training, engine, config, {})


def export_fitting(
    task: Task[Any, Any], data: Dataset, plan: Plan, seed: int, output: PathLike
) -> list[Path]:
    """Write what `fit_chat_alone` would ask as OpenAI Batch files."""
    config = replace(cast(ChatConfig, plan.configs[plan.engines[0].name]), exports=True)
    config.check_ready()
    chat = cast(ChatEstimator, fit_chat_alone(task, data, plan.engines[0], config, seed).chat)
    return chat.export(None, [], output)


def fit_chat(
    training: TrainingData[Any, Any], engine: Engine, config: ChatConfig, fitted: dict[str, Fitted]
) -> Pipeline:
    """Fit a chat engine. An engine that grounds it is fitted too, unless it is among `fitted`."""
    task, ground = training.task, _ground_of(training.task, engine, config)
    kind = cast(type[ChatEstimator], engine.estimator(task))
    if isinstance(ground, Engine):
        if ground.name not in fitted:
            fitted |= fit_engines(training, Plan([ground], False, {ground.name: ground.config()}))
        ground = fitted[ground.name].pipeline
        if config.refines and len(training.validation) < kind.fewest_trips:
            raise UnsuitableDataError(
                f"Refining a grounded prompt needs {kind.fewest_trips} trips that the ground has "
                f"not learnt from, a tenth of all, and there are {len(training.validation)}."
            )
    if ground is None:
        inner = kind.fit(training, config)
    else:
        inner = Grounded.fit(training, GroundedConfig(kind, config, ground)).inner
    pipeline = Pipeline(task, ())
    if (done := inner.refinement) is not None:
        pipeline = described(replace(training, train=done.train, validation=done.validation))
        notes = {ROUNDS: json.dumps(done.rounds, indent=1, ensure_ascii=False)}
        pipeline = replace(pipeline, record=pipeline.record | {"scores": done.scores}, notes=notes)
        if ground is not None:  # it has learnt from trips too, and the history holds the rest
            seen = (pipeline.seen, ground.seen, trip_hashes(training.train.trips))
            known = np.concatenate([hashes for hashes in seen if hashes is not None])
            record = pipeline.record | {"training": ground.record.get("training", {})}
            learnt = max(len(done.train), ground.record.get("trips", {}).get("train", 0))
            record["trips"] = record["trips"] | {"train": learnt}
            pipeline = replace(pipeline, record=record, seen=np.unique(known))
    return _with_chat(pipeline, engine, inner, ground, config.cascade)


def configured(pipeline: Pipeline, configs: Mapping[str, Config]) -> Pipeline:
    """A loaded or unfitted model, with the options that it was given for predicting."""
    engine, estimator, _ = pipeline.members[0]
    config, task = configs[engine.name], pipeline.task
    if not isinstance(config, ChatConfig):
        members = (
            one._replace(estimator=one.estimator.configured(configs[one.engine.name]))
            for one in pipeline.members
        )
        return replace(pipeline, members=tuple(members))
    ground, cascade = _ground_of(task, engine, config), config.cascade
    if isinstance(estimator, Cascade) and cascade is None:
        cascade = estimator.threshold
    if isinstance(estimator, Grounded):
        ground = estimator.ground if config.ground is None else ground
        estimator = estimator.inner
    if isinstance(ground, Engine):
        ground = unfitted_pipeline(task, ground)
    inner = cast(ChatEstimator, estimator.configured(config))
    return _with_chat(pipeline, engine, inner, ground, cascade)


def _with_chat(
    pipeline: Pipeline,
    engine: Engine,
    inner: ChatEstimator,
    ground: Pipeline | None,
    cascade: float | None,
) -> Pipeline:
    """A prompt holds anywhere, so the model belongs to a place only if its ground does."""
    members = (Member(engine, wrap(inner, engine.name, ground, cascade)),)
    return replace(pipeline, members=members, coverage=None if ground is None else ground.coverage)


def _ground_of(
    task: Task[Any, Any], engine: Engine, config: ChatConfig
) -> Engine | Pipeline | None:
    """What `ground` names: an engine, a model or its folder. A cascade needs one."""
    ground = config.ground
    if config.cascade is not None and task.cascade_column is None:
        raise InputError(f"`cascade=` does not apply to {task.name}.")
    if ground is None:
        return None if config.cascade is None else engine_for(task, AUTO)
    if not cast(type[ChatEstimator], engine.estimator(task)).uses_hints():
        raise InputError(f"`ground=` does not apply to {task.name}.")
    if isinstance(ground, str) and ground in ENGINES and ENGINES[ground].joins_auto:
        return engine_for(task, ground)
    found = (
        ground.pipeline if isinstance(ground, Model) else read_pipeline(as_path(ground, "ground"))
    )
    if found.task.name != task.name or found.chat is not None:
        raise InputError(f"`ground=` takes classic, or a model for {task.name} by another engine.")
    return found
