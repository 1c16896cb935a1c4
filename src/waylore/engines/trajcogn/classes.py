"""What the classifiers of all presets share: their classes, and features of whole trips."""

from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore.engines.base import Estimator
from waylore.engines.common.state import KnownSegments, flatten, unflatten
from waylore.engines.common.trip_statistics import (
    BIN_COUNTS,
    FleetProfile,
    QuantileBins,
    driving_features,
)
from waylore.engines.trajcogn.examples import (
    Kinematics,
    as_columns,
    clock_features,
)
from waylore.matching import MatchedTrips
from waylore.tasks.legs import downsample
from waylore.tasks.top_k import NO_LABEL, TOP_K, TopK
from waylore.trips import Trips

Q = TypeVar("Q")

_CLASSES_FILE = "names.parquet"
INTERVALS_S = (4.0, 15.0, 60.0)
"""Legs are thinned to the first, so that devices look alike. The others augment training."""
_SPEED_EDGES_MPS = (0.3, 0.7, 1.1, 1.5, 2, 3, 4, 5, 6.5, 8, 10, 13, 16, 20, 26, 35)
_ACCELERATION_EDGES_MPS2 = (0.02, 0.05, 0.1, 0.2, 0.35, 0.6, 1)
_TURN_EDGES_RAD = (0.02, 0.06, 0.15, 0.4, 1)
_INTERVAL_EDGES_S = (10, 30, 100)


class NamedClasses(Estimator[Q, pl.Series]):
    """Listed before a preset's estimator among the bases, it adds the classes to its files."""

    classes: pl.Series

    def as_modes(self, top: TopK) -> pl.DataFrame:
        mode = self.classes.gather(top.labels[:, 0])
        return pl.DataFrame({"mode": mode, "probability": top.probability[:, 0]})

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.classes.to_frame().write_parquet(folder / _CLASSES_FILE)

    @classmethod
    def load(cls, folder: Path) -> Self:
        model = super().load(folder)
        model.classes = pl.read_parquet((folder / _CLASSES_FILE).read_bytes()).to_series()
        return model


def top_classes(logits: Tensor) -> Tensor:
    """[B, 2 * LENGTH]: the indices of the likeliest classes, then their probabilities."""
    probability, index = nn.functional.pad(logits.softmax(1), (0, TOP_K), value=-1).topk(TOP_K)
    return torch.cat([index, probability], 1)


def as_shortlist(top: Floats, labels: Ints) -> TopK:
    """From rows of `top_classes`, and the label that each index stands for."""
    index, probability = np.split(top.astype(float), 2, axis=1)
    chosen = np.append(labels, [NO_LABEL] * TOP_K)[index.astype(np.int64)]
    return TopK(chosen, np.where(chosen == NO_LABEL, 0, probability))


def fleet_arrays(matched: MatchedTrips, known: KnownSegments) -> dict[str, Array]:
    """What `driver_features` needs to know of the training trips."""
    fleet = FleetProfile.of(matched, known)
    measured, _ = driving_features(matched, known, fleet)
    bins = {name: QuantileBins.of(measured[name].value, n) for name, n in BIN_COUNTS.items()}
    return flatten({"traffic": fleet, **bins})


def driver_features(
    matched: MatchedTrips, known: KnownSegments, arrays: dict[str, Array]
) -> Floats:
    """How a trip's intervals, speeds and road offsets differ from the fleet's."""
    trips, fleet = matched.trips, unflatten(arrays, "traffic", FleetProfile)
    measured, numeric = driving_features(matched, known, fleet)
    clock = trips.local_time(trips.departure)
    # Half-days from four o'clock, when taxi shifts change.
    shift = (clock.weekday * 24 + clock.hour - 4) % 168 // 12
    features = [numeric, clock_features(clock), shift[:, None] == np.arange(14)]
    for name, (trip, value) in measured.items():
        bins = unflatten(arrays, name, QuantileBins)
        features.append(bins.excess(trip, np.digitize(value, bins.edges), len(trips)))
    return as_columns(*features)


def leg_features(legs: Trips) -> Floats:
    """Histograms of each leg's motion."""
    step, leg = Kinematics(legs, slice(None), legs.offsets), ragged.owners(legs.offsets)
    seconds, duration_s = np.nan_to_num(step.seconds), np.maximum(legs.duration_s, 1)

    def histogram(values: Floats, edges: tuple[float, ...]) -> Floats:
        """The root of the share of each leg's time in each bin."""
        cell = leg * (len(edges) + 1) + np.digitize(np.abs(np.nan_to_num(values)), edges)
        spent_s = np.bincount(cell, seconds, len(legs) * (len(edges) + 1))
        return np.asarray(np.sqrt(spent_s.reshape(len(legs), -1) / duration_s[:, None]))

    length_m = ragged.sums(np.nan_to_num(step.metres), legs.offsets)
    return as_columns(
        histogram(step.speed, _SPEED_EDGES_MPS),
        histogram(step.acceleration, _ACCELERATION_EDGES_MPS2),
        histogram(step.turn, _TURN_EDGES_RAD),
        histogram(seconds, _INTERVAL_EDGES_S),
        np.log1p(as_columns(length_m, legs.duration_s, length_m / duration_s)),
    )


def thinned(legs: Trips, interval_s: float) -> Trips:
    """With about one fix in each interval."""
    fixes = np.flatnonzero(downsample(legs, interval_s))
    return legs.select(np.arange(len(legs)), np.searchsorted(fixes, legs.offsets), fixes)
