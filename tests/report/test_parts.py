"""What a page claims, and what it leaves out."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import waylore as wl
from tests.asking import first
from tests.report.reader import page_data
from waylore import ragged
from waylore.analysis import showcase
from waylore.report import base_map, traffic
from waylore.report.overview import Hours
from waylore.report.scores import Entrant, Section
from waylore.report.shapes import pack, pixels, simplified
from waylore.report.wording import percent


@pytest.mark.parametrize(
    ("rival", "tested", "verdict"),
    [
        ((100, 91, 110), 500, "better than the best baseline (near, 100 s)"),
        ((100, 89, 110), 500, "too close to call against the best baseline (near, 100 s)"),
        ((60, 55, 65), 500, "worse than the best baseline (near, 60 s)"),
        ((100, 99, 101), 5, "too few to rank"),
    ],
)
def test_only_a_gap_between_intervals_is_a_win(rival, tested, verdict):
    entrants = [
        Entrant("far", False, 300, 290, 310),
        Entrant("near", False, *rival),
        Entrant("classic", True, 80, 70, 90),
    ]
    assert (
        verdict
        in Section("travel-time", False, entrants, "classic", tested, [], []).finding().detail
    )


def test_a_slow_hour_is_named_only_if_it_is_clear(simulation, helsinki):
    matched = wl.match(simulation.trips, helsinki)
    hour = int(Hours.of(matched).finding().claim.split("from ")[1][:2])
    assert hour in (7, 8, 16, 17)
    shuffled = np.random.default_rng(0).permutation(simulation.trips.departure)
    anytime = replace(matched, trips=replace(simulation.trips, departure=shuffled))
    assert Hours.of(anytime).finding().claim.startswith("No hour")


def test_a_share_is_never_rounded_to_all_or_none():
    shown = [percent(part, 100_000) for part in (0, 1, 50_000, 99_800, 99_999, 100_000)]
    assert shown == ["0%", "under 0.1%", "50%", "99.8%", "over 99.9%", "100%"]


def test_pixels_are_those_of_web_maps():
    world = 256 * 2**18
    corner = pixels(np.array([0.0, -180.0]), np.array([0.0, 85.0511287798]))
    assert corner.tolist() == [[world // 2, world // 2], [0, 0]]


@given(st.lists(st.lists(st.tuples(*[st.integers(0, 2**26)] * 2), min_size=2), min_size=1))
def test_lines_keep_their_ends_however_they_are_cut_down(lines):
    offsets = ragged.offsets_from([len(line) for line in lines])
    packed = pack(*simplified(np.concatenate(lines), offsets, 4))
    points, offsets = (
        np.reshape(packed["steps"], (-1, 2)).cumsum(0),
        ragged.offsets_from(packed["counts"]),
    )
    assert [*map(tuple, points[offsets[:-1]])] == [line[0] for line in lines]
    assert [*map(tuple, points[offsets[1:] - 1])] == [line[-1] for line in lines]


def test_past_its_limits_a_page_keeps_the_busiest_and_says_so(
    simulation, helsinki, tmp_path, monkeypatch
):
    monkeypatch.setattr(base_map, "MOST_PIECES", 100)
    monkeypatch.setattr(traffic, "_MOST_CELLS", 150)
    monkeypatch.setitem(showcase._MOST_SEARCHED, "classic", 10)
    matched = wl.match(first(simulation.trips, 25), helsinki)
    wl.analyze(matched, output=tmp_path / "out", engine="classic")
    data, page = page_data(path := tmp_path / "out" / "report.html"), path.read_text()
    assert len(data["map"]["roads"]["counts"]) == 100
    assert 0 < len(data["traffic"]["cellSteps"]) <= 150
    assert max(data["traffic"]["passes"]) == traffic.passes(matched).max()
    assert f"100 of {len(helsinki.pieces):,} pieces of road" in page
    assert "only for roads driven more than" in page
    assert "among a random 10 trips" in page


def test_a_destination_is_asked_from_half_of_the_trip(simulation, helsinki):
    trips = first(simulation.trips, 60)
    found = wl.evaluate("destination", trips, helsinki, engine="classic", exam="at 50%")

    def answer(trips):
        data = showcase.Dataset(trips, helsinki)
        results = showcase.Results(data, pl.DataFrame(), {"destination": found}, {}, 0)
        return showcase._destinations(results, np.array([0]))[0]

    lat = trips.lat.copy()
    lat[trips.fix_counts[0] // 2 : trips.fix_counts[0]] += 0.003
    assert answer(replace(trips, lat=lat)) == answer(trips)
