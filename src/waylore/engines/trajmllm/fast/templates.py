"""The fast templates of travel time, mode and users' own tasks."""

import numpy as np

from waylore._core.arrays import Ints
from waylore.city import ROAD_CLASSES, City
from waylore.city.routes import Routes, route_points, signals_passed, turns_rad
from waylore.drawing import LEGEND, Line, end_marks, is_unmapped, nearby
from waylore.engines.trajmllm.fast.motion import find_halts, listed, longest, speeds_kmh
from waylore.engines.trajmllm.fast.surroundings import places_by_piece
from waylore.engines.trajmllm.history import describe_traffic, free_flow_s
from waylore.engines.trajmllm.layers import LAYERS, TURN_RAD, LayerContext
from waylore.engines.trajmllm.layout import BASE_LEGEND, Panel, Summary, view_of
from waylore.engines.trajmllm.prompt import Prompt, metres, quoted_name, with_count
from waylore.engines.trajmllm.templates import (
    Context,
    Estimate,
    ModeTemplate,
    OwnTemplate,
    RequestSpec,
    TravelTimeTemplate,
    describe_expected_time,
)
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.engines.trajmllm.views import Query
from waylore.routing.router import build_router, fastest_routes
from waylore.tasks.mode import ModeQuestions
from waylore.tasks.own import OwnQuestions
from waylore.tasks.travel_time import TravelTimeQuestions

REASONING_WORDS = 80
_STRETCHES, _STRETCH_M = 6, 600
_INDIRECT_RATIO = 1.15
"""A route whose free-flow time exceeds the fastest one's by less is not compared with it."""
_PROFILE_STEPS = 30
_CLOSE_UP_M = 1_200.0


class FastTravelTime(TravelTimeTemplate):
    """One picture, since the text gives each stretch."""

    prompt = Prompt(
        role=TravelTimeTemplate.prompt.role,
        task=(
            "Estimate how long the route takes from START to END. For each stretch, choose a "
            "running speed from its roads and the hour, add waits at signals and turns, then sum. "
            "If past trips or traffic are given, check the sum against them."
        ),
        knowledge=(
            f"{TravelTimeTemplate.prompt.knowledge} A route far longer than the fastest one often "
            "includes a stop."
        ),
    )
    legend = f"{BASE_LEGEND} The fastest route, if it differs much, is {LEGEND['expected']}."
    reasoning_words = REASONING_WORDS

    def spec(self, questions: TravelTimeQuestions, index: int, context: Context) -> RequestSpec:
        city, without = questions.city, context.settings.without
        route = Trajectory.of_route(city, questions.routes, index)
        assert route.route is not None
        free_s = float(free_flow_s(city, route.route)[0])
        opening = (
            f"{route.describe_start(questions.wall_clock_s[index], 'UTC')}\n"
            f"Route: {route.describe_motion(numbered=False)[0]}; {free_s:.0f} s at free flow."
        )
        ends = (route.lon[:1], route.lat[:1]), (route.lon[-1:], route.lat[-1:])
        fastest, lines, facts = fastest_routes(city.derived(build_router), *ends), [route.line], []
        if fastest.counts[0] and free_s > _INDIRECT_RATIO * free_flow_s(city, fastest)[0]:
            lines.append(expected_line(city, fastest))
            facts.append(f"The fastest route between its ends is {metres(fastest.length_m[0])}.")
        if "road" not in without:
            parts = enumerate(
                route.equal_parts(min(int(route.length_m // _STRETCH_M) + 1, _STRETCHES)), 1
            )
            facts += [_describe_stretch(city, n, part, "poi" not in without) for n, part in parts]
        asked_at = questions.asked_at[index]
        if questions.recent is not None and "history" not in without:
            facts += describe_traffic(questions.recent, route, asked_at)
        if context.history is not None and np.isfinite(asked_at):
            clock = questions.clock.hour[index], questions.clock.weekday[index]
            facts += context.history.before(asked_at).describe_times(route, *clock)
        question = f"How many seconds does this route take by {city.profile}?"
        if context.hint is not None:
            question = f"{describe_expected_time(context.hint)}\n{question}"
        signals = {"signals": nearby(city, route.line, context.settings.theta_m / 4).signals}
        panel = Panel("Whole route", view_of(*lines), lines, end_marks(route.line), signals)
        return RequestSpec(Summary(city, opening, [panel], facts, question), Estimate)


def expected_line(city: City, route: Routes) -> Line:
    """One route, to be drawn as the expected one."""
    lon, lat = route_points(city, route)[0].T
    return Line(lon, lat, "expected")


def _describe_stretch(city: City, number: int, stretch: Trajectory, with_places: bool) -> str:
    if (route := stretch.route) is None or not route.length_m[0]:
        return f"Stretch {number}: {metres(stretch.length_m)}."
    road_class = city.network.road_class[route.segment]
    main = int(np.bincount(road_class, route.metres).argmax())
    piece: Ints = route.segment >> 1
    name = city.pieces["name"][int(piece[(route.metres * (road_class == main)).argmax()])]
    clauses = [
        f"{metres(route.length_m[0])}, mostly {ROAD_CLASSES[main]}"
        + (f" {quoted_name(name)}" if name else ""),
        f"free flow {3.6 * route.length_m[0] / free_flow_s(city, route)[0]:.0f} km/h",
        with_count(round(signals_passed(city, route).sum()), "signal"),
        with_count(int(np.sum(np.abs(turns_rad(city, route)) > TURN_RAD)), "turn"),
        with_count(len(piece) - 1, "junction"),
    ]
    if with_places:
        clauses.append(with_count(int(city.derived(places_by_piece).count[piece].sum()), "place"))
    return f"Stretch {number}: {', '.join(clauses)}."


class FastMode(ModeTemplate):
    """The whole leg, a close-up of its fastest part, and its speed from start to end."""

    legend = f"{BASE_LEGEND} Fixes are {LEGEND['fixes']}, and halts {LEGEND['halt']}."
    reasoning_words = REASONING_WORDS

    def spec(self, questions: ModeQuestions, index: int, context: Context) -> RequestSpec:
        legs, city = questions.legs, questions.map
        leg = Trajectory.of_track(city, legs, index)
        assert leg.elapsed_s is not None
        opening = (
            f"{leg.describe_start(legs.departure[index], legs.zone_of(index))}\n"
            f"Whole leg: {'; '.join(leg.describe_motion(numbered=False))}."
        )
        step_s, halts = np.diff(leg.elapsed_s), find_halts(leg, 20, 10)
        bounds_s = np.linspace(0, leg.elapsed_s[-1], min(_PROFILE_STEPS, len(step_s)) + 1)
        speeds = speeds_kmh(leg, bounds_s)
        facts = [
            f"Mean km/h in each {bounds_s[1]:.0f} s: {listed(speeds)}.",
            f"Fixes are mostly {np.median(step_s):.0f} s apart; the longest gap is "
            f"{step_s.max():.0f} s and {metres(leg.step_m[step_s.argmax()])}.",
            f"{with_count(len(halts), 'halt')} of 20 s or more.",
        ]
        if halts:
            along_m, some = np.append(0, np.cumsum(leg.step_m)), longest(halts, 10)
            each = (f"{halt.seconds:.0f} s at {metres(along_m[halt.first])}" for halt in some)
            facts.append(f"Longest halts: {', '.join(each)}.")
        is_mapped = city is not None and not is_unmapped(city, leg.lon, leg.lat).all()
        if city is not None and is_mapped:
            layers = [name for name in self.layers[:2] if name not in context.settings.without]
            facts += _describe_layers(city, leg, layers, context)
        marks = [*end_marks(leg.line), *(halt.mark(leg) for halt in longest(halts, 5))]
        lines = [leg.line, Line(leg.lon, leg.lat, "fixes")]
        panels = [Panel("Whole leg", view_of(leg.line), lines, marks)]
        if is_mapped and panels[0].view.width_m > 2 * _CLOSE_UP_M:
            middle_s = bounds_s[speeds.argmax()] + bounds_s[1] / 2
            at = np.searchsorted(leg.elapsed_s, [middle_s])
            view = view_of(Line(leg.lon[at], leg.lat[at]), least_width_m=_CLOSE_UP_M)
            panels.append(Panel("Its fastest part", view, lines, marks))
        return RequestSpec(
            Summary(city, opening, panels, facts, "Which mode is this?"), self.schema
        )


class FastOwn(OwnTemplate):
    """All of the task's layers on one picture, and a close-up of the trip's end."""

    legend = f"{BASE_LEGEND} Fixes are {LEGEND['fixes']}, and places {LEGEND['pois']}."
    reasoning_words = REASONING_WORDS

    def spec(self, questions: OwnQuestions, index: int, context: Context) -> RequestSpec:
        query, city = super().spec(questions, index, context).query, questions.city
        assert isinstance(query, Query)
        trip = query.trajectory
        layers = [name for name in self.layers if name not in context.settings.without]
        near = nearby(city, trip.line, context.settings.theta_m)
        drawn = {key: rows for name in layers for key, rows in LAYERS[name].drawn(near).items()}
        drawn.pop("pieces", None)  # green would hide the roads' classes
        opening = (
            f"{trip.describe_start(query.departure, query.timezone)}\n"
            f"Whole trip: {'; '.join(trip.describe_motion(numbered=False))}."
        )
        lines = [trip.line, Line(trip.lon, trip.lat, "fixes")] if trip.has_fixes else [trip.line]
        panels = [Panel("Whole trip", view_of(trip.line), lines, query.ends, drawn)]
        if panels[0].view.width_m > _CLOSE_UP_M:
            end = view_of(Line(trip.lon[-1:], trip.lat[-1:]))
            panels.append(Panel("Its end", end, lines, query.ends, drawn))
        facts = _describe_layers(city, trip, layers, context)
        return RequestSpec(Summary(city, opening, panels, facts, query.question), self.schema)


def _describe_layers(city: City, trip: Trajectory, names: list[str], context: Context) -> list[str]:
    """A line for each clause, so that a long one can be left out alone."""
    around = LayerContext(city, trip, nearby(city, trip.line, context.settings.theta_m), True)
    layers = [LAYERS[name] for name in names]
    return [f"Its {one.title}: {text}." for one in layers for text in one.describe(around) if text]
