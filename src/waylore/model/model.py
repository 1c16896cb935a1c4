"""A model, as users hold it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from waylore._core.display import as_figure, by_kind, counted, html_table, log
from waylore._core.options import listed, option_fields
from waylore._io.files import PathLike
from waylore._io.manifest import whole_model_folder
from waylore._io.tables import check_table_path
from waylore.batch.partitions import Written
from waylore.city import City, covering
from waylore.city.reading import overlaps
from waylore.engines.base import Explanation
from waylore.engines.chat import items_named
from waylore.errors import InputError
from waylore.matching import MatchedTrips
from waylore.model.coverage import plot_coverage
from waylore.model.files import write_pipeline
from waylore.model.inputs import as_dataset, as_trips, paths_among
from waylore.model.pipeline import Pipeline
from waylore.model.prediction import Prediction
from waylore.plots.axes import Bar, draw_bars
from waylore.tasks import Dataset, Task, TaskOptions, all_tasks
from waylore.trips import Trips

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from waylore.report.explanation import Explained

_MAP_MARGIN_M = 5_000.0


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """One engine's model for a task, or a blend of two."""

    pipeline: Pipeline
    city: City | None = None
    """The map it was fitted on, while still in memory."""
    _searched: dict[str, tuple[Any, Dataset]] = field(default_factory=dict, init=False)
    """The last trips given for each option, so that a run of queries shares one index."""

    @property
    def task(self) -> Task[Any, Any]:
        return self.pipeline.task

    @property
    def engine(self) -> str:
        return self.pipeline.name

    @property
    def record(self) -> dict[str, Any]:
        """How it was made: seed, input hashes, map fingerprint, scores. Empty if unfitted."""
        return self.pipeline.record

    def predict(
        self,
        trips: object,
        city: City | PathLike | None = None,
        *,
        jobs: int | None = None,
        **options: Any,
    ) -> pl.DataFrame:
        """Answer for each trip as it is given. One without an answer has a `status` that says why.

        Args:
            trips: Matched trips, trips, or anything that `read_trips` takes.
            city: The map, unless the trips are matched or the model was fitted in this process.
            jobs: The most threads to use.
            options: The task's own: `horizon` for destination, `among` and `top` for similar, and
                `legs` for mode.
        """
        data, chosen = self._inputs(trips, city, jobs, options)
        return Prediction(self.pipeline, chosen).frame(data)

    def predict_to_file(
        self,
        trips: object,
        city: City | PathLike | None = None,
        *,
        output: PathLike,
        cluster: str | None = None,
        jobs: int | None = None,
        **options: Any,
    ) -> Written:
        """`predict` for any amount of trips: it resumes after a kill, and can use a Dask `cluster`.

        `output` ends in .parquet, .csv, .xlsx, .geojson or .gpkg.
        """
        check_table_path(output, paths_among(trips, city, *options.values()))
        data, chosen = self._inputs(trips, city, jobs, options)
        return Prediction(self.pipeline, chosen).write(data, output, cluster)

    def embed(
        self, trips: object, city: City | PathLike | None = None, *, jobs: int | None = None
    ) -> pl.DataFrame:
        """A vector for each trip, in the columns `e0`, `e1` and so on, from a trajcogn model."""
        return Prediction(self.pipeline, None).frame(self._dataset(as_trips(trips), city, jobs, []))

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
        prediction = Prediction(self.pipeline, None)
        return prediction.write(self._dataset(as_trips(trips), city, jobs, []), output, cluster)

    def export_requests(
        self,
        trips: object,
        city: City | PathLike | None = None,
        *,
        output: PathLike,
        jobs: int | None = None,
        **options: Any,
    ) -> list[Path]:
        """Write what a chat engine would ask in `predict` as OpenAI Batch files; return them."""
        if self.pipeline.chat is None:
            raise InputError(f"The {self.engine} engine makes no requests to export.")
        asked, _ = self.pipeline.ask(*self._inputs(trips, city, jobs, options, sends=False))
        return self.pipeline.chat.export(asked.questions, items_named(asked.ids), output)

    def explain(
        self,
        trips: object,
        city: City | PathLike | None = None,
        *,
        trip: object,
        follow_ups: str | Sequence[str] = (),
        jobs: int | None = None,
        **options: Any,
    ) -> "Explained":
        """The answer for the trip with this id, and what lies behind it: print it, or `save` it.

        A chat engine is then told each of the `follow_ups` in turn, and answers again.
        """
        from waylore.report.explanation import (
            Explained,  # the report's libraries are slow to import
        )

        pipeline, details = self.pipeline, Explanation()
        if follow_ups and pipeline.chat is None:
            raise InputError(
                f"The {self.engine} engine takes no `follow_ups=`: it is no chat model."
            )
        data, chosen = self._inputs(trips, city, jobs, options, sends=False)
        row = data.trips.find(trip)[:1]
        one = data.take(row)
        if pipeline.coverage is not None:
            pipeline.coverage.check(one)

        def answer(questions: Any, ids: pl.Series) -> pl.DataFrame:
            nonlocal details
            if pipeline.chat is not None:
                frame, details = pipeline.chat.converse(
                    questions, items_named(ids), listed(follow_ups)
                )
                return frame
            if len(ids):
                details = pipeline.estimator.explain(questions)
            return pipeline.answer(questions, ids)

        table = pipeline.tabulate(one, chosen.for_partition(int(row[0])), answer)
        title = f"{self.task.name} of trip {trip}, by {self.engine}"
        return Explained(table, title, details, one, self.task.asks_finished_trips)

    def save(self, path: PathLike) -> None:
        """Write the model as a folder, whole or not at all."""
        if not self.pipeline.is_replica:
            with whole_model_folder(path, self.task.name) as folder:
                write_pipeline(self.pipeline, folder)

    def plot(self, ax: "Axes | None" = None, *, city: City | None = None, **style: Any) -> "Axes":
        """Draw the area and roads that it learned from, or its scores if it serves anywhere."""
        origin = ", from simulated trips" if self.record.get("simulated") else ""
        title = f"{self.task.name} by {self.engine}{origin}"
        if (coverage := self.pipeline.coverage) is not None:
            return plot_coverage(coverage, title, ax, self.city if city is None else city, style)
        if not self.record:
            raise InputError("This model was not fitted, so it has no place or scores to draw.")
        unit = self.task.headline.rpartition("_")[2]  # only scores in one unit can share an axis
        bars = [
            Bar(name, one) for name, one in self.record["scores"].items() if name.endswith(unit)
        ]
        return draw_bars(ax, title, {"on validation trips": bars})

    def _inputs(
        self,
        trips: object,
        city: City | PathLike | None,
        jobs: int | None,
        given: dict[str, Any],
        sends: bool = True,
    ) -> tuple[Dataset, TaskOptions]:
        """The trips on their map, and the task's options with any trips in them read too."""
        options = task_options(self.task, given)
        if sends and self.pipeline.chat is not None:
            self.pipeline.chat.backend.check()
        given = trips_options(options)
        others = {n: as_trips(one) for n, one in given.items() if not isinstance(one, Dataset)}
        data = self._dataset(as_trips(trips, cut=options.cuts_logs), city, jobs, [*others.values()])
        for name, other in others.items():
            key, last = (other, data.map, jobs), self._searched.get(name)
            if last is None or last[0] != key:
                last = self._searched[name] = key, as_dataset(other, data.map, jobs)
            options = replace(options, **{name: last[1]})
        if options.assumption:
            log.info(options.assumption)
        return data, options.for_input(data)

    def _dataset(
        self,
        trips: Trips | MatchedTrips,
        city: City | PathLike | None,
        jobs: int | None,
        others: list[Trips | MatchedTrips],
    ) -> Dataset:
        if city is None and not isinstance(trips, MatchedTrips):
            city = self._default_map(trips, others)
        coverage = self.pipeline.coverage
        data = as_dataset(
            trips,
            city,
            jobs,
            profile="car" if coverage is None else coverage.profile,
            also_around=others,
            for_pictures=self.pipeline.has(lambda engine: engine.draws_map),
        )
        if coverage is not None:
            coverage.check(data)
        return data

    def _default_map(self, trips: Trips, others: list[Trips | MatchedTrips]) -> City | None:
        """That of the other trips, or else the model's own if it is needed or covers the trips."""
        if others and isinstance(others[0], MatchedTrips):
            return others[0].city
        if self.city is None:
            return None
        # The model remembers the map file, of which its own city may be a crop.
        every = Trips.join(
            [trips, *(one.trips if isinstance(one, MatchedTrips) else one for one in others)]
        )
        city = covering(self.city, every.box.grown(_MAP_MARGIN_M)) if len(every.lon) else self.city
        return city if self.task.needs_map or overlaps(trips, city) else None

    def _repr_html_(self) -> str:
        members, record = self.pipeline.members, self.record
        engines = ", ".join(f"{member.weight:.0%} {member.engine.name}" for member in members)
        facts = [("engine", engines if len(members) > 1 else self.engine)]
        if not record:
            return html_table(f"{self.task.name} model, not fitted", (), facts)
        kind = "simulated trips" if record["simulated"] else "trips"
        facts.append((kind, by_kind(record["trips"].items())))
        if (area := self.pipeline.coverage) is not None:
            facts.append(("area", f"{area.box} ({area.timezone})"))
            if len(area.known):
                facts.append(
                    ("roads seen", f"{counted(len(area.known), 'segment')}, {area.profile}")
                )
        facts += [(f"validation {name}", as_figure(one)) for name, one in record["scores"].items()]
        return html_table(f"{self.task.name} model", (), facts)

    def __repr__(self) -> str:
        if not self.record:
            is_chat = self.pipeline.chat is not None
            source = f"by {self.engine}, unfitted" if is_chat else "from physical priors"
            return f"<{self.task.name} {source}>"
        score = self.record["scores"][self.task.headline]
        kind = "simulated trips" if self.record["simulated"] else "trips"
        return (
            f"<{self.task.name} by {self.engine}, from {self.record['trips']['train']:,} {kind}; "
            f"validation {self.task.headline} {score:.4g}>"
        )


def task_options(task: Task[Any, Any], given: dict[str, Any]) -> TaskOptions:
    """A task's options. Those of another task are refused, unless they are at their defaults."""
    own = option_fields(task.options)
    for name in given.keys() - own.keys():
        known = {n: one for other in all_tasks() for n, one in option_fields(other.options).items()}
        if name not in known:
            raise TypeError(f"There is no option {name!r}. Choose from {', '.join(known)}.")
        default = known[name].default
        if type(given[name]) is not type(default) or given[name] != default:
            raise InputError(f"`{name}=` does not apply to {task.name}.")
    return task.options(**{name: value for name, value in given.items() if name in own})


def trips_options(options: TaskOptions) -> dict[str, Any]:
    """The options that hold trips, if they were given."""
    names = (name for name, one in option_fields(options).items() if one.metadata["trips"])
    return {name: value for name in names if (value := getattr(options, name)) is not None}
