"""A model's answers or embeddings for any amount of trips, a partition at a time."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from waylore._core.display import log
from waylore._io.files import PathLike, temporary_file
from waylore._io.manifest import MANIFEST
from waylore._io.tables import check_places, is_layer, vector_frame, write_frames
from waylore.batch.journal import Tables, trips_digest
from waylore.batch.partitions import Job, Written, in_memory, resumable, written
from waylore.city import within_reach
from waylore.engines.base import Embedder
from waylore.engines.registry import engine_for
from waylore.errors import InputError
from waylore.model.coverage import known_metres, report_known_share
from waylore.model.files import read_pipeline, unfitted_pipeline, write_pipeline
from waylore.model.pipeline import Pipeline
from waylore.tasks import Dataset, TaskOptions, find_task


@dataclass(frozen=True, eq=False)
class Prediction:
    """A callable for `waylore.batch`."""

    pipeline: Pipeline
    options: TaskOptions | None
    """None asks for embeddings."""

    def __post_init__(self) -> None:
        if self.options is None:
            self._embedder()

    def frame(self, data: Dataset) -> pl.DataFrame:
        """All the answers, in memory."""
        self._warn()
        frames = in_memory(self._job(), data)
        report_known_share(frames("known"))
        return pl.concat(frames("answers"))

    def write(self, data: Dataset, output: PathLike, cluster: str | None) -> Written:
        """All the answers in a file, whole or not at all."""
        drawn = self.options.for_layer() if self.options and is_layer(output) else self.options
        if drawn is not self.options:
            return Prediction(self.pipeline, drawn).write(data, output, cluster)
        self._warn()
        job = self._job()
        if cluster is not None and not job.divisible:
            advice = "" if self.pipeline.chat is None else " Raise `concurrency=` instead."
            raise InputError(f"{self.pipeline.name} does not run on a cluster.{advice}")
        if is_layer(output):  # the answer for no trips shows the columns, before any work is done
            chosen = vars(self.options) if self.options else {}
            switches = {name: value for name, value in chosen.items() if isinstance(value, bool)}
            options = self.options and replace(self.pipeline.task.options(), **switches)
            columns = Prediction(self.pipeline, options)(data.take(np.arange(0)), 0)["answers"]
            if "geometry" not in columns:
                check_places(columns, output)
        if self.pipeline.task.routes_beyond_trips and data.map is not None:
            wider = within_reach(data.map, data.trips)
            data = data if wider is data.map else Dataset(data.trips, wider, data.jobs)
        with resumable(job, data, output, cluster) as frames:
            report_known_share(frames("known"))
            names = next(iter(frames("answers"))).columns
            has_routes = any(name in names for name in self.pipeline.task.road_columns)
            credit = data.city.credit if has_routes and data.map is not None else None
            write_frames(frames("answers"), output, credit)
            return written(output, frames("counts"))

    def __call__(self, part: Dataset, first: int) -> Tables:
        pipeline = self.pipeline
        if self.options is None:
            options = pipeline.task.standalone_options(part)
            answers = pipeline.tabulate(part, options, self._vectors, present=False)
        else:
            answers = pipeline.tabulate(part, self.options.for_partition(first))
        known = known_metres(pipeline.coverage, part)
        return {"answers": answers, "counts": answers["status"].value_counts(), "known": known}

    def _warn(self) -> None:
        for engine, estimator, _ in self.pipeline.members:
            if caveat := estimator.caveat():
                log.warning("This %s model is %s.", engine.name, caveat)

    def _job(self) -> Job:
        divisible = not self.pipeline.has(lambda engine: not engine.runs_in_partitions)
        label = "Embedding" if self.options is None else "Predicting"
        return Job(self, label, self._identity, divisible)

    def _embedder(self) -> Embedder[Any]:
        for member in self.pipeline.members:
            if isinstance(member.estimator, Embedder):
                return member.estimator
        raise InputError(
            f"The {self.pipeline.name} engine gives no embeddings. Fit a model with a neural one."
        )

    def _vectors(self, questions: object, _: pl.Series) -> pl.DataFrame:
        return vector_frame(self._embedder().embed(questions))

    def _identity(self) -> object:
        chosen = [getattr(self.options, one.name) for one in fields(self.options or TaskOptions)]
        options = [trips_digest(one.trips) if isinstance(one, Dataset) else one for one in chosen]
        # The manifest holds the digest of every other file.
        return [self.pipeline.task.name, self.pipeline.name, self._files.get(MANIFEST), options]

    @cached_property
    def _files(self) -> dict[str, bytes]:
        """The model's files by name; none if it is unfitted."""
        if not self.pipeline.record:
            return {}
        with temporary_file("model") as folder:
            write_pipeline(self.pipeline, folder)
            paths = [path for path in folder.rglob("*") if path.is_file()]
            return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    def __reduce__(self) -> tuple[Any, ...]:
        """The model travels to a cluster as its saved files."""
        return _unpack, (self.pipeline.task.name, self.pipeline.name, self._files, self.options)


def _unpack(
    name: str, engine: str, files: dict[str, bytes], options: TaskOptions | None
) -> Prediction:
    if not files:
        task = find_task(name)
        return Prediction(unfitted_pipeline(task, engine_for(task, engine)), options)
    with temporary_file("model") as folder:
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        return Prediction(read_pipeline(folder), options)
