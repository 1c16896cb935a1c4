"""The calls that `import waylore` offers, beside the two readers.

Wherever they take `trips`, it may be matched trips, trips, or anything that `read_trips` takes; and
`city` may be a `City` or the path of a map, which is then read around the trips.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from waylore._core.options import check_count, listed
from waylore._io.files import PathLike, as_path, check_folder
from waylore.batch.partitions import Written
from waylore.city import City, Profile
from waylore.engines.base import Engine
from waylore.engines.chat import ChatConfig
from waylore.engines.registry import (
    AUTO,
    ENGINES,
    engine_for,
    engine_of,
    find_engine,
    make_configs,
    options_of,
)
from waylore.errors import InputError
from waylore.evaluation.results import Evaluation
from waylore.evaluation.run import Experiment, export_protocol, run_evaluation
from waylore.matching import MatchedTrips
from waylore.model.chat_fitting import configured, export_fitting, fit_chat_alone
from waylore.model.files import read_pipeline, unfitted_pipeline
from waylore.model.fitting import Plan, fit_one
from waylore.model.inputs import as_dataset, as_trips
from waylore.model.model import Model
from waylore.model.pipeline import Pipeline
from waylore.model.splits import check_seed
from waylore.tasks import Dataset, Task, find_task
from waylore.workflows.analyze import Analysis, run_analysis
from waylore.workflows.matches import route_learner, save_matches
from waylore.workflows.review import sample_review


def match(
    trips: object,
    city: City | PathLike,
    *,
    model: Model | PathLike | None = None,
    jobs: int | None = None,
) -> MatchedTrips:
    """Put trips on roads, with `jobs` threads (by default, one for each core).

    `model` is a recovery model or its folder: its fleet's routes and speeds fill the gaps.
    """
    data, pipeline = _matching_inputs(trips, city, model, jobs)
    return data.matched if pipeline is None else route_learner(pipeline, data).match(data)


def match_to_folder(
    trips: object,
    city: City | PathLike,
    *,
    output: PathLike,
    model: Model | PathLike | None = None,
    cluster: str | None = None,
    jobs: int | None = None,
) -> Written:
    """`match` for any amount of trips: it resumes after a kill, and can use a Dask `cluster`.

    The folder gets `fixes.parquet`, `traversals.parquet` and `routes.parquet`.
    """
    check_folder(output, "matches")
    data, pipeline = _matching_inputs(trips, city, model, jobs)
    return save_matches(data, output, cluster, pipeline)


def _matching_inputs(
    trips: object, city: City | PathLike, model: Model | PathLike | None, jobs: int | None
) -> tuple[Dataset, Pipeline | None]:
    if model is None:
        return as_dataset(trips, city, jobs), None
    pipeline = (
        model.pipeline if isinstance(model, Model) else read_pipeline(as_path(model, "model"))
    )
    profile = "car" if pipeline.coverage is None else pipeline.coverage.profile
    return as_dataset(trips, city, jobs, profile=profile), pipeline


def fit(
    task: PathLike,
    trips: object,
    city: City | PathLike | None = None,
    *,
    engine: object = "auto",
    labels: PathLike | pl.DataFrame | None = None,
    seed: int = 0,
    jobs: int | None = None,
    **options: Any,
) -> Model:
    """Fit a model for a task, holding back a tenth of the trips to choose and calibrate by.

    `engine` is a name or an `Estimator` of your own, and `options` are that engine's. `budget` is
    the wall time for neural training, in seconds or as "90s" or "15m".

    For trajmllm, `task` may be a TOML file, with the true answers in `labels`.
    """
    check_seed(seed)
    found = find_task(task, labels)
    plan = _plan(found, {None: engine}, options, "fit")
    chat = next((one for one in plan.configs.values() if isinstance(one, ChatConfig)), None)
    if chat is not None:
        chat.check_ready()
    data = as_dataset(trips, city, jobs, for_pictures=_draws_map(plan))
    if chat is not None:
        return Model(fit_chat_alone(found, data, plan.engines[0], chat, seed), data.map)
    return Model(fit_one(found, data, plan, seed), data.map)


def export_fit(
    task: PathLike,
    trips: object,
    city: City | PathLike | None = None,
    *,
    output: PathLike,
    labels: PathLike | pl.DataFrame | None = None,
    seed: int = 0,
    jobs: int | None = None,
    **options: Any,
) -> list[Path]:
    """Write what `fit` would ask of trajmllm as OpenAI Batch files, and return them.

    `fit` with the same arguments and `import_replies` then makes the model.
    """
    check_seed(seed)
    found = find_task(task, labels)
    plan = _plan(found, {None: _chat_engine()}, options, "fit")
    data = as_dataset(trips, city, jobs, for_pictures=_draws_map(plan))
    return export_fitting(found, data, plan, seed, output)


def _chat_engine() -> str:
    return next(name for name, one in ENGINES.items() if issubclass(one.config, ChatConfig))


def load(path: PathLike, **options: Any) -> Model:
    """Read a model that `Model.save`, `waylore fit` or `analyze` wrote.

    The options are for trajmllm, whose models do not say which `llm` to ask, or where.
    """
    return _ready(read_pipeline(path), options)


def unfitted(task: PathLike, engine: str = "classic", **options: Any) -> Model:
    """A model that needs no training trips.

    classic answers travel-time, similar, anomaly, mode and recovery from physical priors. trajmllm
    asks `llm` at `base_url` about travel-time, destination, anomaly, mode or a TOML file's task.
    """
    found = find_task(task)
    return _ready(unfitted_pipeline(found, engine_for(found, engine)), options)


def _ready(pipeline: Pipeline, options: Mapping[str, Any]) -> Model:
    engines = [member.engine for member in pipeline.members]
    return Model(configured(pipeline, make_configs(engines, options, "predict")))


def evaluate(
    task: PathLike,
    trips: object,
    city: City | PathLike | None = None,
    *,
    engine: object = "auto",
    test: object = None,
    exam: str | None = None,
    sample: int | None = None,
    labels: PathLike | pl.DataFrame | None = None,
    seed: int = 0,
    jobs: int | None = None,
    **options: Any,
) -> Evaluation:
    """Score engines beside simple baselines, on trips that none has seen.

    `engine` is a name, an `Estimator` of your own or a `Model`; a list of these; or a dict of them
    by the names to give their scores. `test` is the trips to score on. Without it they are the
    latest tenth of `trips`, or all of them if there are only models and so nothing to fit.

    `exam` keeps to one protocol and `sample` to so many test trips: with trajmllm, by default, the
    main one and 200. `llm` may list several models to compare.
    """
    check_seed(seed)
    if "model" in options:
        raise TypeError("To score a saved model, pass `engine=wl.load(folder)`.")
    found, given = find_task(task, labels), _labelled(engine)
    models = {str(name): one.pipeline for name, one in given.items() if isinstance(one, Model)}
    to_fit = {name: one for name, one in given.items() if not isinstance(one, Model)}
    for_models = set[str]()
    for name, model in models.items():
        takes = {key for one in model.members for key in options_of(one.engine, "predict")}
        if own := {key: options[key] for key in options.keys() & takes}:
            models[name], for_models = _ready(model, own).pipeline, for_models | own.keys()
    plan = _plan(found, to_fit, options, "evaluate", optional=for_models)
    experiment = Experiment(found, plan, seed, models, exam, sample)
    areas = [one.coverage for one in models.values() if one.coverage is not None]
    profile = areas[0].profile if areas else "car"
    data, tested = _datasets(trips, test, city, jobs, profile, _draws_map(plan, *models.values()))
    return run_evaluation(experiment, data, tested)


def export_exam(
    task: PathLike,
    trips: object,
    city: City | PathLike | None = None,
    *,
    output: PathLike,
    test: object = None,
    exam: str | None = None,
    sample: int | None = None,
    labels: PathLike | pl.DataFrame | None = None,
    seed: int = 0,
    jobs: int | None = None,
    **options: Any,
) -> list[Path]:
    """Write what `evaluate` would ask of trajmllm as OpenAI Batch files, and return them.

    `evaluate` with the same arguments and `import_replies` then scores the replies.
    """
    check_seed(seed)
    found = find_task(task, labels)
    plan = _plan(found, {None: _chat_engine()}, options, "evaluate")
    experiment = Experiment(found, plan, seed, protocol=exam, sample=sample)
    data, tested = _datasets(trips, test, city, jobs, "car", _draws_map(plan))
    return export_protocol(experiment, output, data, tested)


def analyze(
    trips: object,
    city: City | PathLike | None = None,
    *,
    output: PathLike,
    engine: str | Sequence[str] = "auto",
    sample: int | None = None,
    seed: int = 0,
    jobs: int | None = None,
    **options: Any,
) -> Analysis:
    """Match, evaluate each task that the data supports, and write tables, models and a report.

    A chat model, if `llm` names one, reviews the top `sample` detours (30). If `engine` has
    trajmllm too, that is scored on `sample` trips (10) for each task.
    """
    check_folder(output, "an analysis")
    check_seed(seed)
    check_count("sample", sample, 1)
    named, chat = _labelled(engine), _chat_engine()
    plan = _plan(None, named | ({chat: chat} if options.get("llm") else {}), options, "analyze")
    review = sample_review(plan, sample, chat in named)
    data = as_dataset(trips, city, jobs, for_pictures=_draws_map(plan))
    return run_analysis(data, output, plan, seed, review)


def _datasets(
    trips: object,
    test: object,
    city: City | PathLike | None,
    jobs: int | None,
    profile: Profile,
    for_pictures: bool,
) -> tuple[Dataset, Dataset | None]:
    """The trips and any test trips, on one map that is read around both."""
    others = [] if test is None else [as_trips(test)]
    data = as_dataset(
        trips, city, jobs, profile=profile, also_around=others, for_pictures=for_pictures
    )
    return data, as_dataset(others[0], data.map, jobs) if others else None


def _labelled(engine: object) -> dict[Any, object]:
    """What `engine=` holds, by the names to give their scores."""
    found: dict[Any, object] = dict(engine) if isinstance(engine, Mapping) else {}
    for one in [] if isinstance(engine, Mapping) else listed(engine):
        kind = one if isinstance(one, type) else type(one)
        name = one if isinstance(one, str) else one.engine if kind is Model else kind.__name__
        if isinstance(one, Model) and name in listed(engine):
            name = f"{name} (loaded)"
        label, number = name, 1
        while label in found and found[label] != one:
            label = f"{name} {(number := number + 1)}"
        found[label] = one
    if not found:
        raise InputError("Name at least one engine.")
    return found


def _plan(
    task: Task[Any, Any] | None,
    given: Mapping[Any, object],
    options: Mapping[str, Any],
    call: str,
    optional: Collection[str] = (),
) -> Plan:
    """Check the engines and their options, before any long work. `optional` ones may be unused."""
    named: list[Engine] = []
    for label, one in given.items():
        if task is not None and not isinstance(one, str):
            named.append(engine_of(one, task, label))
            continue
        if not isinstance(one, str):
            raise InputError("Here `engine=` takes names. Give yours one with `register_engine`.")
        if label not in (None, one):
            raise InputError(f"An engine's scores keep its name, so {one!r} cannot be {label!r}.")
        engine = find_engine(one) if task is None else engine_for(task, one)
        engine.check_installed()
        named += [] if one == AUTO else [engine]
    auto = any(isinstance(one, str) and one == AUTO for one in given.values())
    joining = [one for one in ENGINES.values() if auto and one.joins_auto and one not in named]
    taken = {name for one in (*named, *joining) for name in options_of(one, call)}
    options = {name: one for name, one in options.items() if name in taken or name not in optional}
    return Plan(named, auto, make_configs([*named, *joining], options, call))


def _draws_map(plan: Plan, *models: Pipeline) -> bool:
    loaded = (member.engine for model in models for member in model.members)
    return any(engine.draws_map for engine in (*plan.engines, *loaded))
