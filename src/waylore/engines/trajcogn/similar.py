"""Similar trips, by the distance between embeddings.

With the part `contrast`, the head is trained by a contrastive loss to match a trip's odd fixes to
its even ones. Without it, an embedding is the pretrained hidden state of the task token,
normalised to rank by cosine as in the paper.
"""

from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core.arrays import Floats, Ints
from waylore.engines.common.spatial import block_order
from waylore.engines.trajcogn.config import Hyperparameters
from waylore.engines.trajcogn.distributed import gather
from waylore.engines.trajcogn.estimator import FineTuningSet, TrajCognEstimator
from waylore.engines.trajcogn.examples import Kinematics, TripExamples, as_columns, trip_examples
from waylore.engines.trajcogn.network import PromptBatch
from waylore.tasks import Dataset, TrainingData
from waylore.tasks.similar import SimilarQuestions, SimilarTargets, alternate_fixes, rankings
from waylore.tasks.tracks import along_routes, along_tracks, track_length_m
from waylore.trips import Trips

_LEARNT_WIDTH = 48
_GROUP_TRIPS = 16
"""Nearby trips that share a batch as hard negatives, since distant ones teach nothing."""
_POOL_TRIPS = 8_000
"""Groups are formed within pools of this size. In larger ones, trips would be too alike."""
_MAX_TRIPS = 160_000
_UNMAPPED_EVERY = 8
"""The map is optional in this task, so one pool in this many is also learnt without it."""
_UNIT_M = 200.0
_INVERSE_TEMPERATURE = 2.0
_SEARCH_CHUNK_PAIRS = 20_000_000
_WAYPOINTS = 9
_SKETCH_WIDTH = 192
_SKETCH_WEIGHT = 3.0
_SKETCH_SAMPLES = 32
_SKETCH_BANDWIDTH_M = 120.0
_SKETCH_CHUNK_TRIPS = 1_024


class TrajCognSimilar(TrajCognEstimator[SimilarQuestions, SimilarTargets]):
    """The targets are a trip's waypoints and sketch: a fixed embedding that the head refines."""

    suffix = " this trajectory is like"

    @classmethod
    def pretraining_share(cls, params: Hyperparameters) -> float:
        return super().pretraining_share(params) if params.has("contrast") else 1.0

    def fine_tuning_set(
        self, training: TrainingData[SimilarQuestions, SimilarTargets]
    ) -> FineTuningSet:
        data, held = training.train, training.validation
        group = min(_GROUP_TRIPS, len(data))
        size = min(_MAX_TRIPS if self.params.has("contrast") else group, len(data) // group * group)
        order = np.random.default_rng(training.seed).permutation(len(data))[:size]
        pools = [data.take(rows) for rows in np.split(order, range(_POOL_TRIPS, size, _POOL_TRIPS))]
        if self.space.mapped:
            pools += [Dataset(pool.trips) for pool in pools[::_UNMAPPED_EVERY]]
        train = TripExamples.concat([self._pairs(pool, group) for pool in pools])
        validation = self._pairs(held.take(self.validation_rows(len(held), training.seed)), group)
        return FineTuningSet(train, validation, _LEARNT_WIDTH + 1, group_size=2 * group)

    def _pairs(self, data: Dataset, group: int) -> TripExamples:
        """The two halves of each trip in turn, with the trips in groups of neighbours."""
        order = block_order(self._waypoints(data.trips).reshape(len(data), -1), group)
        halves = alternate_fixes(data, np.repeat(order, 2), np.tile([0, 1], len(order)))
        return self.examples(halves, np.arange(len(halves)))

    def preprocess(self, questions: SimilarQuestions | Dataset) -> Dataset:
        return self.space.view(questions if isinstance(questions, Dataset) else questions.queries)

    def examples(self, questions: Dataset, rows: Ints) -> TripExamples:
        data = questions.take(rows)
        trips, waypoints = data.trips, self._waypoints(data.trips)
        step_s = Kinematics(trips, slice(None), trips.offsets).seconds
        last = trips.offsets[1:] - 1
        second = np.minimum(trips.offsets[:-1] + 1, last)
        features = as_columns(
            np.arcsinh(np.diff(waypoints, axis=1) / _UNIT_M).reshape(len(rows), -1),
            np.log1p(as_columns(trips.duration_s, step_s[second], step_s[last]) / 10),
            np.log1p(track_length_m(trips) / 30),
            np.log(trips.fix_counts),
        )
        scaled = waypoints.reshape(len(rows), -1) / (_UNIT_M * np.sqrt(_WAYPOINTS))
        examples = trip_examples(data, self.space, self.params.points)
        return examples._replace(features=features, targets=as_columns(scaled, self._sketch(data)))

    def _waypoints(self, trips: Trips) -> Floats:
        """[trips, waypoints, 2]: places at equal shares of a trip's time, or else of its fixes."""
        counts, timed = trips.fix_counts, trips.duration_s > 0
        rank = np.arange(len(trips.time)) - np.repeat(trips.offsets[:-1], counts)
        elapsed = trips.time - np.repeat(trips.at_start(trips.time), counts)
        clock = np.where(np.repeat(timed, counts), elapsed, rank)
        span = np.where(timed, trips.duration_s, np.maximum(counts - 1, 1))
        # One interpolation serves all trips, laid end to end with a gap after each.
        start = 2.0 * np.arange(len(trips))
        clock = clock / np.repeat(span, counts) + np.repeat(start, counts)
        at = start[:, None] + np.linspace(0, 1, _WAYPOINTS) * (counts > 1)[:, None]
        lon, lat = np.interp(at, clock, trips.lon), np.interp(at, clock, trips.lat)
        return self.space.to_metres(lon, lat)

    def _sketch(self, data: Dataset) -> Floats:
        """Unit vectors whose dot product is about the share of streets that two trips share."""
        trip = np.repeat(np.arange(len(data)), _SKETCH_SAMPLES)
        share = np.tile((np.arange(_SKETCH_SAMPLES) + 0.5) / _SKETCH_SAMPLES, len(data))
        lon, lat = along_tracks(data.trips, trip, share)
        if data.map is not None:
            routes, routed = data.matched.routes, data.matched.whole[trip]
            along_m = (share * routes.length_m[trip])[routed]
            lon[routed], lat[routed] = along_routes(data.map, routes, trip[routed], along_m)
        # Fourier features of a Gaussian kernel, with frequencies on a golden-angle spiral.
        index = torch.arange(_SKETCH_WIDTH // 2)
        radius = (-2 * torch.log((index + 0.5) / len(index))).sqrt() / _SKETCH_BANDWIDTH_M
        frequency = torch.stack([(2.39996 * index).cos(), (2.39996 * index).sin()]) * radius
        places = torch.from_numpy(self.space.to_metres(lon, lat)).view(-1, _SKETCH_SAMPLES, 2)
        phases = (chunk @ frequency for chunk in torch.split(places, _SKETCH_CHUNK_TRIPS))
        sums = [torch.cat([phase.sin().sum(1), phase.cos().sum(1)], 1) for phase in phases]
        return nn.functional.normalize(torch.cat(sums)).numpy()

    def decode(self, batch: PromptBatch) -> Tensor:
        if not self.params.has("contrast"):
            return nn.functional.normalize(self.network(batch).hidden)
        outputs = self.outputs(batch)[0]
        waypoints, sketch = torch.split(batch.targets, [2 * _WAYPOINTS, _SKETCH_WIDTH], 1)
        learnt = outputs[:, 1:] + nn.functional.pad(waypoints, (0, _LEARNT_WIDTH - 2 * _WAYPOINTS))
        return torch.cat([learnt, sketch * (_SKETCH_WEIGHT + outputs[:, :1])], 1)

    def loss(self, batch: PromptBatch, is_training: bool) -> Tensor:
        vectors = gather(self.decode(batch))
        distance = ((vectors[::2, None] - vectors[None, 1::2]).square().sum(2) + 0.1).sqrt()
        partner = torch.arange(len(distance), device=distance.device)
        logits = -_INVERSE_TEMPERATURE * torch.cat([distance, distance.T])
        return nn.functional.cross_entropy(logits, partner.repeat(2))

    def embed(self, questions: SimilarQuestions | Dataset) -> Floats:
        if not self.params.has("contrast"):
            return self.infer(questions, len(self.network.task_token))
        return self.infer(questions, _LEARNT_WIDTH + _SKETCH_WIDTH)

    @cached_property
    def _indexes(self) -> WeakKeyDictionary[Dataset, tuple[Tensor, Tensor]]:
        return WeakKeyDictionary()

    def _index(self, data: Dataset) -> tuple[Tensor, Tensor]:
        """Embeddings and their squared norms, in float64 to stay exact across a continent."""
        vectors = torch.from_numpy(self.embed(data)).double()
        return vectors, vectors.square().sum(1)

    def predict(self, questions: SimilarQuestions) -> pl.DataFrame:
        top = min(questions.top, len(questions.among) - questions.own)
        if not len(questions) or top < 1:
            return rankings(np.empty((len(questions), 0), int), np.empty((len(questions), 0)))
        if questions.among not in self._indexes:
            self._indexes[questions.among] = self._index(questions.among)
        among, among_norms = index = self._indexes[questions.among]
        queries, query_norms = index if questions.own else self._index(questions.queries)
        chunk, nearest = _SEARCH_CHUNK_PAIRS // len(among) + 1, []
        for rows in torch.split(torch.from_numpy(questions.rows), chunk):
            squares = torch.addmm(among_norms, queries[rows], among.T, alpha=-2)
            if questions.own:
                squares[torch.arange(len(rows)), rows] = torch.inf
            nearest.append(squares.topk(top, largest=False))
        best, matches = (torch.cat(column) for column in zip(*nearest, strict=True))
        distance = (best + query_norms[questions.rows][:, None]).clamp(min=0).sqrt()
        return rankings(matches.numpy(), 1 / (1 + distance.numpy()))
