"""The fast template of anomaly, and the review of a detour that another engine has found."""

import json
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Bools
from waylore.city import Access, City
from waylore.city.routes import Routes, locate
from waylore.drawing import LEGEND, Line, Mark, end_marks, is_unmapped, nearby
from waylore.engines.trajmllm.fast.motion import find_halts, listed, longest
from waylore.engines.trajmllm.fast.templates import REASONING_WORDS, expected_line
from waylore.engines.trajmllm.history import free_flow_s
from waylore.engines.trajmllm.layout import BASE_LEGEND, Panel, Summary, view_of
from waylore.engines.trajmllm.prompt import Prompt, metres
from waylore.engines.trajmllm.templates import (
    AnomalyTemplate,
    Answer,
    Context,
    Probability,
    RequestSpec,
    Row,
    one_of,
    verdict_schema,
)
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.routing.router import build_router, fastest_routes
from waylore.tasks import Dataset

_PROBES = 12
"""The fixes between each two of which the driven route is compared with the fastest."""
_MOST_OF_EXTRA = 0.8
"""The close-up is of the shortest stretch that holds this share of the most extra time."""
_LEAST_EXTRA_M, _LEAST_LEAP_M = 150.0, 80.0
_CLOSER = 0.75
"""A close-up that is wider than this share of the whole is left out."""
_HALT_S, _HALTS = 60.0, 4
_OFF_ROAD_M = 30.0
_LISTED_STEPS, _LISTED_RUNS, _NUMBERED = 24, 3, 6
VERDICTS = ("detour", "errand", "round trip", "road layout", "GPS fault", "ordinary")


class _Comparison(NamedTuple):
    """A stretch as it was driven, beside the fastest route between its ends."""

    first: int
    last: int
    driven_m: float
    driven_s: float
    """At free flow."""
    fastest: Routes

    @property
    def extra_m(self) -> float:
        return self.driven_m - float(self.fastest.length_m[0])

    def describe(self, city: City) -> str:
        return (
            f"Fixes {self.first}-{self.last}: driven {metres(self.driven_m)} "
            f"({self.driven_s:.0f} s at free flow), expected {metres(self.fastest.length_m[0])} "
            f"({free_flow_s(city, self.fastest)[0]:.0f} s)."
        )


class FastAnomaly(AnomalyTemplate):
    """The whole track beside the expected route, and a close-up of its most doubtful part."""

    prompt = Prompt(
        role=AnomalyTemplate.prompt.role,
        task=(
            "Judge how likely this trip is to be abnormal. Check that the fixes lie on roads, "
            "that each step could be driven in its time, and that the route is a sensible way "
            "from START to END. Ordinary trips may get a close-up too."
        ),
        knowledge=(
            "About one trip in twenty is abnormal. A GPS fault is a run of fixes shifted off the "
            "route with a long step at each end, or a jump to another route. A detour leaves the "
            "direct way and adds a quarter or more to the length. These are ordinary: noise, or "
            "one stray fix; a pause in the log; waiting; a side trip to a halt; one-way systems, "
            "ramps and a longer way by faster roads; leaving the mapped area."
        ),
    )
    legend = (
        f"{BASE_LEGEND} The expected route is {LEGEND['expected']}, halts are {LEGEND['halt']}, "
        "and yellow tags are fix numbers."
    )
    reasoning_words = REASONING_WORDS

    def spec(self, questions: Dataset, index: int, context: Context) -> RequestSpec:
        track, hint = Trajectory.of_match(questions.matched, index, on_route=False), context.hint
        question, stretch = "Is this trip abnormal?", _suspect(hint, "")
        if hint is not None:
            finding = "marks no part as odd"
            if stretch is not None:
                finding = f"suspects fixes {stretch[0]}-{stretch[1]} ({hint['reason']})"
            question = f"A statistical detector {finding}. It may be wrong.\n{question}"
        summary = _summary(questions, index, track, context, stretch, question)
        return RequestSpec(summary, verdict_schema(track.last))


class Review(Answer):
    """A verdict on a detour."""

    verdict: one_of(VERDICTS)  # type: ignore[valid-type]
    score: Probability


class ReviewTemplate(FastAnomaly):
    """The hint names the stretch. The reasoning is shown to whoever may raise it with a driver."""

    prompt = Prompt(
        role="You are a fleet auditor who decides which trips to raise with their drivers.",
        task=(
            "A detector found extra distance in this trip. Say what best explains it, and how "
            "likely it is that the driver went out of the way for no good reason."
        ),
        knowledge=(
            "A detour adds distance without a halt or any need. An errand leads to a halt or a "
            "turning point where someone could get in or out. A round trip ends near its start. "
            "Road layout covers one-way systems, ramps, bridges, faster roads and roads that the "
            "map lacks. A GPS fault puts fixes off the roads or makes impossible steps."
        ),
    )
    reply_keys = MappingProxyType(
        {
            "verdict": f"one of {json.dumps(VERDICTS)}",
            "score": "probability of a needless detour, 0.00 to 1.00",
        }
    )
    columns = MappingProxyType({"verdict": pl.String, "score": pl.Float64})
    reasoning_words = 50

    def spec(self, questions: Dataset, index: int, context: Context) -> RequestSpec:
        track = Trajectory.of_match(questions.matched, index, on_route=False)
        stretch = _suspect(context.hint, "detour_") or _suspect(context.hint, "")
        where = "" if stretch is None else f" at fixes {stretch[0]}-{stretch[1]}"
        question = f"What explains the extra distance{where}?"
        return RequestSpec(_summary(questions, index, track, context, stretch, question), Review)


def _suspect(hint: Row | None, prefix: str) -> tuple[int, int] | None:
    if hint is None or hint.get(f"{prefix}first_fix") is None:
        return None
    return hint[f"{prefix}first_fix"], hint[f"{prefix}last_fix"]


def _summary(
    data: Dataset,
    index: int,
    track: Trajectory,
    context: Context,
    stretch: tuple[int, int] | None,
    question: str,
) -> Summary:
    city, trips, without = data.city, data.trips, context.settings.without
    whole, worst = _compare(city, track, stretch)
    stretch = stretch or _most_doubtful(track, worst)
    halts = longest(find_halts(track, _HALT_S), _HALTS)
    facts = [one.describe(city) for one in (whole, worst) if one is not None]
    facts = list(dict.fromkeys(facts))
    lines = [track.line, Line(track.lon, track.lat, "fixes")]
    marks = [*end_marks(track.line), *(halt.mark(track) for halt in halts)]
    expected = [] if whole is None else [expected_line(city, whole.fastest)]
    view = view_of(track.line, *expected)
    panels = [Panel("Whole trip", view, expected + lines, marks + _numbers(track, 0, track.last))]
    if stretch is not None:
        first, last = max(stretch[0] - 2, 0), min(stretch[1] + 2, track.last)
        part = Line(track.lon[first : last + 1], track.lat[first : last + 1])
        if worst is not None and worst.first < last and first < worst.last:
            expected = [expected_line(city, worst.fastest)]
        layers = {}
        if halts and "poi" not in without:
            apart = np.full((2 * len(halts), 2), np.nan)  # a line that breaks after every halt
            apart[::2] = [mark[:2] for mark in marks[2:]]
            layers["pois"] = nearby(city, Line(*apart.T), context.settings.theta_m / 2).pois
        shown = [*expected, track.line._replace(role="rest"), part, lines[1]]
        title, tags = f"Fixes {first}-{last}", _numbers(track, first, last)
        if (close := view_of(part)).width_m < _CLOSER * view.width_m:
            panels.append(Panel(title, close, shown, marks + tags, layers))
        if last - first <= _LISTED_STEPS:
            facts.append(f"Steps from fix {first}, in metres: {listed(track.step_m[first:last])}.")
    if track.elapsed_s is not None:
        each = (f"{halt.seconds:.0f} s at fix {halt.first}" for halt in halts)
        facts.append(f"Halts of a minute or more: {', '.join(each) or 'none'}.")
    facts.append(_describe_longest_steps(track))
    if "road" not in without:
        facts += _describe_fit(data, index, track)
    if context.history is not None:
        facts += context.history.before(trips.departure[index]).describe_lengths(track)
    motion = track.describe_motion(numbered=True)[0]
    start = track.describe_start(trips.departure[index], trips.zone_of(index))
    opening = f"{start}\nTrip: {motion}."
    return Summary(city, opening, panels, facts, question)


def _compare(
    city: City, track: Trajectory, stretch: tuple[int, int] | None
) -> tuple[_Comparison | None, _Comparison | None]:
    """From the first matched fix to the last; and a given stretch, or else the least direct."""
    route, row = track.route, track.row
    if route is None or row is None or track.offset_m is None or (row >= 0).sum() < 2:
        return None, None
    placed = np.flatnonzero(row >= 0)
    row, offset_m = row[placed], track.offset_m[placed]
    speed_mps = city.network.speed_mps[route.segment]
    left_m = route.to_m[row] - offset_m
    # Across a break in the route, the line through the fixes stands in for it.
    track_m = np.diff(np.append(0, np.cumsum(track.step_m))[placed], prepend=0)
    gap_m = np.cumsum(track_m * (np.diff(route.part[row], prepend=route.part[row[0]]) != 0))
    along_m = np.cumsum(route.metres)[row] - left_m + gap_m
    along_s = np.cumsum(route.metres / speed_mps)[row] - left_m / speed_mps[row]
    along_s += gap_m / speed_mps.mean()
    if stretch is None:
        probes = np.searchsorted(along_m, np.linspace(along_m[0], along_m[-1], _PROBES))
    else:
        probes = np.searchsorted(placed, stretch)
    probes = np.unique([0, *probes.clip(max=len(placed) - 1), len(placed) - 1])
    start, end = (probes[side] for side in np.triu_indices(len(probes), 1))
    router = city.derived(build_router)
    points = router.snapped(locate(city, route.segment[row[probes]], offset_m[probes]))
    fastest = fastest_routes(router, *(points.take(probes.searchsorted(at)) for at in (start, end)))
    driven_m, driven_s = along_m[end] - along_m[start], along_s[end] - along_s[start]

    def pair(at: int) -> _Comparison | None:
        ends = int(placed[start[at]]), int(placed[end[at]])
        found = _Comparison(*ends, driven_m[at], driven_s[at], fastest.take(np.array([at])))
        return found if fastest.counts[at] else None

    whole = pair(len(probes) - 2)
    if stretch is not None:
        off = np.abs(placed[start] - stretch[0]) + np.abs(placed[end] - stretch[1])
        return whole, pair(int(off.argmin()))
    extra_s = np.where(fastest.counts > 0, driven_s - free_flow_s(city, fastest), 0).clip(0)
    worst = pair(
        int(np.where(extra_s >= _MOST_OF_EXTRA * extra_s.max(), driven_m, np.inf).argmin())
    )
    return whole, worst if worst is not None and worst.extra_m >= _LEAST_EXTRA_M else None


def _most_doubtful(track: Trajectory, worst: _Comparison | None) -> tuple[int, int] | None:
    """The least direct stretch, or else the steps that are far longer than those beside them."""
    step_s = np.ones(len(track.step_m)) if track.elapsed_s is None else np.diff(track.elapsed_s)
    speed = np.pad(track.step_m / step_s.clip(1), 1, "reflect" if len(step_s) > 1 else "edge")
    leap_m = track.step_m - step_s * (speed[:-2] + speed[2:]) / 2
    steps = np.argsort(-leap_m, kind="stable")[:2]
    steps = steps[leap_m[steps] >= max(_LEAST_LEAP_M, leap_m.max() / 2)]
    # A route that is matched to shifted fixes goes out to them and back.
    if worst is not None and worst.extra_m > 4 * leap_m.max():
        return worst.first, worst.last
    if not len(steps):
        return None if worst is None else (worst.first, worst.last)
    steps = steps[np.abs(steps - steps[0]) <= _LISTED_STEPS - 6]
    return int(steps.min()), int(steps.max()) + 1


def _numbers(track: Trajectory, first: int, last: int) -> list[Mark]:
    fixes = np.unique(np.linspace(first, last, _NUMBERED).round().astype(int))
    inner = fixes[(fixes > 0) & (fixes < track.last)].tolist()
    return [Mark(track.lon[fix], track.lat[fix], "point", str(fix)) for fix in inner]


def _describe_longest_steps(track: Trajectory) -> str:
    texts = []
    for step in np.sort(np.argsort(-track.step_m, kind="stable")[:2]).tolist():
        time = track.elapsed_s
        taking = "" if time is None else f" in {time[step + 1] - time[step]:.0f} s"
        texts.append(f"{metres(track.step_m[step])}{taking} after fix {step}")
    usual = metres(float(np.median(track.step_m)))
    return f"Longest steps: {', '.join(texts)}; the median is {usual}."


def _describe_fit(data: Dataset, index: int, track: Trajectory) -> list[str]:
    city, offsets = data.city, data.trips.offsets
    away_m = data.matched.fixes.distance_m[offsets[index] : offsets[index + 1]]
    beyond = is_unmapped(city, track.lon, track.lat)
    off_route = ~(away_m <= _OFF_ROAD_M) & ~beyond
    facts = [f"Fixes over {metres(_OFF_ROAD_M)} from the matched roads: {_runs(off_route)}."]
    if beyond.any():
        facts.append(f"Fixes in unmapped land: {_runs(beyond)}.")
    if (route := track.route) is not None:
        wrong_m = route.metres[city.network.access[route.segment] == Access.WRONG_WAY].sum()
        facts += [f"{metres(wrong_m)} are against one-way streets."] if wrong_m >= 10 else []
    return facts


def _runs(fixes: Bools) -> str:
    """The longest few runs, such as "3, 10-14 and 2 more"."""
    runs = np.flatnonzero(np.diff(fixes, prepend=False, append=False)).reshape(-1, 2)
    kept = runs[np.sort(np.argsort(runs[:, 0] - runs[:, 1], kind="stable")[:_LISTED_RUNS])]
    texts = (str(first) if end == first + 1 else f"{first}-{end - 1}" for first, end in kept)
    more = f" and {len(runs) - len(kept)} more runs" if len(runs) > len(kept) else ""
    return (", ".join(texts) or "none") + more
