"""Every form of travel-time question, from an engine that can route and time a single leg.

This adds what the engines share: rounds as sums of legs, recent traffic, a fall-back to physical
priors far outside the training trips, and a calibrated range for each form.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.city.routes import Routes, signals_passed, turns_rad
from waylore.engines.common.recent_traffic import DEFAULT_WEIGHTS, RecentTraffic, fit_weights
from waylore.routing.graph import list_turns
from waylore.routing.router import Router, build_router
from waylore.tasks import Dataset
from waylore.tasks.travel_time.protocols import BY_FORM
from waylore.tasks.travel_time.questions import (
    Form,
    RecentTrips,
    TravelTimeQuestions,
    join_legs,
)
from waylore.tasks.travel_time.tables import LEG_TIMES, TIMES, as_lists, route_columns
from waylore.trips.clock import LocalTime

_CRUISING_SHARE = {"car": 0.8, "bus": 0.7, "bike": 1.0, "foot": 1.0}
_SIGNAL_S = 12.0  # red half the time, for about half of a 50-second phase
_RIGHT_ANGLE_S, _U_TURN_S = 4.0, 40.0
_RUSH_DELAY = 0.25

_LEG_CORRELATION = 0.1
"""Of the errors of two legs of a round, which share a day and usually a driver."""
_LEAST_SPREADS = 0.5
"""A range reaches this far to each side, even if the validation trips all erred to one."""
_MOST_ROUND_BIAS = 0.06
_FEWEST_TO_CALIBRATE = 20
_FAR_FACTOR = 3.0
"""A route so many times as long as the longest in training gets the most weight on the priors."""
_MOST_PRIOR_WEIGHT = 0.75
_FAR_SPREAD = 0.22


class LegModel(ABC):
    """What an engine supplies. Its questions have one leg each."""

    @abstractmethod
    def route(self, questions: TravelTimeQuestions) -> Routes:
        """The route to time for each; empty if there is none."""

    @abstractmethod
    def time(self, questions: TravelTimeQuestions, routes: Routes) -> tuple[Floats, Floats]:
        """The median seconds, and the expected error of their logarithm. No route is empty."""

    def row_seconds(self, city: City, routes: Routes) -> Floats:
        """For each row, a time in proportion to which a route's time can be shared out."""
        return prior_row_seconds(city, routes)

    def prepare(self, city: City, clock: LocalTime) -> None:  # noqa: B027
        """Build now what routes at these times will need. The first times matter most."""


def prior_row_seconds(city: City, routes: Routes) -> Floats:
    """From speed limits, signals and turns."""
    speed_mps = city.network.speed_mps[routes.segment] * _CRUISING_SHARE[city.profile]
    row_s = routes.metres / speed_mps + _SIGNAL_S * signals_passed(city, routes)
    if city.profile in ("car", "bus"):
        row_s += _RIGHT_ANGLE_S * np.abs(turns_rad(city, routes)) / (np.pi / 2)
    return np.asarray(row_s)


def rush_factor(city: City, clock: LocalTime) -> Floats:
    """How much longer a drive takes in typical weekday peaks."""
    rush = np.exp(-((clock.hour - 8.5) ** 2) / 2) + np.exp(-((clock.hour - 17.5) ** 2) / 3)
    return np.asarray(
        1 + _RUSH_DELAY * rush * (clock.weekday < 5) * (city.profile in ("car", "bus"))
    )


def prior_seconds(questions: TravelTimeQuestions, routes: Routes) -> Floats:
    """The time for each route from physical priors alone."""
    seconds = ragged.sums(prior_row_seconds(questions.city, routes), routes.offsets)
    if questions.city.profile in ("car", "bus"):  # a U-turn costs what it does in `prior_router`
        reverses = (routes.segment == np.roll(routes.segment, 1) ^ 1) & ~routes.part_starts
        u_turns = ragged.sums(reverses, routes.offsets) * ~questions.has_route
        seconds += u_turns * (_U_TURN_S - 2 * _RIGHT_ANGLE_S)
    return seconds * rush_factor(questions.city, questions.clock)


def prior_router(city: City) -> Router:
    """A router by the times of `prior_row_seconds`; call it through `city.derived`."""
    network, turns = city.network, city.derived(list_turns)
    seconds = network.length_m / (network.speed_mps * _CRUISING_SHARE[city.profile])
    turn_s = np.where(
        turns.reverses, _U_TURN_S, _RIGHT_ANGLE_S * np.abs(turns.angle_rad) / (np.pi / 2)
    )
    is_motor = city.profile in ("car", "bus")
    return build_router(city, seconds + _SIGNAL_S * network.signals, turn_s * is_motor)


class PriorLegs(LegModel):
    """Routes and times from physical priors alone."""

    def route(self, questions: TravelTimeQuestions) -> Routes:
        keys = np.zeros(len(questions), int)
        return questions.routed(lambda _: questions.city.derived(prior_router), keys)

    def time(self, questions: TravelTimeQuestions, routes: Routes) -> tuple[Floats, Floats]:
        return prior_seconds(questions, routes), np.ones(len(routes))


class _Timed(NamedTuple):
    """Journeys' times, and the legs that they are made of."""

    seconds: Floats
    spread: Floats
    leg_offsets: Ints
    legs: Routes
    leg_s: Floats
    leg_spread: Floats


class JourneyTimes(NamedTuple):
    """Answers as arrays. Times are of driving alone, and NaN where there is no route."""

    seconds: Floats
    """[3, journeys]: the median, and the 10th and 90th percentiles."""
    leg_offsets: Ints
    legs: Routes
    leg_s: Floats
    """[3, legs]."""

    def frame(self, questions: TravelTimeQuestions) -> pl.DataFrame:
        """The task's predictions."""
        routes = join_legs(self.legs, self.leg_offsets)
        return pl.DataFrame(
            [
                *(
                    pl.Series(*one, nan_to_null=True)
                    for one in zip(TIMES, self.seconds, strict=True)
                ),
                *route_columns(questions.city, routes, questions.wants_geometry),
                *(
                    as_lists(values, self.leg_offsets).alias(name)
                    for name, values in zip(LEG_TIMES, self.leg_s, strict=True)
                ),
            ]
        )


@dataclass(frozen=True, eq=False)
class JourneyModel:
    """The calibration that turns a `LegModel` into answers."""

    percentiles: Floats
    """[without or with recent trips, form, 10th or 90th]: multiples of the spread, in log time."""
    log_bias: Floats = field(default_factory=lambda: np.zeros(len(Form)))
    recent_weights: Floats = field(default_factory=lambda: DEFAULT_WEIGHTS)
    longest_m: float = np.inf
    """The length that one training route in a hundred exceeds."""

    @classmethod
    def uniform(cls, low: float, high: float) -> Self:
        """With one range for every form."""
        return cls(np.tile(np.array([low, high], float), (2, len(Form), 1)))

    @classmethod
    def fit(
        cls,
        legs: LegModel,
        train: Dataset,
        held_out: Dataset,
        seed: int,
        correct_bias: bool,
        forms: Collection[Form] = tuple(Form),
    ) -> Self:
        """Calibrate on held-out trips. `correct_bias` is for a model of driven routes alone."""
        longest_m = float(np.quantile(train.matched.routes.length_m, 0.99))
        model, recent = replace(cls.uniform(0, 0), longest_m=longest_m), RecentTrips.of(held_out)
        for form, make in BY_FORM.items():  # a round comes after the pairs that it is made of
            made = make(held_out, seed) if form in forms else None
            if made is None or (form != Form.DRIVEN and len(made[0]) < _FEWEST_TO_CALIBRATE):
                like = Form.DRIVEN if form in (Form.LINE, Form.PAIR) else Form.PAIR
                model.percentiles[:, form] = model.percentiles[:, like]
                model.log_bias[form] = model.log_bias[like] * (form != Form.ROUND)
                continue
            questions, actual_s, _ = made
            timed = model._time(legs, questions)
            log_error = _log_ratio(actual_s, timed.seconds)
            if form == Form.ROUND:
                factor = np.nanmedian(log_error / _round_share(questions))
                model.log_bias[form] = np.clip(factor, 0, _MOST_ROUND_BIAS)
                log_error = log_error - model.log_bias[form] * _round_share(questions)
            elif correct_bias and form != Form.DRIVEN:
                model.log_bias[form] = np.nanmedian(log_error)
                log_error = log_error - model.log_bias[form]
            model.percentiles[0, form] = percentile_range(log_error, timed.spread)
            questions = replace(questions, recent=recent)
            if form == Form.DRIVEN:
                ratios = model._log_ratios(legs, questions, questions.known)
                model = replace(model, recent_weights=fit_weights(ratios, log_error))
            timed = model._time(legs, questions)
            model.percentiles[1, form] = percentile_range(
                _log_ratio(actual_s, timed.seconds), timed.spread
            )
        return model

    def predict(self, legs: LegModel, questions: TravelTimeQuestions) -> pl.DataFrame:
        return self.times(legs, questions).frame(questions)

    def times(self, legs: LegModel, questions: TravelTimeQuestions) -> JourneyTimes:
        timed, form = self._time(legs, questions), questions.form
        ranges = np.zeros((3, len(self.log_bias)))
        ranges[1:] = self.percentiles[int(questions.recent is not None)].T
        seconds = leg_s = timed.seconds * np.exp(ranges.take(form, axis=1) * timed.spread)
        if len(timed.legs) > len(questions):
            form = np.where(form == Form.ROUND, Form.PAIR, form).repeat(np.diff(timed.leg_offsets))
            leg_s = timed.leg_s * np.exp(ranges[:, form] * timed.leg_spread)
        return JourneyTimes(seconds, timed.leg_offsets, timed.legs, leg_s)

    def _time(self, legs: LegModel, questions: TravelTimeQuestions) -> _Timed:
        """Leg by leg, each leaving when the one before is expected to end, plus the wait."""
        stops = questions.stops
        if len(stops.lon) <= 2 or stops.leg_counts.max() <= 1:
            routes, seconds, spread = self._time_leg(legs, questions)
            return _Timed(seconds, spread, np.arange(len(seconds) + 1), routes, seconds, spread)
        counts = np.maximum(stops.leg_counts, 1)
        offsets, after_s = ragged.offsets_from(counts), np.zeros(len(questions))
        leg_s, leg_spread = np.zeros((2, offsets[-1]))
        parts, places = [], []
        for number in range(counts.max()):
            rows = np.flatnonzero(counts > number)
            if number:
                after_s[rows] += stops.wait_s[stops.offsets[rows] + number]
            place, one = offsets[rows] + number, questions.leg(rows, number, after_s[rows])
            routes, leg_s[place], leg_spread[place] = self._time_leg(legs, one)
            after_s[rows] += np.nan_to_num(leg_s[place])
            parts.append(routes)
            places.append(place)
        leg_s *= np.repeat(np.exp(self.log_bias[Form.ROUND] * _round_share(questions)), counts)
        seconds, sigma_s = ragged.sums(leg_s, offsets), leg_s * leg_spread
        apart, together = ragged.sums(sigma_s**2, offsets), ragged.sums(sigma_s, offsets) ** 2
        sigma_s = np.sqrt((1 - _LEG_CORRELATION) * apart + _LEG_CORRELATION * together)
        in_order = Routes.join(parts).take(np.argsort(np.concatenate(places)))
        return _Timed(
            seconds, sigma_s / np.maximum(seconds, 1e-9), offsets, in_order, leg_s, leg_spread
        )

    def _time_leg(
        self, legs: LegModel, questions: TravelTimeQuestions
    ) -> tuple[Routes, Floats, Floats]:
        routes = legs.route(questions)
        if 0 < np.count_nonzero(routes.counts) == len(routes):
            return routes, *self._time_routes(legs, questions, routes)
        seconds, spread = np.full((2, len(questions)), np.nan)
        if len(rows := routes.counts.nonzero()[0]):
            some = questions.take(rows), routes.take(rows)
            seconds[rows], spread[rows] = self._time_routes(legs, *some)
        return routes, seconds, spread

    def _time_routes(
        self, legs: LegModel, questions: TravelTimeQuestions, routes: Routes
    ) -> tuple[Floats, Floats]:
        median, spread = self.beyond_training(questions, routes, *legs.time(questions, routes))
        log_factor = self.log_bias.take(questions.form)
        if questions.recent is not None:
            log_factor = (
                log_factor + self._log_ratios(legs, questions, routes) @ self.recent_weights
            )
        seconds = np.multiply(median, np.exp(log_factor), dtype=float)
        if np.count_nonzero(routes.length_m) < len(seconds):
            seconds[~questions.has_route & (routes.length_m == 0)] = 0
        return seconds, np.asarray(spread, float)

    def prior_weight(self, length_m: Floats) -> Floats:
        """How far to fall back towards the priors, for routes of these lengths."""
        beyond = np.log(np.maximum(length_m / self.longest_m, 1)) / np.log(_FAR_FACTOR)
        return np.asarray(_MOST_PRIOR_WEIGHT * np.minimum(beyond, 1))

    def beyond_training(
        self, questions: TravelTimeQuestions, routes: Routes, seconds: Floats, spread: Floats
    ) -> tuple[Floats, Floats]:
        """A geometric blend with the priors, whose range grows with their disagreement."""
        if not np.count_nonzero(routes.length_m > self.longest_m):
            return seconds, spread
        weight = self.prior_weight(routes.length_m)
        gap = np.log(np.maximum(prior_seconds(questions, routes), 1) / np.maximum(seconds, 1))
        doubt = weight * np.hypot(_FAR_SPREAD / _MOST_PRIOR_WEIGHT, gap / 2)
        return seconds * np.exp(weight * gap), np.hypot(spread, doubt)

    def _log_ratios(self, legs: LegModel, questions: TravelTimeQuestions, routes: Routes) -> Floats:
        assert questions.recent is not None
        city, traffic = questions.city, self.recent_traffic(legs, questions.recent)
        return traffic.log_ratios(city, routes, legs.row_seconds(city, routes), questions.asked_at)

    def recent_traffic(self, legs: LegModel, recent: RecentTrips) -> RecentTraffic:
        """These trips beside the model's times for them. It is worked out once."""
        if legs not in recent.cache:
            past, known = recent.trips, recent.trips.known
            seconds = self._time_leg(legs, past)[1]
            shares = np.maximum(legs.row_seconds(past.city, known), 1e-3)
            expected_s = shares * np.repeat(
                seconds / ragged.sums(shares, known.offsets), known.counts
            )
            recent.cache[legs] = RecentTraffic(recent, expected_s)
        return cast(RecentTraffic, recent.cache[legs])

    def arrays(self) -> dict[str, Any]:
        return {f"journeys.{name}": np.atleast_1d(value) for name, value in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], driven: Any) -> Self:
        """Format 1 has only the percentiles for driven routes."""
        if "journeys.percentiles" not in arrays:
            return cls.uniform(*driven)
        stored = {one.name: arrays[f"journeys.{one.name}"] for one in fields(cls)}
        return cls(**stored | {"longest_m": stored["longest_m"].item()})


class JourneyEstimator(ABC):
    """An estimator whose predictions are those of a `JourneyModel`, and so can be had as arrays."""

    @abstractmethod
    def journey_parts(self) -> tuple[JourneyModel, LegModel]: ...


def _round_share(questions: TravelTimeQuestions) -> Floats:
    """Delays are skewed, so a sum's median exceeds the sum of medians; more so with more legs."""
    return np.asarray(1 - 1 / np.maximum(questions.stops.leg_counts, 1))


def _log_ratio(actual_s: Floats, seconds: Floats) -> Floats:
    return np.asarray(np.log(actual_s / np.maximum(seconds, 1)))


def percentile_range(log_error: Floats, spread: Floats) -> tuple[float, float]:
    """The 10th and 90th percentiles, in spreads. Weibull's are unbiased in small samples."""
    scaled = log_error / np.maximum(spread, 1e-9)
    low, high = np.quantile(scaled[np.isfinite(scaled)], [0.1, 0.9], method="weibull")
    return min(float(low), -_LEAST_SPREADS), max(float(high), _LEAST_SPREADS)
