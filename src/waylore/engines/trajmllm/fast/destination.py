"""The fast template of destination."""

from functools import partial
from typing import Any

import numpy as np

from waylore._core.geometry import LocalProjection
from waylore.city import ROAD_CLASSES, City
from waylore.city.area import Area
from waylore.drawing import Line, Mark, end_marks
from waylore.drawing.labels import LANDMARKS
from waylore.engines.trajmllm.candidates import DestinationCandidates, as_complex, find_candidates
from waylore.engines.trajmllm.fast.motion import listed, speeds_kmh
from waylore.engines.trajmllm.fast.roads_ahead import Candidate, likeliest, reach_m, roads_ahead
from waylore.engines.trajmllm.fast.surroundings import places_by_piece
from waylore.engines.trajmllm.fast.templates import REASONING_WORDS
from waylore.engines.trajmllm.layout import BASE_LEGEND, Panel, Summary, view_of
from waylore.engines.trajmllm.prompt import Prompt, compass, metres
from waylore.engines.trajmllm.templates import (
    Context,
    DestinationTemplate,
    RequestSpec,
    Row,
    describe_expected_end,
    describe_stage,
    parse_ranking,
    ranking_schema,
)
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.tasks.destination import RANK_COLUMNS, DestinationQuestions

_LAST_STEPS = 8
_SIMILAR_TRIPS, _SIMILAR_SHARE = 6, 0.6
_FEWEST_CANDIDATES = 4


class FastDestination(DestinationTemplate):
    """Text, candidates and the pictures' centres all come from the fixes shown."""

    prompt = Prompt(
        role=DestinationTemplate.prompt.role,
        task=(
            "The trip is under way, and has reached NOW. Judge from its direction, its speed and "
            "the map which of the numbered candidates, tagged in yellow, lie nearest to its end. "
            "Each prior is only a rule of thumb."
        ),
        knowledge=DestinationTemplate.prompt.knowledge,
    )
    legend = BASE_LEGEND
    reasoning_words = REASONING_WORDS

    def spec(self, questions: DestinationQuestions, index: int, context: Context) -> RequestSpec:
        city, matched = questions.prefixes.city, questions.prefixes.take(np.array([index]))
        prefix, area = Trajectory.of_match(matched, 0, on_route=True), Area.of_trips(matched.trips)
        trips, horizon = matched.trips, questions.horizon
        history = context.history and context.history.before(trips.departure[0])
        frame, reach = LocalProjection(prefix.lon[-1], prefix.lat[-1]), reach_m(prefix, horizon)
        ahead = roads_ahead(city, prefix, horizon, area, history)
        found = [] if ahead is None else likeliest(city, ahead, reach, context.hint)
        if len(found) >= _FEWEST_CANDIDATES:
            places = np.array([one.place for one in found])
            lon, lat = frame.to_degrees(places.real, places.imag)
            texts = [_describe(city, one, "poi" not in context.settings.without) for one in found]
            heading = "direction, distance by road, prior"
        else:  # off the map, or at a dead end
            found, (lon, lat, _) = [], find_candidates(city, prefix, horizon, area)
            texts = [f"{_direction(one)} {metres(abs(one))}" for one in as_complex(frame, lon, lat)]
            heading = "direction and distance"
        numbered = "; ".join(f"{number} {text}" for number, text in enumerate(texts, 1))
        facts = []
        if history is not None:
            ends = history.similar_ends(prefix, horizon, reach, _SIMILAR_TRIPS, _SIMILAR_SHARE)[0]
            away = np.abs(as_complex(frame, *ends.T)[:, None] - as_complex(frame, lon, lat))
            if len(ends):
                nearest = listed(away.argmin(axis=1) + 1)
                facts.append(f"Past trips that came this way ended nearest to: {nearest}.")
        if prefix.elapsed_s is not None:
            speeds = listed(speeds_kmh(prefix, prefix.elapsed_s[-_LAST_STEPS - 1 :]))
            facts.insert(0, f"Its last steps in km/h: {speeds}.")
        if context.hint is not None:
            facts.insert(0, describe_expected_end(prefix, context.hint))
        opening = (
            f"{prefix.describe_start(trips.departure[0], trips.zone_of(0))}\n"
            f"Trip so far: {prefix.describe_motion(numbered=False)[0]}."
        )
        question = (
            f"Candidates from NOW ({heading}): {numbered}.\n"
            f"{describe_stage(prefix, questions)} Where will it end?"
        )
        ends_shown = end_marks(prefix.line, "now")
        tags = [Mark(*at, "point", str(n)) for n, at in enumerate(zip(lon, lat, strict=True), 1)]
        lines = [prefix.line, Line(prefix.lon, prefix.lat, "fixes")]
        around = Line(np.append(lon, frame.lon), np.append(lat, frame.lat))
        panels = [
            Panel("Candidates", view_of(around), lines, [ends_shown[-1], *tags]),
            Panel("Trip so far", view_of(prefix.line, around), lines, ends_shown),
        ]
        spots = DestinationCandidates(lon, lat, np.full(len(lon), -1))
        summary = Summary(city, opening, panels, facts, question, area)
        return RequestSpec(summary, ranking_schema(len(lon)), partial(_parse, city, spots, found))


def _direction(place: complex) -> str:
    return compass(np.pi / 2 - np.angle(place)) if place else "here"


def _describe(city: City, candidate: Candidate, with_places: bool) -> str:
    road_class = ROAD_CLASSES[city.network.road_class[candidate.segments[0]]]
    words = [_direction(candidate.place), metres(candidate.distance_m)]
    words.append(f"{candidate.chances.sum():.0%}")
    if road_class in ("motorway", "service"):
        words.append(road_class)
    landmark = city.derived(places_by_piece).landmark[candidate.segments >> 1].min()
    if with_places and landmark <= LANDMARKS.index("hotel"):
        words.append(LANDMARKS[landmark].replace("_", " "))
    return " ".join(words)


def _parse(city: City, spots: DestinationCandidates, found: list[Candidate], answer: Any) -> Row:
    """A candidate's probability is shared among its segments, by their priors."""
    row = dict(parse_ranking(spots, answer))
    total = max(sum(pick.probability for pick in answer.ranking), 1)
    shares = [
        (int(city.network.segment_id[segment]), pick.probability / total * float(share))
        for pick in (answer.ranking if found else ())
        for one in [found[pick.candidate - 1]]
        for segment, share in zip(one.segments, one.chances / one.chances.sum(), strict=True)
    ]
    for names, values in zip(RANK_COLUMNS, sorted(shares, key=lambda one: -one[1]), strict=False):
        row.update(zip(names, values, strict=True))
    return row
