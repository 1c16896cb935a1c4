"""Any travel-time model's answers as arrays, with the routes that they are for."""

from typing import Any

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats
from waylore.engines.base import Estimator
from waylore.engines.common.journeys import JourneyEstimator, JourneyTimes, LegModel, PriorLegs
from waylore.model.blending import Blend
from waylore.model.pipeline import Pipeline
from waylore.tasks.travel_time.questions import TravelTimeQuestions
from waylore.tasks.travel_time.tables import TIMES

_PRIORS = PriorLegs()


def journey_times(pipeline: Pipeline, questions: TravelTimeQuestions) -> JourneyTimes:
    """The numbers of `predict`. The questions all give a route, or all give stops on the map."""
    estimator, first = pipeline.estimator, pipeline.members[0].estimator
    if not isinstance(first, JourneyEstimator):
        return _by_length(pipeline, questions)
    journeys, legs = first.journey_parts()
    times = journeys.times(legs, questions)
    if not isinstance(estimator, Blend):
        return times
    own_s, seconds = times.seconds[0], _blended(estimator, times.seconds, questions)
    scale = np.divide(seconds[0], own_s, out=np.ones(len(own_s)), where=own_s > 0)
    leg_s = times.leg_s * scale.repeat(np.diff(times.leg_offsets))
    return times._replace(seconds=seconds, leg_s=leg_s)


def _blended(blend: Blend, first_s: Floats, questions: TravelTimeQuestions) -> Floats:
    """Only an engine that gives no arrays goes through frames."""
    if isinstance(blend.second, JourneyEstimator):
        journeys, legs = blend.second.journey_parts()
        return first_s * (1 - blend.weight) + journeys.times(legs, questions).seconds * blend.weight
    first = pl.DataFrame(dict(zip(TIMES, first_s, strict=True)))
    return np.asarray(blend.mix(first, blend.second.predict(questions))[TIMES].to_numpy().T)


def leg_model(estimator: Estimator[Any, Any]) -> LegModel:
    """Its own, or else that of the physical priors."""
    return estimator.journey_parts()[1] if isinstance(estimator, JourneyEstimator) else _PRIORS


def _by_length(pipeline: Pipeline, questions: TravelTimeQuestions) -> JourneyTimes:
    """For an engine that times whole journeys, on the routes that are fastest at free flow."""
    legs = questions.known if questions.has_route.all() else questions.free_flow_legs
    counts, seconds = (
        np.maximum(questions.stops.leg_counts, 1),
        np.full((3, len(questions)), np.nan),
    )
    if legs.counts.all():
        found = pipeline.answer(questions, pl.Series(np.arange(len(questions))))
        for row, name in enumerate(TIMES):
            seconds[row] = found[name].cast(pl.Float64) if name in found else np.nan
    offsets, leg_m = ragged.offsets_from(counts), legs.length_m + 1e-3
    leg_s = leg_m * (seconds / ragged.sums(leg_m, offsets)).repeat(counts, axis=1)
    return JourneyTimes(seconds, offsets, legs, leg_s)
