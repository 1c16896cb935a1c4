"""Each driver's rate of detours, from a fleet's trips."""

from typing import Any

import polars as pl

from waylore._core.display import log
from waylore._io.files import PathLike
from waylore.city import City
from waylore.engines.registry import AUTO, engine_for
from waylore.errors import InputError, ModelError
from waylore.matching import MatchedTrips
from waylore.model.files import read_pipeline, unfitted_pipeline
from waylore.model.fitting import Plan, fit_one
from waylore.model.inputs import as_dataset, as_trips
from waylore.model.model import Model
from waylore.tasks import Dataset, UnsuitableDataError
from waylore.tasks.anomaly import TASK, rates

_COLUMNS = ("detour_score", "detour_reason", "extra_m")


def detour_rates(
    trips: object,
    city: City | PathLike | None = None,
    *,
    model: Model | PathLike | None = None,
    jobs: int | None = None,
) -> pl.DataFrame:
    """A row for each driver: trips, detours, their rate with a 95% interval, and `extra_m`.

    Without an anomaly `model`, one is fitted on these trips. `above_fleet` says that chance does
    not explain a driver's rate.
    """
    given: Any = as_trips(trips)
    table = (given.trips if isinstance(given, MatchedTrips) else given).table
    if "driver" not in table.columns or table["driver"].is_null().all():
        raise InputError(
            'These trips name no drivers. Say which column does: `columns={"driver": "NAME"}`.'
        )
    if model is None:
        data = as_dataset(given, city, jobs)
        given, city = data.matched, None
        model = _fitted(data)
    elif not isinstance(model, Model):
        model = Model(read_pipeline(model))
    if model.task.name != TASK.name:
        raise ModelError(f"`model=` must be for {TASK.name}, not for {model.task.name}.")
    if model.pipeline.chat is not None or model.pipeline.has(lambda engine: engine.is_neural):
        raise ModelError(
            f"A {model.engine} model does not tell detours from faults. Fit one with "
            '`engine="classic"`, or leave out `model=`.'
        )
    answers = model.predict(given, city, jobs=jobs)
    found = rates.detour_rates(answers.select(*_COLUMNS, driver=table["driver"]))
    return found.with_columns(simulated=True) if "simulated" in answers.columns else found


def _fitted(data: Dataset) -> Model:
    engine = engine_for(TASK, AUTO)
    try:
        return Model(fit_one(TASK, data, Plan([engine], False, {engine.name: engine.config()}), 0))
    except UnsuitableDataError as error:
        log.warning("%s Detours are judged by general rules instead.", error)
        return Model(unfitted_pipeline(TASK, engine))
