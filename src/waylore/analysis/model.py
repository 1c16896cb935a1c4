"""A fitted model, as users hold it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import polars as pl

from waylore._core.display import log
from waylore._io.files import PathLike
from waylore._io.tables import check_table_path
from waylore.analysis.answering import Answering
from waylore.analysis.inputs import as_dataset, as_trips, paths_among
from waylore.analysis.options import listed
from waylore.analysis.place import Place
from waylore.analysis.rows import announce, check_request, names_of, questions_for, tabulate
from waylore.batch.partitions import Written
from waylore.city import City
from waylore.city.reading import overlaps
from waylore.engines import ASKING_ENGINE, Predictor, find_predictor
from waylore.errors import InputError
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset, Request, Task
from waylore.trips import Trips

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from waylore.analysis.consultant import Consultant
    from waylore.analysis.explaining import Explained


class Member(NamedTuple):
    """One engine's part in a model."""

    engine: str
    answerer: Predictor[Any]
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

    @property
    def consultant(self) -> "Consultant | None":
        """What answers, if that is trajmllm."""
        return (
            cast("Consultant", self.members[0].answerer) if self.engine == ASKING_ENGINE else None
        )

    def answer(self, questions: Any, names: pl.Series | None = None) -> pl.DataFrame:
        """The task's own predictions for its own questions, which logs may call by `names`."""
        if self.consultant is not None:
            return self.consultant.predict(questions, names)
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
        job, data = self._predicting(trips, city, horizon, among, top, legs, jobs)
        return job.frame(data)

    def predict_to_file(
        self,
        trips: object,
        city: City | PathLike | None = None,
        *,
        output: PathLike,
        cluster: str | None = None,
        horizon: Literal["near", "any"] = "near",
        among: object = None,
        top: int = 10,
        legs: bool = False,
        jobs: int | None = None,
    ) -> Written:
        """`predict` for any amount of trips: it resumes after a kill, and can use a Dask `cluster`.

        `output` ends in .parquet, .csv, .geojson or .gpkg.
        """
        check_table_path(output, paths_among(trips, city, among))
        job, data = self._predicting(trips, city, horizon, among, top, legs, jobs)
        return job.save(data, output, cluster)

    def embed(
        self, trips: object, city: City | PathLike | None = None, *, jobs: int | None = None
    ) -> pl.DataFrame:
        """A vector for each trip, in the columns `e0`, `e1` and so on, from a trajcogn model."""
        return Answering(self, None).frame(self._dataset(as_trips(trips), city, jobs, []))

    def embed_to_file(
        self,
        trips: object,
        city: City | PathLike | None = None,
        *,
        output: PathLike,
        cluster: str | None = None,
        jobs: int | None = None,
    ) -> Written:
        """`embed` for any amount of trips, as `predict_to_file` is for `predict`."""
        check_table_path(output, paths_among(trips, city))
        job = Answering(self, None)
        return job.save(self._dataset(as_trips(trips), city, jobs, []), output, cluster)

    def _predicting(
        self,
        trips: object,
        city: City | PathLike | None,
        horizon: Literal["near", "any"],
        among: object,
        top: int,
        legs: bool,
        jobs: int | None,
    ) -> tuple[Answering, Dataset]:
        check_request(self.task, horizon, among is not None, top, legs)
        if self.consultant is not None:
            self.consultant.channel.check()
        others = [] if among is None else [as_trips(among)]
        data = self._dataset(as_trips(trips, cut=not legs), city, jobs, others)
        itself = among is None and "among" in self.task.options
        searched = _searched(others[0], data.map, jobs) if others else data if itself else None
        announce(self.task, horizon)
        return Answering(self, Request(horizon, searched, top, legs), itself), data

    def export_requests(
        self,
        trips: object,
        city: City | PathLike | None = None,
        *,
        output: PathLike,
        horizon: Literal["near", "any"] = "near",
        legs: bool = False,
        jobs: int | None = None,
    ) -> list[Path]:
        """Write what trajmllm would ask in `predict` as OpenAI Batch files, and return them."""
        if self.consultant is None:
            raise InputError("--export-requests is for the trajmllm engine only.")
        check_request(self.task, horizon, legs=legs)
        data = self._dataset(as_trips(trips, cut=not legs), city, jobs, [])
        announce(self.task, horizon)
        asked, _ = questions_for(self, data, Request(horizon, legs=legs))
        return self.consultant.export(asked.questions, names_of(asked), output)

    def explain(
        self,
        trips: object,
        city: City | PathLike | None = None,
        *,
        trip: object,
        follow_ups: str | Sequence[str] = (),
        horizon: Literal["near", "any"] = "near",
        jobs: int | None = None,
    ) -> "Explained":
        """The answer for the trip with this id, and what lies behind it: print it, or `save` it.

        trajmllm is then told each of the `follow_ups` in turn, and answers again.
        """
        from waylore.analysis.explaining import explain_trip

        check_request(self.task, horizon)
        if follow_ups and self.consultant is None:
            raise InputError("Only the trajmllm engine takes a --follow-up.")
        data = self._dataset(as_trips(trips), city, jobs, [])
        return explain_trip(self, data, trip, listed(follow_ups), horizon)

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
        data = as_dataset(
            trips,
            city,
            jobs,
            profile=profile,
            also_around=others,
            pictured=self.consultant is not None,
        )
        if self.place is None:
            return data
        self.place.check(data)
        return self.place.on_own_clock(data)

    def _map_at_hand(self, trips: Trips, among: list[Trips | MatchedTrips]) -> City | None:
        """That of the trips to search, or the model's own unless it can do without elsewhere."""
        if among and isinstance(among[0], MatchedTrips):
            return among[0].city
        if self.city is not None and (self.task.needs_map or overlaps(trips, self.city)):
            return self.city
        return None

    def respond(self, data: Dataset, request: Request) -> pl.DataFrame:
        """`predict`, for input that is already a dataset."""
        return tabulate(self, data, request, self.answer, self.task.present)

    def save(self, path: PathLike) -> None:
        """Write the model as a folder, whole or not at all."""
        from waylore.analysis.model_files import save_model

        save_model(self, path)

    def plot(self, ax: "Axes | None" = None, *, city: City | None = None, **style: Any) -> "Axes":
        """Draw the area and roads that it learned from, or its scores if it serves anywhere."""
        from waylore.analysis.plot import plot_model

        return plot_model(self, ax, city, style)

    def _repr_html_(self) -> str:
        from waylore.analysis.model_card import model_card

        return model_card(self)

    def __repr__(self) -> str:
        if not self.record:
            source = "from physical priors" if self.consultant is None else "by trajmllm, unfitted"
            return f"<{self.task.name} {source}>"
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
