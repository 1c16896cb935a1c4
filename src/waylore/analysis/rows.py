"""From a user's request to questions, and from their answers back to a row for every trip."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools
from waylore._core.display import log
from waylore._core.threads import limit_jobs
from waylore.errors import InputError
from waylore.tasks import OK, Asked, Dataset, Request, Task

if TYPE_CHECKING:
    from waylore.analysis.model import Model


def check_request(
    task: Task[Any, Any], horizon: str, among: bool = False, top: int = 10, legs: bool = False
) -> None:
    """Refuse a value that means nothing, and an option of another task."""
    if horizon not in ("near", "any"):
        raise InputError(f"--horizon is near or any, not {horizon!r}.")
    if top < 1:
        raise InputError(f"--top must be 1 or more, not {top}.")
    chosen = {"horizon": horizon != "near", "among": among, "top": top != 10}
    for option, is_set in (chosen | {"legs": legs}).items():
        if is_set and option not in task.options:
            raise InputError(f"--{option} does not apply to {task.name}.")


def announce(task: Task[Any, Any], horizon: str) -> None:
    """Say what is assumed for want of an option."""
    if "horizon" in task.options and horizon == "near":
        log.info(
            "Assuming that each trip is about five fixes from its end. "
            "For trips at an unknown stage, use --horizon any."
        )


def tabulate(
    model: "Model",
    data: Dataset,
    request: Request,
    answer: Callable[[Any, pl.Series], pl.DataFrame],
    present: Callable[[pl.DataFrame, Request, Dataset], pl.DataFrame] | None = None,
) -> pl.DataFrame:
    """A row for every trip, with what `answer` makes of those that can be asked about."""
    asked, strangers = questions_for(model, data, request)
    with limit_jobs(data.jobs):
        table = with_answers(asked.table, answer(asked.questions, names_of(asked)), strangers)
    table = table if present is None else present(table, request, data)
    return table.with_columns(simulated=True) if data.trips.simulated else table


def questions_for(model: "Model", data: Dataset, request: Request) -> tuple[Asked[Any], Bools]:
    """The questions, and which trips were made somewhere else."""
    strangers = np.zeros(len(data), bool) if model.place is None else model.place.strangers(data)
    if model.consultant is not None and strangers.any():  # or their replies would be paid for
        trips = data.trips
        fixes = ragged.spans(trips.offsets[:-1], trips.fix_counts * ~strangers)
        data = data.with_trips(trips.select(np.arange(len(trips)), *fixes))
    return model.task.ask(data, request), strangers


def names_of(asked: Asked[Any]) -> pl.Series:
    """The id of the trip behind each question."""
    return asked.table.filter(status=OK)["trip_id"]


def with_answers(table: pl.DataFrame, predictions: pl.DataFrame, strangers: Bools) -> pl.DataFrame:
    """`Asked.table` with the predictions beside it, and a `status` wherever there is none."""
    status = table["status"]
    answered = (status == OK).to_numpy()
    source = np.cumsum(answered) - 1
    if strangers.any():
        answered = answered & ~strangers
        status = status.clone().scatter(np.flatnonzero(strangers), "outside the model's area")
    if not answered.all():
        rows = pl.Series(source).set(pl.Series(~answered), None)
        predictions = predictions.select(pl.all().gather(rows))
    if "failure" in predictions.columns:
        kind = predictions["failure"].str.split(":").list.first()
        status = kind.zip_with(kind.is_not_null(), status).alias("status")
    return pl.DataFrame([*table.drop("status"), *predictions, status])
