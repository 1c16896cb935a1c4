"""An evaluation from start to end: choose the test trips, fit, and score."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from waylore._core.arrays import Bools, Ints
from waylore._core.display import by_kind, log, progress
from waylore._core.memory import release_freed_memory
from waylore._core.options import check_count
from waylore._core.threads import limit_jobs
from waylore._io.files import PathLike
from waylore.engines.base import Engine
from waylore.engines.chat import ChatConfig, items_named
from waylore.engines.registry import AUTO, ENGINES
from waylore.errors import InputError, ModelError
from waylore.evaluation.results import Evaluation
from waylore.evaluation.scoring import pooled_scores, score_all
from waylore.model.chat_fitting import fit_chat
from waylore.model.coverage import OUT_OF_AREA, trip_hashes
from waylore.model.files import seen_at_start
from waylore.model.fitting import Fitted, Plan, fit_engines
from waylore.model.model import Model
from waylore.model.pipeline import Pipeline
from waylore.model.splits import Usable, split_trips, usable_trips
from waylore.tasks import Dataset, Task, TrainingData, UnsuitableDataError

_PAID_SAMPLE = 200


@dataclass(frozen=True, eq=False)
class Experiment:
    """What to compare, and on which trips."""

    task: Task[Any, Any]
    plan: Plan
    seed: int
    models: Mapping[str, Pipeline] = field(default_factory=dict)
    """Models that are fitted already, by the name to give their scores."""
    protocol: str | None = None
    """By default all, or the main one if an engine costs money."""
    sample: int | None = None
    """The most test trips. By default all, or `_PAID_SAMPLE` if an engine costs money."""

    def __post_init__(self) -> None:
        names = self.task.protocol_names
        if self.protocol is not None and self.protocol not in names:
            choices = ", ".join(map(repr, names)) if names[0] else "only one"
            raise InputError(
                f"There is no protocol {self.protocol!r}; {self.task.name} has {choices}."
            )
        check_count("sample", self.sample, 1)
        for name, pipeline in self.models.items():
            if pipeline.task.name != self.task.name:
                raise ModelError(
                    f"{name} is a model for {pipeline.task.name}, not for {self.task.name}."
                )

    @property
    def costs_money(self) -> bool:
        loaded = (member.engine for one in self.models.values() for member in one.members)
        return any(engine.costs_money for engine in (*self.plan.engines, *loaded))

    @property
    def protocols(self) -> Sequence[str]:
        if self.protocol is not None:
            return (self.protocol,)
        return self.task.protocol_names[: 1 if self.costs_money else None]


class _Trips(NamedTuple):
    training: TrainingData[Any, Any] | None
    test: Dataset
    test_rows: Ints
    left_out: dict[str, int]


def run_evaluation(
    experiment: Experiment, data: Dataset, test: Dataset | None = None, usable: Usable | None = None
) -> Evaluation:
    """Fit on training trips, choose on validation trips and score on test trips.

    Without `test`, these come from a split of 8:1:1; or if there is nothing to fit, all are tested.
    """
    task, seed, variants = experiment.task, experiment.seed, _chat_variants(experiment.plan)
    for _, config in variants.values():
        config.check_ready()
    for chat in filter(None, (model.chat for model in experiment.models.values())):
        chat.backend.check()
    training, test, test_rows, left_out = _choose_trips(experiment, data, test, usable)
    release_freed_memory()
    fitted: dict[str, Fitted] = {}
    with limit_jobs(data.jobs):
        if training is not None:
            fitted = fit_engines(training, experiment.plan)
            grounds = dict(fitted)
            for name, (engine, config) in variants.items():
                start = time.perf_counter()
                sized = replace(config, test_trips=len(test))
                pipeline = fit_chat(training, engine, sized, grounds)
                fitted[name] = Fitted(pipeline, time.perf_counter() - start)
        for name, pipeline in experiment.models.items():
            fitted[f"{name} (loaded)" if name in fitted else name] = Fitted(pipeline, None)
        baselines = {} if training is None else task.baselines(training)
        scored, scores = in_order(fitted), []
        pools = task.main_pools_others and len(experiment.protocols) > 1
        names = experiment.protocols[1:] if pools else experiment.protocols
        with progress(f"Scoring {task.name}", len(names)) as advance:
            for name in names:
                scores += score_all(task, test, name, baselines, scored, seed)
                advance(1)
        if pools:
            scores = [*pooled_scores(task, scores, seed), *scores]
    if not scores:
        raise UnsuitableDataError(
            f"The test trips give no question for {experiment.protocols[0]!r}."
        )
    trips = {"test": len(test)}
    if training is not None:
        trips = {"train": len(training.train), "validation": len(training.validation)} | trips
    models = {name: Model(result.pipeline, data.map) for name, result in fitted.items()}
    return Evaluation(task, scores, models, trips, left_out, test_rows, test.trips.simulated)


def in_order(fitted: Mapping[str, Fitted]) -> dict[str, Fitted]:
    """The models to score. `auto` comes last, and is left out if there is one engine alone."""
    engines = {name: one for name, one in fitted.items() if name != AUTO}
    return engines | ({AUTO: fitted[AUTO]} if AUTO in fitted and len(engines) > 1 else {})


def export_protocol(
    experiment: Experiment, output: PathLike, data: Dataset, test: Dataset | None = None
) -> list[Path]:
    """Write what `run_evaluation` would ask of its chat engine as OpenAI Batch files."""
    (engine, config), *others = _chat_variants(experiment.plan).values()
    if others:
        raise InputError("Only evaluate takes more than one `llm=`.")
    config = replace(config, exports=True)
    config.check_ready()
    training, test, _, _ = _choose_trips(experiment, data, test, None)
    assert training is not None
    chat = fit_chat(training, engine, config, {}).chat
    assert chat is not None
    protocol = experiment.task.protocol(test, experiment.seed, experiment.protocols[0])
    return chat.export(
        protocol.questions, items_named(test.trips.ids.gather(protocol.rows)), output
    )


def _chat_variants(plan: Plan) -> dict[str, tuple[Engine, ChatConfig]]:
    """Each chat engine with each of its `llm`, by the name to give its scores."""
    found = {}
    for engine in plan.engines:
        if isinstance(config := plan.configs[engine.name], ChatConfig):
            if config.ground is not None and config.ground not in list(ENGINES):
                raise InputError(
                    "Here `ground=` takes only an engine: a model may have seen the test trips."
                )
            variants = config.variants()
            for llm, one in variants.items():
                found[engine.name if len(variants) == 1 else f"{engine.name} {llm}"] = engine, one
    return found


def _choose_trips(
    experiment: Experiment, data: Dataset, test: Dataset | None, usable: Usable | None
) -> _Trips:
    task, plan, seed = experiment.task, experiment.plan, experiment.seed
    if test is None and (plan.auto or plan.engines):
        trips = _Trips(*split_trips(task, data, 0.1, seed, usable))
    else:
        training, left_out = None, dict[str, int]()
        if test is not None:
            training, _, _, left_out = split_trips(task, data, 0.0, seed, usable)
        whole = data if test is None else test
        rows, unusable = usable_trips(task, whole, 1)
        left_out = dict(Counter(left_out) + Counter(unusable))
        trips = _Trips(training, whole.take(rows), rows, left_out)
        if test is not None:
            repeated = np.isin(trip_hashes(trips.test.trips), trip_hashes(data.trips))
            trips = _without(trips, repeated, "test trips also among the training trips")
    for config in plan.configs.values():
        if len(earlier := seen_at_start(config)):
            seen = np.isin(trip_hashes(trips.test.trips), earlier)
            trips = _without(trips, seen, "test trips that the starting model was fitted on")
    for name, pipeline in experiment.models.items():
        trips = _fair_to(trips, name, pipeline)
    most = experiment.sample or (_PAID_SAMPLE if experiment.costs_money else len(trips.test))
    beyond = np.zeros(len(trips.test), bool)
    beyond[np.random.default_rng(seed).permutation(len(beyond))[most:]] = True
    return _without(trips, beyond, "test trips beyond the sample")


def _fair_to(trips: _Trips, name: str, pipeline: Pipeline) -> _Trips:
    """Without the test trips that a loaded model was fitted on, or would not answer."""
    if pipeline.seen is not None:
        seen = np.isin(trip_hashes(trips.test.trips), pipeline.seen)
        trips = _without(trips, seen, "test trips that a model was fitted on")
    elif pipeline.record:
        log.warning(
            "%s does not record its trips. Test it only on trips that it has not seen.", name
        )
    if (coverage := pipeline.coverage) is not None:
        coverage.check(trips.test)
        trips = _without(trips, coverage.out_of_area(trips.test), OUT_OF_AREA)
    return trips


def _without(trips: _Trips, dropped: Bools, reason: str) -> _Trips:
    if not dropped.any():
        return trips
    left_out = dict(Counter(trips.left_out) + Counter({reason: int(dropped.sum())}))
    if dropped.all():
        raise UnsuitableDataError(
            f"No trip is left to test. Left out: {by_kind(left_out.items())}."
        )
    kept = np.flatnonzero(~dropped)
    return _Trips(trips.training, trips.test.take(kept), trips.test_rows[kept], left_out)
