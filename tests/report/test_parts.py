"""What a page claims, and what it leaves out."""

import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import waylore as wl
from tests.asking import first
from tests.report.reader import only_tasks, page_data
from waylore._core import ragged
from waylore._core.display import percent
from waylore.engines.classic.anomaly import ClassicAnomaly
from waylore.report import base_map, trips_page
from waylore.report.base_map import pack, pixels
from waylore.report.road_layout import as_percent
from waylore.report.scores import HeadlineScore, compare
from waylore.report.trips_page import HourlyStats
from waylore.tasks import Dataset, find_task
from waylore.tasks.cards import ReportModel, TripDetails
from waylore.workflows import trip_report


@pytest.mark.parametrize(
    ("baseline", "tested", "verdict"),
    [
        ((100, 91, 110), 500, "better than the best simple method (near, 100 s)"),
        ((100, 89, 110), 500, "too close to call against the best simple method (near, 100 s)"),
        ((60, 55, 65), 500, "worse than the best simple method (near, 60 s)"),
        ((100, 99, 101), 5, "too few to rank"),
    ],
)
def test_only_a_gap_between_intervals_is_a_win(baseline, tested, verdict):
    scores = [
        HeadlineScore("far", False, 300, 290, 310),
        HeadlineScore("near", False, *baseline),
        HeadlineScore("classic", True, 80, 70, 90),
    ]
    assert verdict in compare(find_task("travel-time"), scores, "classic", tested).detail


def test_a_slow_hour_is_named_only_if_it_is_clear(simulation, helsinki):
    matched = wl.match(simulation.trips, helsinki)
    hour = int(HourlyStats.of(matched).finding().claim.split("from ")[1][:2])
    assert hour in (7, 8, 16, 17)
    shuffled = np.random.default_rng(0).permutation(simulation.trips.departure)
    anytime = replace(matched, trips=replace(simulation.trips, departure=shuffled))
    assert HourlyStats.of(anytime).finding().claim.startswith("No hour")


def test_hours_as_slow_as_the_slowest_are_named_with_it():
    kmh, errors = np.full(24, 30.0), np.full(24, 0.5)
    kmh[[8, 17, 19]] = 24, 19.3, 18.7
    assert HourlyStats(kmh, kmh, errors, kmh).finding().detail.endswith("just as slow from 17:00.")
    assert "just as slow" not in HourlyStats(kmh, kmh, errors / 10, kmh).finding().detail


def test_an_hour_with_few_trips_is_not_called_the_slowest():
    kmh, errors, trips = np.full(24, 30.0), np.full(24, 0.5), np.full(24, 200.0)
    kmh[[8, 19]], errors[19], trips[19] = (20, 19), 2, 12
    finding = HourlyStats(trips, kmh, errors, trips).finding()
    assert finding.claim == "Trips are slowest from 08:00 to 09:00."
    assert finding.detail.startswith("The 200 trips then")


def test_a_share_is_never_rounded_to_all_or_none():
    shown = [percent(part, 100_000) for part in (0, 1, 50_000, 99_800, 99_999, 100_000)]
    assert shown == ["0%", "under 0.1%", "50%", "99.8%", "over 99.9%", "100%"]


def test_a_roads_probability_is_never_rounded_to_all_or_none():
    shown = pl.DataFrame({"p": [0.002, 0.5, 0.999, None]}).select(as_percent("p"))
    assert shown.to_series().to_list() == ["under 1%", "50%", "over 99%", None]


def test_pixels_are_those_of_web_maps():
    world = 256 * 2**18
    corner = pixels(np.array([0.0, -180.0]), np.array([0.0, 85.0511287798]))
    assert corner.tolist() == [[world // 2, world // 2], [0, 0]]


@given(st.lists(st.lists(st.tuples(*[st.integers(0, 2**26)] * 2), min_size=2), min_size=1))
def test_lines_keep_their_ends_when_simplified(lines):
    offsets = ragged.offsets_from([len(line) for line in lines])
    packed = pack(np.concatenate(lines), offsets, 4)
    points, offsets = (
        np.reshape(packed["steps"], (-1, 2)).cumsum(0),
        ragged.offsets_from(packed["counts"]),
    )
    assert [*map(tuple, points[offsets[:-1]])] == [line[0] for line in lines]
    assert [*map(tuple, points[offsets[1:] - 1])] == [line[-1] for line in lines]


def test_past_its_limits_a_page_keeps_the_busiest_and_says_so(
    simulation, helsinki, tmp_path, monkeypatch
):
    monkeypatch.setattr(base_map, "_MAX_PIECES", 100)
    monkeypatch.setattr(trips_page, "_MAX_CELLS", 150)
    monkeypatch.setattr("waylore.tasks.similar._REPORT_SEARCH_FAST", 10)
    matched = wl.match(first(simulation.trips, 25), helsinki)
    wl.analyze(matched, output=tmp_path / "out", engine="classic")
    data, page = page_data(path := tmp_path / "out" / "report.html"), path.read_text()
    assert len(data["map"]["roads"]["counts"]) == 100
    assert 0 < len(data["traffic"]["cellSteps"]) <= 150
    driven = matched.routes.segment[matched.routes.metres > 0]
    assert max(data["traffic"]["passes"]) == np.bincount(driven).max()
    assert f"100 of {len(helsinki.pieces):,} pieces of road" in page
    assert "only for roads driven more than" in page
    assert "among a random 10 trips" in page


def test_a_destination_is_asked_from_half_of_the_trip(simulation, helsinki):
    trips = first(simulation.trips, 60)
    found = wl.evaluate("destination", trips, helsinki, engine="classic", exam="at 50%")

    def answer(trips):
        data = Dataset(trips, helsinki)
        details = TripDetails(data, pl.DataFrame(), np.array([0]), np.array([0]), 0)
        model = ReportModel("classic", found.best.pipeline.tabulate, True, {0: ""})
        found.task.add_details(details, [model])
        [part] = details.parts[0]
        return part.layers[0].pins

    lat = trips.lat.copy()
    lat[trips.fix_counts[0] // 2 : trips.fix_counts[0]] += 0.003
    assert answer(replace(trips, lat=lat)) == answer(trips)


def test_a_stretch_of_route_runs_from_one_fix_to_another(simulation, helsinki):
    data = Dataset(first(simulation.trips, 3), helsinki)
    details, fixes = TripDetails(data, pl.DataFrame(), np.arange(3), np.arange(3), 0), [2, 7]
    [line] = details.route(2, *fixes)
    placed = data.matched.take([2]).fix_table()[fixes].select("matched_lon", "matched_lat")
    assert line[[0, -1]] == pytest.approx(placed.to_numpy(), abs=1e-6)
    assert details.route(2, 4, 4) == []


def test_a_score_counts_the_trips_that_were_asked(simulation, helsinki, tmp_path, monkeypatch):
    only_tasks(monkeypatch, ("similar",))
    monkeypatch.setattr("waylore.tasks.similar._QUERIES", 4)
    trips = first(simulation.trips, 100)
    found = wl.analyze(trips, helsinki, output=tmp_path / "out", engine="classic")
    assert found.evaluations["similar"].trips["test"] == 10
    page = (tmp_path / "out" / "report.html").read_text()
    assert "engine on 4 trips that it had not seen" in page
    assert "from a random 4 of the test trips" in page


def test_a_trip_that_a_task_leaves_out_is_not_called_unseen(simulation, helsinki):
    data = Dataset(first(simulation.trips, 40), helsinki)
    found = wl.evaluate("travel-time", data.matched, engine="classic")
    left_out, learnt = np.setdiff1d(np.arange(40), found.test_rows)[:2]
    found = replace(found, left_out={"over 60 minutes": 1})
    results = trip_report.Results(
        data, pl.DataFrame(), {"travel-time": found}, {"travel-time": [learnt]}, 0
    )
    rows = np.array([left_out, learnt, found.test_rows[0]])
    notes = list(trip_report._training_notes(results, found, "classic", rows).values())
    assert "neither fitted nor scored" in notes[0]
    assert "over 60 minutes" in notes[0]
    assert notes[1] == notes[2] == "The model had not seen this trip."  # by cross-fitting


def test_trips_off_the_map_do_not_fill_the_worst_matches():
    status = ["not matched"] * 40 + ["partly matched", "matched"]
    table = pl.DataFrame({"status": status, "confidence": [0] * 40 + [0.5, 0.3]}, strict=False)
    table = table.with_row_index("row").with_columns(
        fixes=9, parts=1, left_map=pl.col("status") == "not matched"
    )
    worst = trip_report._worst_matches(table)
    assert worst.kinds[:3] == ["left the map", "matched", "partly matched"]
    assert worst.rows[:4].tolist() == [0, 41, 40, 1]


def test_an_engine_that_gives_only_a_score_still_has_its_anomalies_listed(
    simulation, helsinki, tmp_path, monkeypatch
):
    predict = ClassicAnomaly.predict
    monkeypatch.setattr(ClassicAnomaly, "predict", lambda *given: predict(*given).select("score"))
    trips = first(simulation.trips, 1)
    lat = trips.lat.copy()
    lat[5] += 0.02
    wl.analyze(replace(trips, lat=lat), helsinki, output=tmp_path / "out")
    [line] = page_data(tmp_path / "out" / "report.html")["lists"][0]["lines"]
    assert re.fullmatch(r"odd · score [\d.]+", line)
