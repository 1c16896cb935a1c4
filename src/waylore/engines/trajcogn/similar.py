"""Similarity as the nearness of embeddings.

Without the part `contrast`, an embedding is the pretrained hidden state of the task token, scaled
to rank by cosine as in the paper. With it, a head learns to bring the two halves of a trip
together among near rivals.
"""

from collections.abc import Callable
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core.arrays import Floats, Ints
from waylore.engines.common.spatial import block_order
from waylore.engines.trajcogn.examples import Examples, as_columns
from waylore.engines.trajcogn.fix_points import Steps, trip_examples
from waylore.engines.trajcogn.model import Course, TaskModel
from waylore.engines.trajcogn.network import Batch
from waylore.engines.trajcogn.outlines import SKETCH, STAGES, sketches, stages
from waylore.engines.trajcogn.presets import Config
from waylore.engines.trajcogn.team import whole
from waylore.tasks import Dataset, TrainingData
from waylore.tasks.similar.questions import Questions, Targets, half, rankings
from waylore.tasks.tracks import track_length_m

_LEARNT = 48
_RIVALS = 16
"""Neighbouring trips that are trained on together, since far ones teach nothing."""
_CROWD = 8_000
"""They are neighbours among so many. Among more, they would be too alike to tell apart."""
_MOST_TRIPS = 160_000
_UNMAPPED_EVERY = 8
"""The map is optional in this task, so one crowd in so many is learnt without it."""
_UNIT_M = 200.0
_SKETCH_WEIGHT = 3.0
_SHARPNESS = 2.0
_SEARCHED_PAIRS = 20_000_000


class SimilarModel(TaskModel[Questions, Targets]):
    """Examples alternate between a trip's odd and even fixes. Answers hold a fixed description."""

    suffix = " this trajectory is like"

    @classmethod
    def pretraining_share(cls, config: Config) -> float:
        return super().pretraining_share(config) if config.has("contrast") else 1.0

    def course(
        self, history: TrainingData[Questions, Targets], checked: Callable[[int], Ints]
    ) -> Course:
        random = np.random.default_rng(history.seed)
        rivals = min(_RIVALS, len(history.train))
        most = _MOST_TRIPS if self.config.has("contrast") else rivals
        train = random.permutation(len(history.train))[
            : min(most, len(history.train) // rivals * rivals)
        ]
        crowds = [
            history.train.take(rows) for rows in np.split(train, range(_CROWD, len(train), _CROWD))
        ]
        pairs = [self._pairs(crowd, rivals) for crowd in crowds]
        if self.ground.mapped:
            pairs += [
                self._pairs(Dataset(crowd.trips), rivals) for crowd in crowds[::_UNMAPPED_EVERY]
            ]
        held = self._pairs(history.validation.take(checked(len(history.validation))), rivals)
        return Course(Examples.join(pairs), held, _LEARNT + 1, together=2 * rivals)

    def _pairs(self, data: Dataset, rivals: int) -> Examples:
        order = block_order(stages(data.trips, self.ground).reshape(len(data), -1), rivals)
        halves = half(data, np.repeat(order, 2), np.tile([0, 1], len(order)))
        return self.examples(halves, np.arange(len(halves)))

    def prepared(self, questions: Questions | Dataset) -> Dataset:
        return self.ground.view(questions if isinstance(questions, Dataset) else questions.queries)

    def examples(self, questions: Dataset, rows: Ints) -> Examples:
        data = questions.take(rows)
        trips, outline = data.trips, stages(data.trips, self.ground)
        step_s = Steps(trips, np.arange(len(trips.lon)), trips.offsets).seconds
        second, last = (
            np.minimum(trips.offsets[:-1] + 1, trips.offsets[1:] - 1),
            trips.offsets[1:] - 1,
        )
        facts = as_columns(
            np.arcsinh(np.diff(outline, axis=1) / _UNIT_M).reshape(len(rows), -1),
            np.log1p(as_columns(trips.duration_s, step_s[second], step_s[last]) / 10),
            np.log1p(track_length_m(trips) / 30),
            np.log(trips.fix_counts),
        )
        plain = outline.reshape(len(rows), -1) / (_UNIT_M * np.sqrt(STAGES))
        examples = trip_examples(data, self.ground, self.config.points)
        return examples._replace(
            facts=facts, answers=as_columns(plain, sketches(data, self.ground))
        )

    def read_out(self, batch: Batch) -> Tensor:
        if not self.config.has("contrast"):
            return nn.functional.normalize(self.network(batch).hidden)
        outputs = self.outputs(batch)[0]
        plain, sketch = torch.split(batch.answers, [2 * STAGES, SKETCH], 1)
        learnt = outputs[:, 1:] + nn.functional.pad(plain, (0, _LEARNT - 2 * STAGES))
        return torch.cat([learnt, sketch * (_SKETCH_WEIGHT + outputs[:, :1])], 1)

    def loss(self, batch: Batch, training: bool) -> Tensor:
        vectors = whole(self.read_out(batch))
        apart = ((vectors[::2, None] - vectors[None, 1::2]).square().sum(2) + 0.1).sqrt()
        own = torch.arange(len(apart), device=apart.device)
        both_ways = -_SHARPNESS * torch.cat([apart, apart.T])
        return nn.functional.cross_entropy(both_ways, own.repeat(2))

    def embed(self, questions: Questions | Dataset) -> Floats:
        width = _LEARNT + SKETCH if self.config.has("contrast") else len(self.network.task_token)
        return self.ask(questions, width)

    @cached_property
    def _indexes(self) -> WeakKeyDictionary[Dataset, tuple[Tensor, Tensor]]:
        return WeakKeyDictionary()

    def _located(self, data: Dataset) -> tuple[Tensor, Tensor]:
        """Embeddings and their squared lengths, in a precision that lasts across a continent."""
        vectors = torch.from_numpy(self.embed(data)).double()
        return vectors, vectors.square().sum(1)

    def predict(self, questions: Questions) -> pl.DataFrame:
        top = min(questions.top, len(questions.among) - questions.own)
        if not len(questions) or top < 1:
            return rankings(np.empty((len(questions), 0), int), np.empty((len(questions), 0)))
        if questions.among not in self._indexes:
            self._indexes[questions.among] = self._located(questions.among)
        among, theirs = index = self._indexes[questions.among]
        (queries, ours), found = index if questions.own else self._located(questions.queries), []
        for rows in torch.split(
            torch.from_numpy(questions.rows), _SEARCHED_PAIRS // len(among) + 1
        ):
            squares = torch.addmm(theirs, queries[rows], among.T, alpha=-2)
            if questions.own:
                squares[torch.arange(len(rows)), rows] = torch.inf
            found.append(squares.topk(top, largest=False))
        best, matches = (torch.cat(column) for column in zip(*found, strict=True))
        distance = (best + ours[questions.rows][:, None]).clamp(min=0).sqrt()
        return rankings(matches.numpy(), 1 / (1 + distance.numpy()))


MODEL = SimilarModel
