"""A fitted model, as users hold it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from waylore.analysis.embedding import embedding_frame, find_embedder
from waylore.analysis.inputs import as_dataset, as_trips
from waylore.analysis.place import Place
from waylore.city import City
from waylore.city.overlap import overlaps
from waylore.engines import Answerer, find_predictor
from waylore.errors import InputError
from waylore.matching import MatchedTrips
from waylore.progress import log
from waylore.storage import PathLike
from waylore.tasks import OK, Dataset, Request, Task
from waylore.threads import at_most
from waylore.trips import Trips


class Member(NamedTuple):
    """One engine's part in a model."""

    engine: str
    answerer: Answerer[Any]
    weight: float = 1.0


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """One engine's answer to a task, or a blend of two."""

    task: Task[Any, Any]
    members: tuple[Member, ...]
    place: Place | None = None
    record: dict[str, Any] = field(default_factory=dict)
    """How it was made: seed, input hashes, map fingerprint, scores. Empty if unfitted."""
    city: City | None = None
    """The map it was fitted on, while still in memory."""

    @classmethod
    def unfitted(cls, task: Task[Any, Any], engine: str = "classic") -> "Model":
        """A model made of physical priors alone."""
        engine = "classic" if engine == "auto" else engine
        answerer = find_predictor(engine, task.name).unfitted()
        if answerer is None:
            raise InputError(
                f"The {engine} engine answers {task.name} only with a fitted model: "
                f"run `waylore fit {task.name}` and pass --model."
            )
        log.warning("No fitted model: the %s answers come from physical priors alone.", task.name)
        return cls(task, (Member(engine, answerer),))

    @property
    def engine(self) -> str:
        return "+".join(member.engine for member in self.members)

    def answer(self, questions: Any) -> pl.DataFrame:
        """The task's own predictions for its own questions."""
        return self.combine([member.answerer.predict(questions) for member in self.members])

    def combine(self, predictions: list[pl.DataFrame]) -> pl.DataFrame:
        """The members' predictions as one."""
        first, *others = predictions
        blend = self.task.blend(first, others[0], self.members[1].weight) if others else None
        return first if blend is None else blend

    def predict(
        self,
        trips: object,
        city: City | PathLike | None = None,
        *,
        horizon: Literal["near", "any"] = "near",
        among: object = None,
        top: int = 10,
        legs: bool = False,
        jobs: int | None = None,
    ) -> pl.DataFrame:
        """Answer for each trip as it is given. One without an answer has a `status` that says why.

        Args:
            trips: Matched trips, trips, or anything that `read_trips` takes.
            city: The map, unless the trips are matched or the model was fitted in this process.
            horizon: For destination: "near" (about five fixes from the end) or "any".
            among: For similar: the trips to search, if not `trips` themselves.
            top: For similar: the matches for each trip.
            legs: For mode: cut tracks into legs, and answer for each.
            jobs: The most threads to use.
        """
        if horizon not in ("near", "any"):
            raise InputError(f"--horizon is near or any, not {horizon!r}.")
        if top < 1:
            raise InputError(f"--top must be 1 or more, not {top}.")
        chosen = {"horizon": horizon != "near", "among": among is not None, "top": top != 10}
        for option, is_set in (chosen | {"legs": legs}).items():
            if is_set and option not in self.task.options:
                raise InputError(f"--{option} does not apply to {self.task.name}.")
        others = [] if among is None else [as_trips(among)]
        data = self._dataset(as_trips(trips, cut=not legs), city, jobs, others)
        searched = _searched(others[0], data.map, jobs) if others else None
        table = self.respond(data, Request(horizon, searched, top, legs))
        if self.place is not None:
            self.place.report_known_share(data)
        return table

    def embed(
        self, trips: object, city: City | PathLike | None = None, *, jobs: int | None = None
    ) -> pl.DataFrame:
        """A vector for each trip, in the columns `e0`, `e1` and so on, from a trajcogn model."""
        embedder = find_embedder([member.answerer for member in self.members], self.task.name)
        data = self._dataset(as_trips(trips), city, jobs, [])
        # A single trip has a vector too, though it has no other to be compared with.
        first = np.flatnonzero(data.trips.fix_counts)[:1]
        request = Request(among=data.with_trips(data.trips.take(first)))
        return self._table(data, request, lambda asked: embedding_frame(embedder.embed(asked)))

    def _dataset(
        self,
        trips: Trips | MatchedTrips,
        city: City | PathLike | None,
        jobs: int | None,
        others: list[Trips | MatchedTrips],
    ) -> Dataset:
        if city is None and not isinstance(trips, MatchedTrips):
            city = self._map_at_hand(trips, others)
        profile = "car" if self.place is None else self.place.profile
        data = as_dataset(trips, city, jobs, profile=profile, also_around=others)
        return data if self.place is None else self.place.on_own_clock(data)

    def _map_at_hand(self, trips: Trips, among: list[Trips | MatchedTrips]) -> City | None:
        """That of the trips to search, or the model's own unless it can do without elsewhere."""
        if among and isinstance(among[0], MatchedTrips):
            return among[0].city
        if self.city is not None and (self.task.needs_map or overlaps(trips, self.city)):
            return self.city
        return None

    def respond(self, data: Dataset, request: Request) -> pl.DataFrame:
        """`predict`, for input that is already a dataset."""
        return self._table(data, request, self.answer, self.task.present)

    def _table(
        self,
        data: Dataset,
        request: Request,
        answer: Callable[[Any], pl.DataFrame],
        present: Callable[[pl.DataFrame, Request, Dataset], pl.DataFrame] | None = None,
    ) -> pl.DataFrame:
        strangers = None if self.place is None else self.place.strangers(data)
        asked = self.task.ask(data, request)
        with at_most(data.jobs):
            table, predictions = asked.table, answer(asked.questions)
        answered = (table["status"] == OK).to_numpy()
        source = np.cumsum(answered) - 1
        if strangers is not None and strangers.any():
            answered = answered & ~strangers
            status = (
                table["status"]
                .clone()
                .scatter(np.flatnonzero(strangers), "outside the model's area")
            )
            table = table.with_columns(status)
        if not answered.all():
            predictions = predictions.select(
                pl.all().gather(pl.Series(source).set(pl.Series(~answered), None))
            )
        table = pl.DataFrame([*table.drop("status"), *predictions, table["status"]])
        table = table if present is None else present(table, request, data)
        return table.with_columns(simulated=True) if data.trips.simulated else table

    def save(self, path: PathLike) -> None:
        """Write the model as a folder, whole or not at all."""
        from waylore.analysis.model_files import save_model

        save_model(self, path)

    def __repr__(self) -> str:
        if not self.record:
            return f"<{self.task.name} from physical priors>"
        score = self.record["scores"][self.task.headline]
        kind = "simulated trips" if self.record["simulated"] else "trips"
        return (
            f"<{self.task.name} by {self.engine}, from {self.record['trips']['train']:,} {kind}; "
            f"validation {self.task.headline} {score:.4g}>"
        )


@lru_cache(maxsize=1)
def _searched(among: Trips | MatchedTrips, city: City | None, jobs: int | None) -> Dataset:
    """The same dataset for the same trips, so that a run of queries shares one index."""
    return as_dataset(among, city, jobs)
