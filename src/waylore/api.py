"""The calls that `import waylore` offers, beside the two readers.

Wherever they take `trips`, it may be matched trips, trips, or anything that `read_trips` takes; and
`city` may be a `City` or the path of a map, which is then read around the trips.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import polars as pl

from waylore._core import processes
from waylore._io.files import PathLike, check_folder
from waylore.analysis.evaluation import Evaluation, Scope, evaluate_task, write_exam
from waylore.analysis.fitting import fit_model
from waylore.analysis.inputs import as_dataset
from waylore.analysis.main_job import run_analysis
from waylore.analysis.match_files import save_matches
from waylore.analysis.model import Model
from waylore.analysis.model_files import load_model
from waylore.analysis.options import Asking, Options, listed, split_options
from waylore.analysis.outcome import Analysis
from waylore.batch.partitions import Written
from waylore.city import City
from waylore.engines import ASKING_ENGINE
from waylore.errors import InputError
from waylore.matching import MatchedTrips
from waylore.tasks import find_task


def match(trips: object, city: City | PathLike, *, jobs: int | None = None) -> MatchedTrips:
    """Put trips on roads, with `jobs` threads (by default, one for each core)."""
    return as_dataset(trips, city, jobs).matched


def match_to_folder(
    trips: object,
    city: City | PathLike,
    *,
    output: PathLike,
    cluster: str | None = None,
    jobs: int | None = None,
) -> Written:
    """`match` for any amount of trips: it resumes after a kill, and can use a Dask `cluster`.

    The folder gets `fixes.parquet`, `traversals.parquet` and `routes.parquet`.
    """
    check_folder(output, "matches")
    return save_matches(as_dataset(trips, city, jobs), output, cluster)


def fit(
    task: PathLike,
    trips: object,
    city: City | PathLike | None = None,
    *,
    engine: str = "auto",
    labels: PathLike | pl.DataFrame | None = None,
    seed: int = 0,
    jobs: int | None = None,
    **options: Unpack[Options],
) -> Model:
    """Fit a model for a task, holding back a tenth of the trips to choose and calibrate by.

    `budget` is the wall time for neural training, in seconds or as "90s" or "15m". `steps` and
    `pretraining_steps` fix the amount of training instead, so that a run can be repeated. For
    trajcogn, `backbone` is a language model's hub name or folder, `preset` is "fast" or "paper",
    and `without` names parts of the method to leave out.

    trajmllm refines its prompt on ten `examples` in three `rounds`, asking `llm` at `base_url`.
    For it, `task` may be a TOML file, with the true answers in `labels`.
    """
    found, (effort, asking) = find_task(task, labels), split_options(options, [engine])
    data = as_dataset(trips, city, jobs, pictured=engine == ASKING_ENGINE)
    if engine != ASKING_ENGINE:
        return fit_model(found, data, engine, effort, seed)
    from waylore.analysis.prompting import fit_prompt

    return fit_prompt(found, data, asking, seed)


def load(path: PathLike, **options: Unpack[Asking]) -> Model:
    """Read a model that `Model.save`, `waylore fit` or `analyze` wrote.

    The options are for trajmllm, whose models do not say which `llm` to ask, or where.
    """
    model = load_model(path)
    _, asking = split_options(options, [model.engine], learning=False)
    if model.consultant is None:
        return model
    from waylore.analysis.asking import ready_model

    return ready_model(model.consultant, asking, model.record)


def unfitted(task: PathLike, engine: str = "classic", **options: Unpack[Asking]) -> Model:
    """A model that needs no history.

    classic answers travel-time, similar, anomaly and mode from physical priors. trajmllm asks `llm`
    at `base_url` about travel-time, destination, anomaly, mode or the task of a TOML file.
    """
    found, (_, asking) = find_task(task), split_options(options, [engine], learning=False)
    if engine != ASKING_ENGINE:
        return Model.unfitted(found, engine)
    from waylore.analysis.asking import initial_consultant, ready_model

    return ready_model(initial_consultant(found), asking)


def evaluate(
    task: PathLike,
    trips: object,
    city: City | PathLike | None = None,
    *,
    engine: str | Sequence[str] = "auto",
    exam: str | None = None,
    sample: int | None = None,
    labels: PathLike | pl.DataFrame | None = None,
    seed: int = 0,
    jobs: int | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """Score one or more engines beside simple baselines, on trips that none has seen.

    `exam` keeps to one protocol and `sample` to so many test trips: with trajmllm, by default, the
    main one and 200. `llm` may list several models to compare.
    """
    engines = listed(engine)
    found, (effort, asking) = find_task(task, labels), split_options(options, engines)
    data = as_dataset(trips, city, jobs, pictured=ASKING_ENGINE in engines)
    return evaluate_task(found, data, engines, effort, seed, Scope(exam, sample), asking)


def export_exam(
    task: PathLike,
    trips: object,
    city: City | PathLike | None = None,
    *,
    output: PathLike,
    exam: str | None = None,
    sample: int | None = None,
    labels: PathLike | pl.DataFrame | None = None,
    seed: int = 0,
    jobs: int | None = None,
    **options: Unpack[Options],
) -> list[Path]:
    """Write what `evaluate` would ask of trajmllm as OpenAI Batch files, and return them.

    `evaluate` with the same arguments and `import_replies` then scores the replies.
    """
    found, (_, asking) = find_task(task, labels), split_options(options, [ASKING_ENGINE])
    data = as_dataset(trips, city, jobs, pictured=True)
    return write_exam(found, data, seed, Scope(exam, sample), asking, output)


@processes.alone()
def analyze(
    trips: object,
    city: City | PathLike | None = None,
    *,
    output: PathLike,
    engine: str | Sequence[str] = "auto",
    sample: int | None = None,
    seed: int = 0,
    jobs: int | None = None,
    **options: Unpack[Options],
) -> Analysis:
    """Match, evaluate each task that the data supports, and write tables, models and a report.

    trajmllm runs only if named, and then asks `llm` about `sample` trips (10) for each task.
    """
    check_folder(output, "an analysis")
    engines, opinion = listed(engine), None
    effort, asking = split_options(options, engines)
    if ASKING_ENGINE in engines:
        from waylore.analysis.second_opinion import SecondOpinion

        opinion = SecondOpinion.of(asking, sample)
    elif sample is not None:
        raise InputError("Here --sample is for the trajmllm engine only.")
    data = as_dataset(trips, city, jobs, pictured=opinion is not None)
    return run_analysis(data, output, engines, effort, seed, opinion)
