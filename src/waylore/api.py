"""The calls that `import waylore` offers, beside the two readers.

Wherever they take `trips`, it may be matched trips, trips, or anything that `read_trips` takes; and
`city` may be a `City` or the path of a map, which is then read around the trips.
"""

from collections.abc import Sequence
from typing import Unpack

from waylore.analysis.evaluation import Evaluation, evaluate_task
from waylore.analysis.fitting import fit_model
from waylore.analysis.inputs import Training, as_dataset, as_effort
from waylore.analysis.main_job import Analysis, run_analysis
from waylore.analysis.model import Model
from waylore.analysis.model_files import load_model
from waylore.city import City
from waylore.matching import MatchedTrips
from waylore.storage import PathLike, check_folder
from waylore.tasks import find_task


def match(trips: object, city: City | PathLike, *, jobs: int | None = None) -> MatchedTrips:
    """Put trips on roads, with `jobs` threads (by default, one for each core)."""
    return as_dataset(trips, city, jobs).matched


def fit(
    task: str,
    trips: object,
    city: City | PathLike | None = None,
    *,
    engine: str = "auto",
    seed: int = 0,
    jobs: int | None = None,
    **training: Unpack[Training],
) -> Model:
    """Fit a model for a task, holding back a tenth of the trips to choose and calibrate by.

    `budget` is the wall time for neural training, in seconds or as "90s" or "15m". `steps` and
    `pretraining_steps` fix the amount of training instead, so that a run can be repeated. For
    trajcogn, `backbone` is a language model's hub name or folder, `preset` is "fast" or "paper",
    and `without` names parts of the method to leave out.
    """
    found, effort = find_task(task), as_effort(**training)
    return fit_model(found, as_dataset(trips, city, jobs), engine, effort, seed)


def load(path: PathLike) -> Model:
    """Read a model that `Model.save`, `waylore fit` or `analyze` wrote."""
    return load_model(path)


def unfitted(task: str) -> Model:
    """A model for travel-time, similar, anomaly or mode that is made of physical priors alone."""
    return Model.unfitted(find_task(task))


def evaluate(
    task: str,
    trips: object,
    city: City | PathLike | None = None,
    *,
    engine: str | Sequence[str] = "auto",
    seed: int = 0,
    jobs: int | None = None,
    **training: Unpack[Training],
) -> Evaluation:
    """Score one or more engines beside simple baselines, on trips that none has seen."""
    found, effort = find_task(task), as_effort(**training)
    return evaluate_task(found, as_dataset(trips, city, jobs), _listed(engine), effort, seed)


def analyze(
    trips: object,
    city: City | PathLike | None = None,
    *,
    output: PathLike,
    engine: str | Sequence[str] = "auto",
    seed: int = 0,
    jobs: int | None = None,
    **training: Unpack[Training],
) -> Analysis:
    """Match, evaluate each task that the data supports, and write tables, models and a report."""
    check_folder(output, "an analysis")
    effort = as_effort(**training)
    return run_analysis(as_dataset(trips, city, jobs), output, _listed(engine), effort, seed)


def _listed(engine: str | Sequence[str]) -> list[str]:
    return [engine] if isinstance(engine, str) else list(engine)
