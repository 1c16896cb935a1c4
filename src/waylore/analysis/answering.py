"""A model's answers or vectors, as a job that runs in partitions."""

import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from waylore.analysis.digests import trips_digest
from waylore.analysis.journal import Tables
from waylore.analysis.partitions import Job, Written, in_memory, resumable
from waylore.analysis.place import known_metres, report_known_share
from waylore.analysis.rows import tabulate
from waylore.engines import Predictor
from waylore.engines.contract import Embedder
from waylore.errors import InputError
from waylore.storage import PathLike, temporary_file
from waylore.tables import vector_frame, write_frames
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
            self._embedder = _find_embedder(self.model)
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
            answers = tabulate(model, part, Request(among=other), self._vectors)
        else:
            answers = model.respond(
                part, replace(request, first=first) if self.searches_itself else request
            )
        return {"answers": answers, "known": known_metres(model.place, part)}

    def _vectors(self, questions: object, _: pl.Series) -> pl.DataFrame:
        return vector_frame(self._embedder.embed(questions))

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
            with temporary_file("model") as folder:
                write_model(self.model, folder)
                paths = [path for path in folder.rglob("*") if path.is_file()]
                files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return _unpack, (self.model.task.name, files, request, self.searches_itself)


def _find_embedder(model: "Model") -> Embedder[Any]:
    for member in model.members:
        if isinstance(member.answerer, Embedder):
            return member.answerer
    raise InputError(
        f"Only trajcogn gives embeddings: run `waylore fit {model.task.name} --engine trajcogn` "
        "first."
    )


def _unpack(task: str, files: dict[str, bytes], *wishes: Any) -> Answering:
    from waylore.analysis.model import Model
    from waylore.analysis.model_files import load_model

    if not files:
        return Answering(Model.unfitted(find_task(task)), *wishes)
    with temporary_file("model") as folder:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return Answering(load_model(folder), *wishes)
