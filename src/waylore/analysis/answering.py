"""A model's answers or vectors, as a job that runs in partitions."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from waylore._io.files import MANIFEST, PathLike, temporary_file
from waylore._io.tables import check_places, is_layer, vector_frame, write_frames
from waylore.analysis.place import known_metres, report_known_share
from waylore.analysis.rows import tabulate
from waylore.batch.digests import trips_digest
from waylore.batch.journal import Tables
from waylore.batch.partitions import Job, Written, in_memory, resumable
from waylore.engines.base import Embedder
from waylore.errors import InputError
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
        if is_layer(output):  # the answer for no trips shows the columns, before any work is done
            trial = Answering(self.model, self.request and replace(self.request, among=None))
            check_places(trial.run(data.take(np.arange(0)), 0)["answers"], output)
        with resumable(self, data, output, cluster) as frames:
            report_known_share(frames("known"))
            write_frames(frames("answers"), output)
            return Written.of(output, frames("counts"))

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
        counts = answers["status"].value_counts()
        return {"answers": answers, "counts": counts, "known": known_metres(model.place, part)}

    def _vectors(self, questions: object, _: pl.Series) -> pl.DataFrame:
        return vector_frame(self._embedder.embed(questions))

    def identity(self) -> object:
        request, files = self.request, _saved(self.model)
        among = request and request.among and trips_digest(request.among.trips)
        wishes = request and [replace(request, among=None), among, self.searches_itself]
        # The manifest holds the digest of every other file.
        return [self.model.task.name, files.get(MANIFEST), wishes]

    def __reduce__(self) -> tuple[Any, ...]:
        """The model travels as its saved files, and trips without what was worked out for them."""
        request = self.request
        if request is not None and (among := request.among) is not None:
            city = None if among.map is None else replace(among.map)
            request = replace(request, among=Dataset(among.trips, city))
        return _unpack, (self.model.task.name, _saved(self.model), request, self.searches_itself)


def _saved(model: "Model") -> dict[str, bytes]:
    """A model's files by name; none if it is unfitted."""
    from waylore.analysis.model_files import write_model

    if not model.record:
        return {}
    with temporary_file("model") as folder:
        write_model(model, folder)
        paths = [path for path in folder.rglob("*") if path.is_file()]
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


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
