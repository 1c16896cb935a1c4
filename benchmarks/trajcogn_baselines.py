"""Two of the paper's baselines, written from their descriptions: t2vec and a BERT-style encoder.

Both read grid cells. Half of the budget pretrains them, and half tunes them with an MLP; `similar`
has no tuning. For travel time the cells are taken along the route, since a token for each fix would
give the time away.
"""

import time

import numpy as np
import polars as pl
import torch
from torch import nn

from waylore._core import ragged
from waylore._core.geometry import LocalProjection
from waylore.engines.trajcogn.classes import as_shortlist, top_classes
from waylore.engines.trajcogn.compact.inputs import Vocabulary, cell_keys, to_plane
from waylore.engines.trajcogn.compact.network import reduced_precision, tensor
from waylore.engines.trajcogn.config import CompactParams
from waylore.engines.trajcogn.examples import clock_features
from waylore.engines.trajcogn.hardware import device
from waylore.engines.trajcogn.layers import FOURIER_FEATURES, fourier_features
from waylore.engines.trajcogn.training import StoppingRule, Trainer, TrainingObjective
from waylore.tasks import driver
from waylore.tasks.similar import rankings
from waylore.tasks.tracks import along_routes

WIDTH, TOKENS, CELL_M, STRETCH_M = 128, 24, 100, 200
PARAMS = CompactParams(batch=128, rate=2e-3)


class Cells:
    """Up to TOKENS places of each trip, evenly thinned and then padded."""

    def __init__(self, offsets, place, clock=None):
        counts = np.diff(offsets)
        self.counts = np.minimum(counts, TOKENS)
        rank = np.minimum(np.arange(TOKENS), self.counts[:, None] - 1)
        spread = rank * (counts - 1)[:, None] // np.maximum(self.counts - 1, 1)[:, None]
        self.place = place[offsets[:-1, None] + spread]
        self.clock = np.zeros((len(counts), 13)) if clock is None else np.nan_to_num(clock)

    @classmethod
    def of_trips(cls, trips, frame):
        clock = clock_features(trips.local_time(trips.departure))
        return cls(trips.offsets, to_plane(frame, trips.lon, trips.lat), clock)

    @classmethod
    def of_routes(cls, questions, frame):
        routes = questions.routes
        counts = (routes.length_m // STRETCH_M).astype(int) + 2
        offsets, rank = ragged.spans(0 * counts, counts)
        route = ragged.owners(offsets)
        along_m = rank / (counts - 1)[route] * routes.length_m[route]
        place = to_plane(frame, *along_routes(questions.city, routes, route, along_m))
        return cls(offsets, place, clock_features(questions.clock))


class Network(nn.Module):
    """Fourier features make near cells alike, where t2vec pretrains them on neighbours."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.near = vocabulary, nn.Linear(FOURIER_FEATURES, WIDTH)
        self.cell = nn.Parameter(torch.zeros(len(vocabulary), 32))
        self.widen = nn.Linear(32, WIDTH, bias=False)

    def embed(self, place):
        rows = tensor(self.vocabulary.rows(cell_keys(place, CELL_M)))
        centre = ((place.real // CELL_M + 1j * (place.imag // CELL_M)) * CELL_M).astype(place.dtype)
        own = self.widen(nn.functional.embedding(rows, self.cell, 0))
        return own + self.near(fourier_features(tensor(centre)))

    def nats(self, states, place):
        """Among some of the batch's cells, with t2vec's credit for a cell near the right one."""
        some = torch.randperm(len(place))[:512].numpy()
        logits = states[tensor(some)] @ self.embed(place[some]).T / 4
        credit = (-tensor(np.abs(place[some, None] - place[some])) / CELL_M).softmax(1)
        return nn.functional.cross_entropy(logits.float(), credit)


class T2vec(Network):
    """A GRU decoder rebuilds a trip from the code of a thinned and displaced copy."""

    def __init__(self, vocabulary):
        super().__init__(vocabulary)
        self.encoder, self.decoder = (nn.GRU(WIDTH, WIDTH, batch_first=True) for _ in range(2))
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, place, counts):
        return self.encoder(self.embed(place))[0][torch.arange(len(counts)), tensor(counts - 1)]

    def pretraining_loss(self, place, counts):
        real = np.arange(place.shape[1]) < counts[:, None]
        kept = real & (torch.rand(place.shape).numpy() > 0.6 * torch.rand(len(place), 1).numpy())
        kept[:, 0] = True
        thinned = np.take_along_axis(place, np.argsort(~kept, axis=1, kind="stable"), 1)
        noise = 30 * torch.randn(place.shape, dtype=torch.complex64).numpy()
        code = self(thinned + noise, kept.sum(axis=1))
        before = nn.functional.pad(self.embed(place[:, :-1]), (0, 0, 1, 0))
        return self.nats(self.out(self.decoder(before, code[None])[0][tensor(real)]), place[real])


class Bert(Network):
    """Two bidirectional layers fill in masked cells."""

    def __init__(self, vocabulary):
        super().__init__(vocabulary)
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 2 * WIDTH, 0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), False)
        self.position = nn.Parameter(0.2 * torch.randn(2, TOKENS, WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)

    def states(self, place, counts, masked=False):
        left = counts[:, None] - 1 - np.arange(place.shape[1])
        tokens = self.embed(place) * tensor(np.broadcast_to(1.0 - masked, place.shape))[..., None]
        tokens = (
            tokens + self.position[0, : place.shape[1]] + self.position[1][tensor(left.clip(0))]
        )
        with torch.autocast("cpu", enabled=False):  # its attention is slower in bfloat16
            return self.layers(tokens.float(), src_key_padding_mask=tensor(left < 0)), left >= 0

    def forward(self, place, counts):
        states, real = self.states(place, counts)
        return (states * tensor(real)[..., None]).sum(1) / tensor(counts)[:, None]

    def pretraining_loss(self, place, counts):
        masked = torch.rand(place.shape).numpy() < 0.2
        states, real = self.states(place, counts, masked)
        return self.nats(self.out(states[tensor(masked & real)]), place[masked & real])


def train(network, shares, loss, budget_s):
    def of(share, is_training):
        def run(rows):
            with reduced_precision(network.train(is_training)):
                return loss(share, rows)

        return min(len(shares[share].counts), 10**9 if is_training else 1_500), run

    objective = TrainingObjective(list(network.parameters()), *of(0, True), *of(1, False))
    for _ in Trainer(objective, PARAMS, 0).train(StoppingRule(time.monotonic(), budget_s)):
        pass
    network.eval()


def batch(cells, rows):
    return cells.place[rows, : cells.counts[rows].max()], cells.counts[rows]


@torch.no_grad()
def every_row(cells, answer):
    size = len(cells.counts)
    return torch.cat(
        [answer(rows) for rows in np.array_split(np.arange(size), size // 256 + 1)]
    ).cpu()


def fit(kind, training, budget_s):
    """A function from the questions of the task's main protocol to its predictions."""
    name, trips = training.task.name, training.train.trips
    frame = LocalProjection.around(trips.lon, trips.lat)
    torch.manual_seed(training.seed)
    whole = [Cells.of_trips(data.trips, frame) for data in (training.train, training.validation)]
    network = kind(
        Vocabulary.of(
            frame, [cell_keys(to_plane(frame, trips.lon, trips.lat), CELL_M)], np.empty(0, int)
        )
    )
    pretext = lambda share, rows: network.pretraining_loss(*batch(whole[share], rows))  # noqa: E731
    train(network.to(device()), whole, pretext, budget_s / (1 if name == "similar" else 2))
    if name == "similar":
        return lambda questions: _search(network, frame, questions)
    return _tuned(network, frame, training, budget_s / 2)


def _search(network, frame, questions):
    sides = (Cells.of_trips(data.trips, frame) for data in (questions.queries, questions.among))
    ours, theirs = (
        every_row(one, lambda rows, one=one: network(*batch(one, rows))) for one in sides
    )
    scores, matches = (nn.functional.normalize(ours) @ nn.functional.normalize(theirs).T).topk(
        questions.top
    )
    return rankings(matches.numpy(), scores.numpy())


def _tuned(network, frame, training, budget_s):
    name, sets = training.task.name, (training.train_set, training.validation_set)

    def cells_of(questions):
        if name == "travel-time":
            return Cells.of_routes(questions, frame)
        return Cells.of_trips(getattr(questions, "prefixes", questions).trips, frame)

    shares = [cells_of(one.questions) for one in sets]
    if name == "driver":
        classes = driver.distinct_drivers(sets[0].answers)
        targets = [tensor(driver.encode_drivers(one.answers, classes)) for one in sets]
    elif name == "destination":
        ends = (to_plane(frame, one.answers.lon, one.answers.lat) for one in sets)
        targets = [
            tensor(end - cells.place[:, -1]) / 500 for end, cells in zip(ends, shares, strict=True)
        ]
    else:
        targets = [tensor(one.answers[:, None]) / 500 for one in sets]
    outputs = len(classes) if name == "driver" else targets[0].shape[1]
    head = nn.Sequential(nn.Linear(WIDTH + 14, 256), nn.ReLU(), nn.Linear(256, outputs)).to(
        device()
    )

    def answer(cells, rows):
        length = np.abs(np.diff(cells.place[rows])).sum(axis=1, keepdims=True) / 3_000
        known = tensor(np.hstack([cells.clock[rows], length]))
        return head(torch.cat([network(*batch(cells, rows)), known], 1)).float()

    def loss(share, rows):
        found, target = answer(shares[share], rows), targets[share][tensor(rows)]
        if name == "driver":
            return nn.functional.cross_entropy(found, target, ignore_index=-1)
        return (found - target).norm(dim=1).mean()

    train(nn.ModuleList([network, head]), shares, loss, budget_s)

    def predict(questions):
        cells = cells_of(questions)
        found = every_row(cells, lambda rows: answer(cells, rows))
        if name == "driver":
            top = as_shortlist(top_classes(found).numpy(), np.arange(len(classes)))
            return driver.as_predictions(classes, top)
        found = 500 * found.double().numpy()
        if name == "travel-time":
            return pl.DataFrame({"seconds": found[:, 0]})
        end = cells.place[:, -1] + found @ [1, 1j]
        return pl.DataFrame(
            dict(zip(("lon", "lat"), frame.to_degrees(end.real, end.imag), strict=True))
        )

    return predict
