"""A model's answers or vectors, as a job that runs in partitions."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from waylore.analysis.digests import trips_digest
from waylore.analysis.embedding import embedding_frame, find_embedder
from waylore.analysis.journal import Tables
from waylore.analysis.partitions import Job, Written, in_memory, resumable
from waylore.analysis.place import known_metres, report_known_share
from waylore.engines import Predictor
from waylore.errors import InputError
from waylore.storage import PathLike
from waylore.tables import write_frames
from waylore.tasks import Dataset, Request, find_task

if TYPE_CHECKING:
    from waylore.analysis.model import Model


@dataclass(eq=False)
class Answering(Job):
    """With no request, the answers are embeddings."""

    model: "Model"
    request: Request | None
    searches_itself: bool = False
    """Whether `request.among` is the input, in which each trip must pass over itself."""

    def __post_init__(self) -> None:
        if self.request is None:
            self._embedder = find_embedder(
                [member.answerer for member in self.model.members], self.model.task.name
            )
        self.label = "Embedding" if self.request is None else "Predicting"
        # A spending limit holds for a whole run, and the cache of replies already resumes one.
        self.divisible = self.model.consultant is None

    def frame(self, data: Dataset) -> pl.DataFrame:
        """All the answers, in memory."""
        frames = in_memory(self, data)
        report_known_share(frames("known"))
        return pl.concat(frames("answers"))

    def save(self, data: Dataset, output: PathLike, cluster: str | None) -> Written:
        """All the answers in a file, whole or not at all."""
        if cluster is not None and not self.divisible:
            raise InputError("trajmllm does not run on a cluster: raise --concurrency instead.")
        with resumable(self, data, output, cluster) as frames:
            report_known_share(frames("known"))
            write_frames(frames("answers"), output)
            return Written.of(output, frames("answers"))

    def run(self, part: Dataset, first: int) -> Tables:
        model, request = self.model, self.request
        if request is None:
            # A single trip has a vector too, though it has no other to be compared with.
            other = part.with_trips(part.trips.take(np.flatnonzero(part.trips.fix_counts)[:1]))
            answers = model.tabulate(part, Request(among=other), self._vectors)
        else:
            answers = model.respond(
                part, replace(request, first=first) if self.searches_itself else request
            )
        return {"answers": answers, "known": known_metres(model.place, part)}

    def _vectors(self, questions: object, _: pl.Series) -> pl.DataFrame:
        return embedding_frame(self._embedder.embed(questions))

    def identity(self) -> object:
        model, request = self.model, self.request
        engines = [
            (engine, weight, answerer.settings())
            for engine, answerer, weight in model.members
            if isinstance(answerer, Predictor)
        ]
        among = request and request.among and trips_digest(request.among.trips)
        wishes = request and [replace(request, among=None), among, self.searches_itself]
        return json.dumps([model.task.name, model.record, engines, wishes], default=repr)

    def __reduce__(self) -> tuple[Any, ...]:
        """The model travels as its saved files, and trips without what was worked out for them."""
        from waylore.analysis.model_files import write_model

        request, files = self.request, {}
        if request is not None and (among := request.among) is not None:
            city = None if among.map is None else replace(among.map)
            request = replace(request, among=Dataset(among.trips, city))
        if self.model.record:
            with tempfile.TemporaryDirectory() as name:
                write_model(self.model, folder := Path(name))
                paths = [path for path in folder.rglob("*") if path.is_file()]
                files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return _unpack, (self.model.task.name, files, request, self.searches_itself)


def _unpack(task: str, files: dict[str, bytes], *wishes: Any) -> Answering:
    from waylore.analysis.model import Model
    from waylore.analysis.model_files import load_model

    if not files:
        return Answering(Model.unfitted(find_task(task)), *wishes)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        return Answering(load_model(folder), *wishes)
