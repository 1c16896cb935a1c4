"""Fitting engines on a history, and the choice that `auto` makes among them."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore.analysis.model import Member, Model
from waylore.analysis.place import Place
from waylore.analysis.scoring import in_words, prepare
from waylore.engines import ASKING_ENGINE, ENGINE_TASKS, Effort, check_engine, find_predictor
from waylore.errors import InputError, UnavailableError
from waylore.progress import log
from waylore.tasks import Dataset, History, Task
from waylore.threads import at_most

_LEAST_NEURAL_S = 10.0
_SLOWLY_JUDGED = 1_000
"""Validation trips for all engines when one is the paper's, at a few dozen trips a second."""
_BLENDS = (0.25, 0.5, 0.75)


class Fitted(NamedTuple):
    """A model, the time it took, and its predictions for the validation questions."""

    model: Model
    seconds: float
    validation: pl.DataFrame


def fit_model(task: Task[Any, Any], data: Dataset, engine: str, effort: Effort, seed: int) -> Model:
    """Fit on all usable trips but a validation share."""
    check_engines([engine], task.name)
    history, _, _, left_out = prepare(task, data, 0.0, seed)
    if left_out:
        log.warning("Left out of the fit: %s.", in_words(left_out))
    with at_most(data.jobs):
        return fit_engines(history, [engine], effort)[engine].model


def check_engines(engines: Sequence[str], task: str) -> None:
    """Refuse a wrong name before any long work."""
    if not engines:
        raise InputError("Name at least one engine.")
    for engine in engines:
        check_engine("classic" if engine == "auto" else engine, task)


def fit_engines(
    history: History[Any, Any], engines: Sequence[str], effort: Effort
) -> dict[str, Fitted]:
    """Fit each engine that learns. `auto` adds those that it can use, and its choice among them."""
    task, fitted = history.task, {}
    record, judged = record_of(history), history
    if effort.preset == "paper" and len(history.validation) > _SLOWLY_JUDGED:
        some = np.linspace(0, len(history.validation) - 1, _SLOWLY_JUDGED, dtype=int)
        judged = replace(history, validation=history.validation.take(some))
    for engine in (name for name in ENGINE_TASKS if name != ASKING_ENGINE):
        optional = engine not in engines
        if optional and not ("auto" in engines and _worth_trying(engine, task.name, effort)):
            continue
        start = time.perf_counter()
        try:
            predictor_class = find_predictor(engine, task.name)
            log.info("Fitting %s by %s on %s trips.", task.name, engine, f"{len(history.train):,}")
            member = Member(engine, predictor_class.fit(history, effort))
        except UnavailableError as error:
            if not optional:
                raise
            log.warning("Going on without %s. %s", engine, error)
            continue
        seconds = time.perf_counter() - start
        place = Place.of(history.train) if task.needs_map or predictor_class.local else None
        model = Model(task, (member,), place, record, history.train.map)
        fitted[engine] = _scored(
            judged, model, seconds, model.answer(judged.validation_exam.questions)
        )
    if "auto" in engines:
        fitted["auto"] = _choose(judged, list(fitted.values()))
    return fitted


def _worth_trying(engine: str, task: str, effort: Effort) -> bool:
    if engine == "classic" or task not in ENGINE_TASKS[engine]:
        return engine == "classic"
    if effort.steps is None and effort.budget_s < _LEAST_NEURAL_S:
        log.info(
            "Going on without %s, which needs a budget of %.0f s or more.", engine, _LEAST_NEURAL_S
        )
        return False
    return True


def _scored(
    history: History[Any, Any], model: Model, seconds: float, predictions: pl.DataFrame
) -> Fitted:
    scores = history.task.metrics(history.task.mark(history.validation_exam, predictions))
    return Fitted(replace(model, record=model.record | {"scores": scores}), seconds, predictions)


def _choose(history: History[Any, Any], fitted: list[Fitted]) -> Fitted:
    """The best on validation data of each engine and some blends; `classic` wins a tie."""
    task, options = history.task, list(fitted)
    for other in fitted[1:]:
        for weight in _BLENDS:
            blend = task.blend(fitted[0].validation, other.validation, weight)
            if blend is not None:
                first, second = fitted[0].model.members[0], other.model.members[0]
                members = (first._replace(weight=1 - weight), second._replace(weight=weight))
                options.append(_scored(history, replace(other.model, members=members), 0, blend))
    sign = -1 if task.higher_is_better else 1
    best = min(options, key=lambda option: sign * option.model.record["scores"][task.headline])
    return best._replace(seconds=sum(option.seconds for option in fitted))


def record_of(history: History[Any, Any]) -> dict[str, Any]:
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
