"""Travel time as a multiple of the route's usual time, read from the task token."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from waylore import ragged
from waylore.arrays import Floats, Ints
from waylore.engines.contract import Effort, Predictor
from waylore.engines.percentiles import Percentiles
from waylore.engines.segment_times import Observed, SegmentTimes, folds
from waylore.engines.state import KnownSegments, load_state, save_state
from waylore.engines.trajcogn.backbone import full_name, load_backbone
from waylore.engines.trajcogn.network import Batch, Config, TrajCogn
from waylore.engines.trajcogn.prompt import TRAVEL_TIME_SUFFIX
from waylore.engines.trajcogn.route_tokens import RouteTokens, tokenise
from waylore.engines.trajcogn.supervision import checkpoint_path, supervise
from waylore.engines.trajcogn.training import Job, Training
from waylore.errors import ModelError
from waylore.geometry import Frame
from waylore.progress import progress
from waylore.tasks import History
from waylore.tasks.travel_time import Questions
from waylore.trips.clock import local_time

_CHUNK = 4_096
_PREDICT_BATCH = 128
_CHECKED = 2_500
"""Validation trips that training is stopped and calibrated by."""
_USUAL_SPREAD = 0.15
_CHANNEL_LIMIT = 6.0
"""In standard deviations: an input far outside training must not give a wild answer."""


class _Examples:
    """Tokenised routes, served in batches."""

    def __init__(self, tokens: RouteTokens, scale: Floats) -> None:
        self.tokens, self.scale = tokens, scale
        self.offsets = ragged.offsets_from(tokens.counts.sum(axis=1))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def batch(self, rows: Ints) -> Batch:
        tokens, (_, items) = self.tokens, ragged.take(self.offsets, rows)
        channels = (tokens.channels[rows] - self.scale[0]) * self.scale[1]
        arrays = (
            tokens.week_hour[rows],
            np.clip(channels, -_CHANNEL_LIMIT, _CHANNEL_LIMIT),
            tokens.segments[items].astype(np.int64),
            tokens.weights[items],
            ragged.offsets_from(tokens.counts[rows].ravel())[:-1],
        )
        return Batch(*map(torch.from_numpy, arrays))

    def forward(self, network: TrajCogn, rows: Ints) -> tuple[Tensor, Tensor]:
        """Seconds, and the expected error of their logarithm."""
        ratio, spread = torch.exp(0.25 * network(self.batch(rows))).unbind(1)
        return torch.from_numpy(self.tokens.usual_s[rows]) * ratio, _USUAL_SPREAD * spread

    @torch.no_grad()
    def predict(self, network: TrajCogn) -> Floats:
        """[2, routes]: the same as `forward`."""
        batches = np.array_split(np.arange(len(self)), -(-len(self) // _PREDICT_BATCH))
        return torch.cat([torch.stack(self.forward(network, rows)) for rows in batches], 1).numpy()


@dataclass(frozen=True, eq=False)
class TravelTimeModel(Predictor[Questions, Floats]):
    """The network, and what turns a route into its input."""

    config: Config
    network: TrajCogn
    times: SegmentTimes
    frame: Frame
    scale: Floats
    """[2, channels]: the training mean, and one over the standard deviation."""
    percentiles: Percentiles
    steps: int

    @classmethod
    def fit(cls, history: History[Questions, Floats], effort: Effort) -> Self:
        config, matched = (
            Config(full_name(effort.backbone or Config.backbone)),
            history.train.matched,
        )
        pretrained = load_backbone(config, TRAVEL_TIME_SUFFIX)
        start = time.monotonic()  # a download is not training
        frame = Frame.around(matched.trips.lon, matched.trips.lat)
        times, tokens, actual_s = _training_set(history, frame, config)
        deviation = tokens.channels.std(axis=(0, 1), dtype=float)
        gain = np.where(deviation > 1e-4, 1 / np.maximum(deviation, 0.1), 0)
        scale = np.stack([tokens.channels.mean(axis=(0, 1), dtype=float), gain], dtype=np.float32)
        with torch.random.fork_rng():
            torch.manual_seed(history.seed)
            network = TrajCogn(config, pretrained, len(times.known) + 1, scale.shape[1], 2)

        exam = history.validation_exam
        checked = np.random.default_rng(history.seed).permutation(len(exam.rows))[:_CHECKED]
        held = _Examples(
            RouteTokens.join(list(_tokens(exam.questions, checked, times, frame, config))), scale
        )
        job = _job(network, _Examples(tokens, scale), actual_s, held, exam.answers[checked])
        inputs = (*tokens, actual_s, *held.tokens, exam.answers[checked])
        checkpoint = checkpoint_path((config, pretrained.digest, effort, history.seed), inputs)
        supervise(training := Training(job, history.seed), effort, start, checkpoint)
        network.merge()
        seconds, spread = held.predict(network)
        percentiles = Percentiles.calibrate(seconds, spread, exam.answers[checked])
        return cls(config, network, times, frame, scale, percentiles, training.step)

    def predict(self, questions: Questions) -> pl.DataFrame:
        questions, rows = questions.routed(self.times.router), np.arange(len(questions))
        results: list[Floats] = [np.empty((2, 0))]
        with progress("Predicting by trajcogn", len(rows)) as advance:
            for tokens in _tokens(questions, rows, self.times, self.frame, self.config):
                results.append(_Examples(tokens, self.scale).predict(self.network))
                advance(len(tokens.usual_s))
        seconds, spread = np.concatenate(results, axis=1)
        return self.percentiles.frame(seconds, spread)

    def save(self, folder: Path) -> None:
        facts = {
            "config": asdict(self.config),
            "backbone_digest": self.network.digest,
            "frame": self.frame,
            "percentiles": self.percentiles,
            "steps": self.steps,
        }
        save_state(folder, self.times.arrays() | {"scale": self.scale}, facts)
        weights = {name: weight.detach() for name, weight in self.network.trained().items()}
        (folder / "weights.safetensors").write_bytes(save(weights))

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        config = Config(**facts["config"])
        times, scale = SegmentTimes.from_arrays(arrays), arrays["scale"]
        pretrained = load_backbone(config, TRAVEL_TIME_SUFFIX)
        if pretrained.digest != facts["backbone_digest"]:
            raise ModelError(f"{config.backbone} has other weights than {folder} was fitted on.")
        network = TrajCogn(config, pretrained, len(times.known) + 1, scale.shape[1], 2)
        saved = load_file(folder / "weights.safetensors")
        for name, weight in network.trained().items():
            weight.detach().copy_(saved[name])
        network.merge()
        frame, percentiles = Frame(*facts["frame"]), Percentiles(*facts["percentiles"])
        return cls(config, network, times, frame, scale, percentiles, facts["steps"])

    def settings(self) -> dict[str, Any]:
        return {**asdict(self.config), "steps": self.steps}


def _tokens(
    questions: Questions, rows: Ints, times: SegmentTimes, frame: Frame, config: Config
) -> Iterator[RouteTokens]:
    for start in range(0, len(rows), _CHUNK):
        chunk = rows[start : start + _CHUNK]
        routes = questions.routes.take(chunk)
        clock = local_time(questions.departure[chunk], questions.timezone)
        yield tokenise(questions.city, routes, clock, times, frame, config.route_tokens)


def _training_set(
    history: History[Questions, Floats], frame: Frame, config: Config
) -> tuple[SegmentTimes, RouteTokens, Floats]:
    """Usual times from all training trips; and those trips, on times that never saw them."""
    matched, exam = history.train.matched, history.train_exam
    city, observed = matched.city, Observed.of(matched)
    known, tokens, answers = KnownSegments.among(city, matched.routes.segment), [], []
    for held, others in folds(matched):
        times = SegmentTimes.learn(city, known, observed.where(others))
        tokens += list(_tokens(exam.questions, np.flatnonzero(held), times, frame, config))
        answers.append(exam.answers[held])
    return (
        SegmentTimes.learn(city, known, observed),
        RouteTokens.join(tokens),
        np.concatenate(answers),
    )


def _job(
    network: TrajCogn, examples: _Examples, actual_s: Floats, held: _Examples, held_s: Floats
) -> Job:
    typical_s = float(actual_s.mean())

    def loss(rows: Ints) -> Tensor:
        seconds, spread = examples.forward(network, rows)
        actual = torch.from_numpy(actual_s[rows])
        miss = torch.log(actual / seconds.detach()).abs()
        # Absolute error, and the likelihood of that error under a Laplace law of this spread.
        surprise = (miss / spread + spread.log()).mean()
        return (seconds - actual).abs().mean() / typical_s + 0.02 * surprise

    def validate() -> float:
        return float(np.abs(held.predict(network)[0] - held_s).mean())

    return Job(list(network.trained().values()), len(examples), loss, validate)


MODEL = TravelTimeModel
