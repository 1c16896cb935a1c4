"""The time for one leg: segment times for its hour, corrected by trees for its form of question.

The trees train on out-of-fold estimates, made without the trip's own day.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.display import log, progress
from waylore._core.memory import release_freed_memory
from waylore.city import City
from waylore.city.routes import Routes
from waylore.engines.classic.travel_time.features import (
    progress_features,
    route_features,
    stop_features,
)
from waylore.engines.classic.travel_time.traffic import (
    TimedRoutes,
    TrafficModel,
    districts,
    fit_correction,
    period_of,
)
from waylore.engines.classic.travel_time.trees import (
    DriverEffects,
    TreeInputs,
    Trees,
    driver_keys,
)
from waylore.engines.common.journeys import LegModel
from waylore.engines.common.state import KnownSegments
from waylore.engines.common.trip_statistics import ObservedTimes, cross_fitting_folds
from waylore.tasks import Dataset, TrainingData
from waylore.tasks.travel_time import Form, TravelTimeQuestions, protocols
from waylore.tasks.travel_time.questions import group_rows
from waylore.trips.clock import LocalTime

_MOST_UNDER_WAY = 60_000
_NO_DRIVER_SHARE = 0.2
"""Of training trips, whose driver is hidden so that the trees can do without one."""


@dataclass(frozen=True, eq=False)
class ClassicLegs(LegModel):
    """A model of format 1 has only the traffic, and trees for given routes that know no driver."""

    traffic: TrafficModel
    trees: dict[Form, Trees]
    pair_correction: Floats | None = None
    """As `traffic.correction`, fitted on the router's routes, which drivers do not always take."""
    drivers: DriverEffects | None = None

    def route(self, questions: TravelTimeQuestions) -> Routes:
        if self.drivers is None and self.trees and not questions.has_all_routes:
            log.warning("This model was fitted on driven routes alone. For stops, fit it again.")
        if questions.has_all_routes:
            return questions.known
        return questions.routed(
            questions.city.derived(self.traffic.routers), period_of(questions.clock)
        )

    def row_seconds(self, city: City, routes: Routes) -> Floats:
        return self.traffic.typical.seconds(city, routes)

    def time(self, questions: TravelTimeQuestions, routes: Routes) -> tuple[Floats, Floats]:
        groups = group_rows(self._tree_forms[questions.form])
        if len(groups) == 1:
            form = Form(groups[0][0])
            return self.trees[form].predict(self.inputs(form, questions, routes))
        seconds, spread = np.empty((2, len(questions)))
        for _, rows in groups:
            seconds[rows], spread[rows] = self.time(questions.take(rows), routes.take(rows))
        return seconds, spread

    @cached_property
    def _tree_forms(self) -> Ints:
        """For each form of question, the form of the trees that answer it."""
        between_stops = Form.PAIR if Form.PAIR in self.trees else Form.DRIVEN
        nearest = [Form.DRIVEN if form <= Form.LINE else between_stops for form in Form]
        return np.array([form if form in self.trees else nearest[form] for form in Form])

    def prepare(self, city: City, clock: LocalTime) -> None:
        self.traffic.build_routers(city, clock)

    def inputs(self, form: Form, questions: TravelTimeQuestions, routes: Routes) -> TreeInputs:
        """For the trees of this form."""
        effects = [] if self.drivers is None else [self.drivers.for_questions(questions)]
        return _inputs(form, questions, routes, self.estimates(form, questions, routes), effects)

    def estimates(self, form: Form, questions: TravelTimeQuestions, routes: Routes) -> Floats:
        """Each level's time. For a trip under way, that of its route so far comes first."""
        timed = TimedRoutes.of(questions.city, routes, questions.clock)
        if form == Form.DRIVEN or self.pair_correction is None:
            return self.traffic.estimates(timed)
        ahead = self.traffic.estimates(timed, self.pair_correction)
        if form == Form.PAIR:
            return ahead
        so_far_s, matched = np.full(len(questions), np.nan), questions.known.counts > 0
        behind = timed._replace(routes=questions.known).where(matched)
        so_far_s[matched] = self.traffic.estimates(behind)[:, -1]
        return np.column_stack([so_far_s, ahead])


def _inputs(
    form: Form,
    questions: TravelTimeQuestions,
    routes: Routes,
    estimates: Floats,
    more: list[Floats],
) -> TreeInputs:
    if form != Form.DRIVEN:
        more = [*more, stop_features(questions)]
    if form == Form.UNDER_WAY:
        more, estimates = (
            [*more, progress_features(questions, routes, estimates[:, 0])],
            estimates[:, 1:],
        )
    features = route_features(questions.city, routes, questions.clock)
    return TreeInputs.of(features, estimates, routes.length_m, *more)


class LegExamples(NamedTuple):
    """Routed questions of one form, with their answers and the trip behind each."""

    questions: TravelTimeQuestions
    routes: Routes
    actual_s: Floats
    rows: Ints

    def where(self, chosen: Ints) -> "LegExamples":
        return LegExamples(
            self.questions.take(chosen),
            self.routes.take(chosen),
            self.actual_s[chosen],
            self.rows[chosen],
        )

    @property
    def timed(self) -> TimedRoutes:
        return TimedRoutes.of(self.questions.city, self.routes, self.questions.clock)


def _examples(
    legs: ClassicLegs, data: Dataset, seed: int, driven_only: bool
) -> dict[Form, LegExamples]:
    made = {Form.DRIVEN: protocols.driven(data, seed)}
    if not driven_only:
        made[Form.PAIR] = protocols.pairs(data, seed)
        made[Form.UNDER_WAY] = protocols.under_way(data, seed, _MOST_UNDER_WAY)
    found = {}
    for form, (questions, actual_s, rows) in made.items():
        every = LegExamples(questions, legs.route(questions), actual_s, rows)
        routed = np.flatnonzero(every.routes.counts)
        found[form] = every if len(routed) == len(questions) else every.where(routed)
    return found


def fit_legs(
    training: TrainingData[TravelTimeQuestions, Floats],
) -> tuple[ClassicLegs, TravelTimeQuestions | None]:
    """Learn segment times, route the training trips by them, and train the trees of each form.

    Also gives the training pairs that have a route, unless only driven routes will be asked about.
    """
    matched, seed = training.train.matched, training.seed
    known = KnownSegments.among(matched.city, matched.routes.segment)
    district, observed = districts(matched.city, known), ObservedTimes.of(matched)
    driven = TimedRoutes.of(matched.city, matched.routes, training.train_set.questions.clock)
    actual_s = training.train_set.answers
    traffic = TrafficModel.learn(known, district, driven, observed, actual_s)
    typical = traffic.typical.with_undriven(matched.city, observed)
    legs = ClassicLegs(replace(traffic, typical=typical), {})
    train, held = (
        _examples(legs, data, seed, training.main_protocol_only)
        for data in (training.train, training.validation)
    )
    pairs = train.get(Form.PAIR)

    def with_correction(traffic: TrafficModel, used: Bools) -> ClassicLegs:
        if pairs is None:
            return ClassicLegs(traffic, {})
        timed = pairs.timed.where(used[pairs.rows])
        row_s = traffic.row_seconds(timed)
        return ClassicLegs(
            traffic, {}, fit_correction(known, timed, row_s, pairs.actual_s[used[pairs.rows]])
        )

    release_freed_memory()  # of the threads that routed and matched
    sizes = {Form.DRIVEN: 5, Form.PAIR: 6, Form.UNDER_WAY: 7}
    estimates = {form: np.empty((len(train[form].rows), sizes[form])) for form in train}
    folds = []
    with progress("Learning segment times", 1.2 * len(matched)) as advance:
        for fold, others in cross_fitting_folds(matched):
            traffic = TrafficModel.learn(
                known, district, driven.where(~fold), observed.where(others), actual_s[~fold]
            )
            out_of_fold = with_correction(traffic, ~fold)
            for form, examples in train.items():
                some = examples.where(rows := np.flatnonzero(fold[examples.rows]))
                estimates[form][rows] = out_of_fold.estimates(form, some.questions, some.routes)
            folds.append(fold)
            advance(fold.sum())
        del observed, some
        legs = with_correction(legs.traffic, np.ones(len(matched), bool))

    keys, log_errors = (
        driver_keys(training.train_set.questions),
        np.full((len(matched), 2), np.nan),
    )
    for column, form in enumerate(list(train)[:2]):
        log_errors[train[form].rows, column] = np.log(train[form].actual_s / estimates[form][:, -1])
    effects = np.empty((len(keys), keys.shape[1] * log_errors.shape[1]))
    for fold in folds:
        effects[fold] = DriverEffects.learn(keys[~fold], log_errors[~fold]).of(keys[fold])
    effects[np.random.default_rng(seed).random(len(effects)) < _NO_DRIVER_SHARE] = np.nan
    legs = replace(legs, drivers=DriverEffects.learn(keys, log_errors))
    for form, examples in train.items():
        if len(examples.rows) and len((check := held[form]).rows):
            inputs = _inputs(
                form, examples.questions, examples.routes, estimates[form], [effects[examples.rows]]
            )
            stopping = legs.inputs(form, check.questions, check.routes)
            legs.trees[form] = Trees.fit(inputs, examples.actual_s, stopping, check.actual_s, seed)
    return legs, None if pairs is None else pairs.questions
