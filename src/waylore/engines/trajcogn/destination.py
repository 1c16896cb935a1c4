"""Where a trip will end: a place, and a choice among the segments where trips have ended."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core.arrays import Ints
from waylore._core.geometry import distance_m
from waylore.engines.trajcogn.classifier import as_shortlist, likeliest
from waylore.engines.trajcogn.embedder import WAVES, waves
from waylore.engines.trajcogn.examples import Examples, as_columns, clock_facts
from waylore.engines.trajcogn.fix_points import trip_examples
from waylore.engines.trajcogn.model import Course, TaskModel
from waylore.engines.trajcogn.network import Batch
from waylore.engines.trajcogn.team import whole, whole_and_own
from waylore.tasks import Dataset, Protocol, TrainingData
from waylore.tasks.destination import HORIZONS, Ends, Questions, any_stage_exam, as_predictions
from waylore.tasks.shortlist import LENGTH, NOTHING
from waylore.trips.clock import local_time

_MOST_ENDS = 20_000
_MOST_STAGED = 50_000
_STEPS_BACK = 3
_RIVALS = 1_500
_SEGMENT_WEIGHT = 0.15
"""Of the cross-entropy, against the distance in typical distances to go."""


class DestinationModel(TaskModel[Questions, Ends]):
    """Answers are the horizon's typical distance to go and, when learning, the end.

    That is metres east and north, and the segment's number among `ends` or NOTHING.
    """

    suffix = " the destination is"

    def course(
        self, history: TrainingData[Questions, Ends], checked: Callable[[int], Ints]
    ) -> Course:
        train, check = history.train_set, history.validation_set
        self._list_ends(train.answers)
        # The unknown stage is the rarer question, so a long history spends less on it.
        some = np.arange(0, len(train.rows), 1 + len(train.rows) // _MOST_STAGED)
        exams = train, any_stage_exam(history.train.take(some), history.seed)
        # With dense fixes one horizon is ten times the other, and would drown it in one unit.
        to_go_m = [
            distance_m(*Ends.of(exam.questions.prefixes)[:2], *exam.answers[:2]) for exam in exams
        ]
        self.arrays["typical_m"] = np.array([max(metres.mean(), 10) for metres in to_go_m])
        examples = Examples.join([self._answered(exam, exam.rows) for exam in exams])
        held = self._answered(check, checked(len(check.rows)))
        return Course(examples, held, outputs=3, labels=len(self.arrays["ends"]))

    def _list_ends(self, ends: Ends) -> None:
        """The commonest last segments, each with the mean of the places where trips ended on it."""
        ids, row, counts = np.unique(ends.segment_id, return_inverse=True, return_counts=True)
        places = [
            np.bincount(row, axis) / counts for axis in self.ground.place(ends.lon, ends.lat).T
        ]
        kept = np.sort(np.argsort(np.where(ids == NOTHING, 0, -counts), kind="stable")[:_MOST_ENDS])
        self.arrays |= {
            "ends": ids[kept],
            "end_places": as_columns(*places)[kept],
            "end_counts": np.where(ids == NOTHING, 0, counts)[kept],
        }

    def _answered(self, exam: Protocol[Questions, Ends], rows: Ints) -> Examples:
        ends, ids = Ends._make(column[rows] for column in exam.answers), self.arrays["ends"]
        lon, lat, segment_id = ends
        label = np.searchsorted(ids, segment_id).clip(max=len(ids) - 1)
        label = np.where((ids[label] == segment_id) & (segment_id != NOTHING), label, NOTHING)
        examples, place = self.examples(exam.questions, rows), self.ground.place(lon, lat)
        return examples._replace(answers=as_columns(examples.answers, place, label))

    def examples(self, questions: Questions, rows: Ints) -> Examples:
        data = Dataset(questions.prefixes.take(rows))
        examples, trips = trip_examples(data, self.ground, self.config.points), data.trips
        first, last = trips.offsets[:-1, None], trips.offsets[1:, None] - 1
        earlier = np.hstack([first, np.maximum(last - np.arange(1, _STEPS_BACK + 1), first)])
        come = examples.places[:, 1:] - self.ground.place(trips.lon[earlier], trips.lat[earlier])
        straight_m = np.hypot(come[..., 0], come[..., 1])
        seconds = trips.time[last] - trips.time[earlier]
        facts = as_columns(
            np.arcsinh(come / 300).reshape(len(rows), -1),
            (come / (straight_m[..., None] + 30)).reshape(len(rows), -1),
            np.log1p(straight_m / 30),
            np.log1p(seconds / 10),
            np.log1p(straight_m / (seconds + 1)),
            np.log(trips.fix_counts),
            np.log1p(data.matched.routes.length_m / 30),
            clock_facts(local_time(trips.departure, trips.timezone)),
            np.full(len(rows), questions.horizon == "any"),
        )
        typical_m = np.full(len(rows), self.arrays["typical_m"][HORIZONS.index(questions.horizon)])
        # The POIs around the last fix are not the destination's, and the paper shows none.
        nothing = pl.repeat("", len(rows), eager=True)
        return examples._replace(facts=facts, destination=nothing, answers=as_columns(typical_m))

    def start(self, course: Course) -> None:
        head, places = self.network.head, torch.from_numpy(self.arrays["end_places"])
        head.label_bias.copy_(self._ends[2])
        # Neighbours begin alike, so what is learnt of one end holds for those around it.
        mix = torch.randn(WAVES, head.labels.shape[1], generator=torch.Generator().manual_seed(0))
        head.labels.copy_(waves(places) @ mix / WAVES)

    @cached_property
    def _ends(self) -> Tensor:
        """[3, ends]: metres east and north, and the log of the count."""
        table = as_columns(self.arrays["end_places"], np.log(self.arrays["end_counts"] + 1e-9))
        return torch.from_numpy(table.T.copy()).to(self.network.task_token)

    def _guess(self, batch: Batch, among: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The place, and the logits of the segments: the nearer to that place, the likelier."""
        (outputs, logits), typical_m = self.outputs(batch, among), batch.answers[:, :1]
        place = batch.places[:, 1] + typical_m * outputs[:, :2]
        with torch.no_grad():
            (east, north, _), (x, y) = self._ends[:, among], place.T[:, :, None]
            squares = (east - x).square_().add_((north - y).square_())
            remoteness = squares.mul_(2 / typical_m**2).log1p_()
        return place, torch.addcmul(logits, remoteness, 3 + outputs[:, 2:], value=-1)

    def loss(self, batch: Batch, training: bool) -> Tensor:
        label = batch.answers[:, 3].long()
        if self.config.sampled_segments:
            # Rivals are drawn as often as trips end there, which is then taken out of the logits.
            drawn = torch.multinomial(self._ends[2].exp(), _RIVALS, True) if training else label[:0]
            labels, own = whole_and_own(label)
            among = torch.cat([labels.clamp(min=0), drawn])
            place, logits = self._guess(batch, among)
            logits = logits - self._ends[2, among].clamp(min=0)
            label = torch.where(label == NOTHING, label, torch.arange(len(labels))[own].to(label))
        else:
            place, logits = self._guess(batch)
        error_m = ((place - batch.answers[:, 1:3]).square().sum(1) + 1).sqrt()
        if not training:
            return whole(error_m).mean()
        nats = nn.functional.cross_entropy(logits, label, ignore_index=NOTHING, reduction="none")
        return whole(error_m / batch.answers[:, 0] + _SEGMENT_WEIGHT * nats).mean()

    def read_out(self, batch: Batch) -> Tensor:
        place, logits = self._guess(batch)
        return torch.cat([place, likeliest(logits)], 1)

    def predict(self, questions: Questions) -> pl.DataFrame:
        found = self.ask(questions, 2 + 2 * LENGTH).astype(float)
        assert self.ground.frame is not None
        lon, lat = self.ground.frame.to_degrees(found[:, 0], found[:, 1])
        return as_predictions(lon, lat, as_shortlist(found[:, 2:], self.arrays["ends"]))


MODEL = DestinationModel
