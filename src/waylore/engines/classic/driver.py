"""Driver identification: a stacked ensemble of naive Bayes models and a linear discriminant.

Each naive Bayes model counts one kind of token: when and where a trip starts, its roads, its
receiver's sampling. The discriminant takes numeric features of driving style. A conditional logit,
fitted on validation trips, weights their log-odds.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore._core.jit import lean_kernel
from waylore._core.memory import release_freed_memory
from waylore.engines.base import Config, Estimator
from waylore.engines.classic import strangers
from waylore.engines.classic.batches import in_batches
from waylore.engines.classic.logit import ChoiceSets, fit_logit
from waylore.engines.common.spatial import block_means, block_order
from waylore.engines.common.state import KnownSegments, flatten, load_state, save_state, unflatten
from waylore.engines.common.trip_statistics import (
    BIN_COUNTS,
    FleetProfile,
    Measurements,
    QuantileBins,
    driving_features,
)
from waylore.matching import MatchedTrips
from waylore.tasks import TrainingData
from waylore.tasks.driver import as_predictions, distinct_drivers, encode_drivers
from waylore.tasks.top_k import NO_LABEL, TopK

_SHIFTS = 14
"""The half-days of a week. They start at 04:00 and 16:00, when taxis change drivers."""
_PERIODS = {
    "always": np.zeros(_SHIFTS + 1, np.int64),
    "day or night": np.append(np.arange(_SHIFTS) % 2, 2),
    "shift": np.arange(_SHIFTS + 1),
}
"""Ways of grouping shifts. The last shift is that of trips with no times."""

_ID_RANGE = 2**47 - 115
"""Segment ids are taken modulo this, to leave room in an integer for a column and a period."""
_CENTRES = 32
_CENTRE_M = 600.0

_SMOOTHING_TRIPS = 4.0 ** np.arange(8)
"""The strengths of the Dirichlet prior that are tried, in trips."""

_INFLATION = {"always": 1.5, "day or night": 1.5, "shift": 3.0}
"""Trips of one day are correlated, so they count for less than their number."""
_PRIOR_TRIPS = 30

_VALIDATION_PAIRS = 5_000_000
"""Validation trips times drivers: enough for the few dozen parameters tuned on them."""
_BATCH_PAIRS = 250_000
_PRIOR_WEIGHT = 0.5
_STRANGER_FOLDS, _ENOUGH_STRANGERS = 4, 20
"""Groups of drivers are left out of a fit in turn, until so many drivers have been."""
_NOVELTIES = (("start", "end", "roads"), ("hour", "week"))
_STORED_AS = {"normaliser": "cost", "hourly_mean": "usual", "coef": "slope", "intercept": "level"}


class _Tokens(NamedTuple):
    """Categorical values of one kind: any number of integers for each trip."""

    trip: Ints
    token: Ints
    period: str = "always"
    """Drivers are compared within each period of this grouping in _PERIODS."""


class _DriverFeatures(NamedTuple):
    shift: Ints
    hour: Ints
    """The hour of departure, plus 24 at weekends; 48 if unknown."""
    tokens: dict[str, _Tokens]
    numeric: Floats
    """[trips, features], NaN where unknown."""

    def take(self, kept: Bools) -> "_DriverFeatures":
        number = np.cumsum(kept) - 1
        tokens = {
            name: _Tokens(number[trip[kept[trip]]], token[kept[trip]], period)
            for name, (trip, token, period) in self.tokens.items()
        }
        return _DriverFeatures(self.shift[kept], self.hour[kept], tokens, self.numeric[kept])


@dataclass(frozen=True, eq=False)
class _DriverExtractor:
    """The statistics of the fleet that features are relative to."""

    projection: LocalProjection
    known: KnownSegments
    fleet: FleetProfile
    centres: Floats
    """[clusters, 2]: the centres of equal-sized clusters of trip starts, in metres."""
    bins: dict[str, QuantileBins]

    @classmethod
    def of(cls, matched: MatchedTrips) -> tuple["_DriverExtractor", _DriverFeatures]:
        """The extractor fitted to some trips, and the features of those trips."""
        trips, known = matched.trips, KnownSegments.among(matched.city, matched.routes.segment)
        projection = LocalProjection.around(trips.lon, trips.lat)
        start = np.column_stack(projection.to_metres(*map(trips.at_start, (trips.lon, trips.lat))))
        size = len(trips) // _CENTRES + 1
        centres = block_means(start[block_order(start, size)], size)
        fleet = FleetProfile.of(matched, known)
        measurements, numeric = driving_features(matched, known, fleet)
        bins = {
            name: QuantileBins.of(measurements[name].value, n) for name, n in BIN_COUNTS.items()
        }
        extractor = cls(projection, known, fleet, centres, bins)
        return extractor, extractor._extract(matched, measurements, numeric)

    def extract(self, matched: MatchedTrips) -> _DriverFeatures:
        """The features of trips that have at least one fix each."""
        return self._extract(matched, *driving_features(matched, self.known, self.fleet))

    def _extract(
        self, matched: MatchedTrips, measurements: dict[str, Measurements], numeric: Floats
    ) -> _DriverFeatures:
        trips = matched.trips
        hour, weekday = trips.local_time(trips.departure)
        shift_hour = (weekday * 24 + hour - 4) % 168
        tokens = _time_tokens(matched, hour, shift_hour) | _place_tokens(matched, self.projection)
        columns = [numeric, self._memberships(trips.at_start(trips.lon), trips.at_start(trips.lat))]
        for name, (trip, value) in measurements.items():
            bins = np.digitize(value, self.bins[name].edges)
            columns.append(self.bins[name].excess(trip, bins, len(trips)))
            if name not in ("speed", "pace"):  # single values mostly reflect traffic
                tokens[name] = _Tokens(trip, bins)
        return _DriverFeatures(
            np.nan_to_num(shift_hour // 12, nan=_SHIFTS).astype(np.int64),
            np.nan_to_num(hour + 24 * (weekday >= 5), nan=48).astype(np.int64),
            tokens,
            np.concatenate(columns, axis=1, dtype=np.float32),
        )

    def _memberships(self, lon: Floats, lat: Floats) -> Floats:
        """[trips, clusters]: the soft assignment of these starts to the centres."""
        east, north = self.projection.to_metres(lon, lat)
        dx, dy = east[:, None] - self.centres[:, 0], north[:, None] - self.centres[:, 1]
        weights = 1 / (1 + (dx**2 + dy**2) / _CENTRE_M**2) ** 2
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _tokenise(*values: Floats | Ints, period: str = "always") -> _Tokens:
    """A token from each per-trip column, rounded down. Coarse ones back off unseen fine ones."""
    table = np.column_stack(values)
    trip, column = np.nonzero(np.isfinite(table))
    token = np.floor(table[trip, column]).astype(np.int64) * len(values) + column
    return _Tokens(trip, token, period)


def _time_tokens(matched: MatchedTrips, hour: Floats, shift_hour: Floats) -> dict[str, _Tokens]:
    trips = matched.trips
    trip, second = Measurements.known(ragged.owners(trips.offsets), trips.time % 60)
    return {
        "hour": _tokenise(hour * 2, hour, hour / 3),
        "week": _tokenise(shift_hour, shift_hour / 4, shift_hour / 12),
        "phase": _Tokens(trip, second.astype(np.int64)),
    }


def _place_tokens(matched: MatchedTrips, projection: LocalProjection) -> dict[str, _Tokens]:
    trips, routes = matched.trips, matched.routes
    ids = matched.city.network.segment_id

    def cells(fixes: Ints, *sides_m: float) -> list[Floats]:
        east, north = projection.to_metres(trips.lon[fixes], trips.lat[fixes])
        return [east // side_m * 2**20 + north // side_m for side_m in sides_m]

    def segment_token(fixes: Ints) -> Floats:
        segment = matched.fix_segments[fixes]
        return np.where(segment >= 0, ids[segment] % _ID_RANGE, np.nan)

    first, last = trips.offsets[:-1], trips.offsets[1:] - 1
    # Consecutive segments are largely redundant, so a third of them is enough.
    some = np.flatnonzero(ids[routes.segment] % 3 == 0)
    trip, road = ragged.owners(routes.offsets)[some], ids[routes.segment[some]]
    return {
        "start": _tokenise(segment_token(first), *cells(first, 100, 400)),
        "stand": _tokenise(segment_token(first), *cells(first, 300), period="day or night"),
        "district": _tokenise(*cells(first, 700, 1_500), period="day or night"),
        "district in shift": _tokenise(*cells(first, 1_200), period="shift"),
        "end": _tokenise(segment_token(last), *cells(last, 100, 400)),
        "roads": _Tokens(trip, road % _ID_RANGE, "day or night"),
    }


class _NaiveBayes(NamedTuple):
    """Multinomial naive Bayes. Each token adds `lift - normaliser` to a driver's log-odds."""

    keys: Ints
    """Sorted; each is a token within a period. The next three fields are their CSR rows."""
    offsets: Ints
    driver: Ints  # int32
    lift: Floats  # float32
    normaliser: Floats
    """[periods, drivers]"""

    def log_odds(self, tokens: _Tokens, shift: Ints) -> Floats:
        """[trips, drivers]. Tokens that were not seen in training are ignored."""
        period, keys, weight = _token_keys(tokens, shift)
        row, seen = self._find(keys)
        trip, weight = tokens.trip[seen], weight[seen]
        total = np.bincount(trip, weight, len(shift)).astype(np.float32)
        logits = self.normaliser[period] * -total[:, None]
        _add_lifts(self, trip, row[seen], weight, logits)
        _damp(logits.reshape(-1))
        return logits

    def unseen(self, tokens: _Tokens, shift: Ints) -> Floats:
        """The share of each trip's tokens that no training trip had; 0 if it has none."""
        seen = self._find(_token_keys(tokens, shift)[1])[1]
        new, counts = (np.bincount(tokens.trip, one, len(shift)) for one in (~seen, None))
        return np.asarray(new / counts.clip(1))

    def _find(self, keys: Ints) -> tuple[Ints, Bools]:
        row = np.searchsorted(self.keys, keys)
        seen = row < len(self.keys)
        seen[seen] = self.keys[row[seen]] == keys[seen]
        return row, seen


def _fit_naive_bayes(
    name: str, train: _DriverFeatures, driver: Ints, held: _DriverFeatures, labels: Ints
) -> _NaiveBayes:
    """Count one kind of token by driver, smoothed to predict the `labels` of `held` best.

    The best smoothing varies widely: one trip from home identifies a private car, while taxis
    differ only over hundreds of trips.
    """
    from scipy.sparse import csr_array
    from scipy.special import log_softmax

    log_prior = _log_prior(driver)
    tokens, drivers = train.tokens[name], len(log_prior)
    period, keys, weight = _token_keys(tokens, train.shift)
    keys, row = np.unique(keys, return_inverse=True)
    owner = driver[tokens.trip]
    counts = csr_array((weight, (row, owner)), (len(keys), drivers))
    cell = period[tokens.trip] * drivers + owner
    totals = np.bincount(cell, weight, (_SHIFTS + 1) * drivers).reshape(-1, drivers)
    fleet_share = counts.sum(axis=1) / totals.sum(axis=1)[keys % (_SHIFTS + 1)]
    relative = (counts.data / np.repeat(fleet_share, np.diff(counts.indptr))).astype(np.float32)
    offsets, who = counts.indptr.astype(np.int64), counts.indices.astype(np.int32)

    def smoothed(smoothing: float) -> _NaiveBayes:
        lift, normaliser = np.log1p(relative / smoothing), np.log1p(totals / smoothing)
        return _NaiveBayes(keys, offsets, who, lift, normaliser.astype(np.float32))

    def log_likelihood(model: _NaiveBayes) -> float:
        scores = log_softmax(log_prior + model.log_odds(held.tokens[name], held.shift), axis=1)
        return float(scores[np.arange(len(labels)), labels].sum(dtype=float))

    per_trip = max(float(weight.sum()), 1) / len(driver)
    return max(map(smoothed, (per_trip * _SMOOTHING_TRIPS[::-1]).tolist()), key=log_likelihood)


def _log_prior(driver: Ints) -> Floats:
    return np.asarray(np.log(np.bincount(driver), dtype=np.float32))


def _token_keys(tokens: _Tokens, shift: Ints) -> tuple[Ints, Ints, Floats]:
    """Each trip's period, and each token's key and weight.

    One trip's tokens are correlated, so each counts as one over the square root of their number.
    """
    period = _PERIODS[tokens.period][shift]
    weight = 1 / np.sqrt(np.bincount(tokens.trip)[tokens.trip], dtype=np.float32)
    return period, tokens.token * (_SHIFTS + 1) + period[tokens.trip], weight


@lean_kernel
def _damp(logits: Floats) -> None:
    """Shrink large log-odds in place, since every driver makes an unusual trip now and then."""
    for index in range(len(logits)):
        logits[index] /= np.sqrt(np.float32(1) + np.float32(0.6) * abs(logits[index]))


@lean_kernel
def _add_lifts(model: _NaiveBayes, trip: Ints, row: Ints, weight: Floats, logits: Floats) -> None:
    for token in range(len(trip)):
        first, end = model.offsets[row[token]], model.offsets[row[token] + 1]
        drivers, lifts, scores = model.driver[first:end], model.lift[first:end], logits[trip[token]]
        for index in range(len(drivers)):
            scores[np.uint32(drivers[index])] += weight[token] * lifts[index]


class _Discriminant(NamedTuple):
    """Each driver's log-odds, as a linear function of the numeric features.

    There are random effects for the driver, for the driver by day or night, and for the driver in
    each shift of the week, since several people may share one taxi.
    """

    hourly_mean: Floats
    """[hours, features]: the fleet's, so that a night driver is not taken for a fast one."""
    coef: Floats
    """[shifts, features, drivers]"""
    intercept: Floats
    """[shifts, drivers]"""

    def log_odds(self, features: _DriverFeatures) -> Floats:
        """[trips, drivers]"""
        logits = self.intercept[features.shift]
        _add_products(self.coef, features.shift, _centred(features, self.hourly_mean), logits)
        _damp(logits.reshape(-1))
        return logits


def _fit_discriminant(features: _DriverFeatures, driver: Ints, drivers: int) -> _Discriminant:
    """Linear discriminant analysis with shrunken means. Trips are in order of departure."""
    sums, counts = (
        _sums(of(features.numeric), features.hour, 49) for of in (np.nan_to_num, np.isfinite)
    )
    overall = sums.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    hourly_mean = ((sums + _PRIOR_TRIPS * overall) / (counts + _PRIOR_TRIPS)).astype(np.float32)
    values = _centred(features, hourly_mean)
    whiten = _whitening(values)
    values = values @ whiten

    own_trips = np.bincount(driver, minlength=drivers)
    rank = np.argsort(np.argsort(driver, kind="stable")) - ragged.offsets_from(own_trips)[driver]
    late = 2 * rank // own_trips[driver]  # 1 in the later half of a driver's trips
    cell = (features.shift * drivers + driver) * 2 + late
    shape = (_SHIFTS + 1, drivers, 2, -1)
    sums = _sums(values, cell, 2 * (_SHIFTS + 1) * drivers).reshape(shape)
    counts = _sums(np.ones(len(cell)), cell, 2 * (_SHIFTS + 1) * drivers).reshape(shape)

    means = np.zeros_like(sums[:, :, 0])
    explained: Floats = np.zeros((len(whiten), len(whiten)))
    for name, period in _PERIODS.items():
        residual = sums.sum(axis=2) - counts.sum(axis=2) * means
        total, trips, residual = (
            _sums(part, period, period.max() + 1) for part in (sums, counts, residual)
        )
        between = _between_covariance(total.reshape(-1, 2, len(whiten)), trips.reshape(-1, 2, 1))
        variance, directions = np.linalg.eigh(between - explained)
        # Variance cannot be negative, so the most negative estimate shows the size of the noise.
        significant = variance > max(-0.5 * variance[0], 1e-6)
        variance, directions, explained = variance[significant], directions[:, significant], between
        effects = residual @ directions / (trips.sum(axis=2) + _INFLATION[name] / variance)
        means += (effects @ directions.T)[period]
    coef = np.ascontiguousarray(whiten @ means.transpose(0, 2, 1), np.float32)
    return _Discriminant(hourly_mean, coef, (-0.5 * (means**2).sum(axis=2)).astype(np.float32))


def _centred(features: _DriverFeatures, hourly_mean: Floats) -> Floats:
    return np.nan_to_num(features.numeric - hourly_mean[features.hour], copy=False)


def _sums(values: Floats, group: Ints, groups: int) -> Floats:
    """Sums by group, along the first axis."""
    from scipy.sparse import csr_array

    members = (np.ones(len(group), np.float32), (group, np.arange(len(group))))
    sums = csr_array(members, (groups, len(group))) @ values.reshape(len(group), -1)
    return np.asarray(sums).reshape(groups, *values.shape[1:])


def _whitening(values: Floats) -> Floats:
    """A matrix that decorrelates the features and gives them unit variance."""
    products = (values.T @ values).astype(float) / len(values)
    spread = np.sqrt(np.diag(products)) + 1e-3
    variance, directions = np.linalg.eigh(products / np.outer(spread, spread))
    ridge = 0.03 + len(spread) / len(values)
    return np.asarray(directions / spread[:, None] / np.sqrt(variance + ridge), np.float32)


def _between_covariance(sums: Floats, trips: Floats) -> Floats:
    """The covariance of groups' earlier means with their later ones, in which noise cancels."""
    means = sums / (trips + _PRIOR_TRIPS)
    weight = (trips / (trips + _PRIOR_TRIPS)).prod(axis=1).sum()
    products = means[:, 0].T @ means[:, 1] / max(weight, 1e-9)
    return np.asarray((products + products.T) / 2)


@lean_kernel
def _add_products(coef: Floats, shift: Ints, values: Floats, logits: Floats) -> None:
    """A matrix product whose rounding does not depend on the number of trips."""
    for trip in range(len(shift)):
        scores, coefs = logits[trip], coef[shift[trip]]
        for feature in range(values.shape[1]):
            value = values[trip, feature]
            for driver in range(len(scores)):
                scores[driver] += value * coefs[feature, driver]


@dataclass(frozen=True, eq=False)
class ClassicDriver(Estimator[MatchedTrips, pl.Series]):
    """A probability for each driver seen in training, and one for all others."""

    drivers: pl.Series
    log_prior: Floats
    """The logarithm of each driver's number of trips."""
    extractor: _DriverExtractor
    bayes: dict[str, _NaiveBayes]
    discriminant: _Discriminant
    weights: Floats
    """For each naive Bayes model, then for the discriminant."""
    stranger_weights: Floats | None = None
    """None in a model of version 0.1.0, which takes every driver for a known one."""

    @classmethod
    def fit(cls, training: TrainingData[MatchedTrips, pl.Series], config: Config) -> Self:
        train, validation = training.train_set, training.validation_set
        drivers = distinct_drivers(train.answers)
        driver, labels = (
            encode_drivers(train.answers, drivers),
            encode_drivers(validation.answers, drivers),
        )
        extractor, seen = _DriverExtractor.of(train.questions)
        release_freed_memory()

        some = np.flatnonzero(labels != NO_LABEL)
        some = some[:: len(some) * len(drivers) // _VALIDATION_PAIRS + 1]
        held, labels = extractor.extract(validation.questions.take(some)), labels[some]
        model = cls._fit_known(drivers, extractor, (seen, driver), (held, labels))

        found, is_stranger = [], []
        fold = np.random.default_rng(training.seed).permutation(len(drivers)) % _STRANGER_FOLDS
        for left_out in range(min(len(drivers), _STRANGER_FOLDS) if len(drivers) > 1 else 0):
            kept = fold != left_out
            number, ours, known = np.cumsum(kept) - 1, kept[driver], kept[labels]
            fewer = cls._fit_known(
                drivers.filter(kept),
                extractor,
                (seen.take(ours), number[driver[ours]]),
                (held.take(known), number[labels[known]]),
                model.weights,
            )
            release_freed_memory()
            found.append(fewer._assess(held)[1])
            is_stranger.append(~known)
            if (fold <= left_out).sum() >= _ENOUGH_STRANGERS:
                break
        if not found:
            return model
        weights = strangers.fit_strangers(np.hstack(found), np.concatenate(is_stranger))
        return replace(model, stranger_weights=weights)

    @classmethod
    def _fit_known(
        cls,
        drivers: pl.Series,
        extractor: _DriverExtractor,
        train: tuple[_DriverFeatures, Ints],
        validation: tuple[_DriverFeatures, Ints],
        weights: Floats | None = None,
    ) -> Self:
        (seen, driver), (held, labels) = train, validation
        bayes = {name: _fit_naive_bayes(name, seen, driver, held, labels) for name in seen.tokens}
        release_freed_memory()
        discriminant = _fit_discriminant(seen, driver, len(drivers))
        prior = np.full(len(bayes) + 1, _PRIOR_WEIGHT)
        model = cls(drivers, _log_prior(driver), extractor, bayes, discriminant, prior)
        if weights is None:
            weights = fit_logit(model._choices(held), labels, prior, prior_sd=0.5)
        return replace(model, weights=weights)

    def _assess(self, features: _DriverFeatures) -> tuple[Floats, Floats]:
        """[trips, drivers] of probabilities for a known driver, and the signs of a stranger."""
        choices = self._choices(features)
        probability = choices.probabilities(self.weights)
        log_odds = sum(map(np.multiply, choices.features, self.weights.tolist()))
        unseen = [
            sum(self.bayes[name].unseen(features.tokens[name], features.shift) for name in names)
            / len(names)
            for names in _NOVELTIES
        ]
        return probability, strangers.signs(probability, np.asarray(log_odds), np.array(unseen))

    def _choices(self, features: _DriverFeatures) -> ChoiceSets:
        shape = (len(features.shift), len(self.drivers))
        stacked = np.empty((len(self.weights), *shape), np.float32)
        for row, (name, model) in zip(stacked, self.bayes.items(), strict=False):
            row[:] = model.log_odds(features.tokens[name], features.shift)
        stacked[-1] = self.discriminant.log_odds(features)
        return ChoiceSets(np.broadcast_to(self.log_prior, shape), stacked)

    def predict(self, questions: MatchedTrips) -> pl.DataFrame:
        found, unknown = TopK.empty(len(questions)), np.zeros(len(questions))

        def answer(rows: Ints) -> None:
            probability, signs = self._assess(self.extractor.extract(questions.take(rows)))
            found.labels[rows], found.probability[rows] = TopK.of_scores(probability)
            if self.stranger_weights is not None:
                unknown[rows] = strangers.stranger_probability(signs, self.stranger_weights)

        in_batches(answer, np.arange(len(questions)), _BATCH_PAIRS // len(self.log_prior) + 1)
        return as_predictions(
            self.drivers, found, None if self.stranger_weights is None else unknown
        )

    def save(self, folder: Path) -> None:
        extractor = self.extractor
        groups: dict[str, NamedTuple] = {"traffic": extractor.fleet, "manner": self.discriminant}
        groups |= {f"bins.{name}": bins for name, bins in extractor.bins.items()}
        groups |= {f"habit.{name}": model for name, model in self.bayes.items()}
        arrays = {
            "base": self.log_prior,
            "weights": self.weights,
            "known": extractor.known.ids,
            "haunts": extractor.centres,
        }
        if self.stranger_weights is not None:
            arrays["strangers"] = self.stranger_weights
        facts = {"origin": extractor.projection, "habits": list(self.bayes)}
        save_state(folder, arrays | flatten(groups, _STORED_AS), facts)
        self.drivers.to_frame().write_parquet(folder / "drivers.parquet")

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        extractor = _DriverExtractor(
            LocalProjection(*facts["origin"]),
            KnownSegments(arrays["known"]),
            unflatten(arrays, "traffic", FleetProfile),
            arrays["haunts"],
            {name: unflatten(arrays, f"bins.{name}", QuantileBins) for name in BIN_COUNTS},
        )
        return cls(
            pl.read_parquet((folder / "drivers.parquet").read_bytes()).to_series(),
            arrays["base"],
            extractor,
            {n: unflatten(arrays, f"habit.{n}", _NaiveBayes, _STORED_AS) for n in facts["habits"]},
            unflatten(arrays, "manner", _Discriminant, _STORED_AS),
            arrays["weights"],
            arrays.get("strangers"),
        )
