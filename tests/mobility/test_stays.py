import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import waylore as wl
from tests.maps import degrees
from tests.mobility.logs import EIGHT, go, log, round_trip, wait
from waylore._core.geometry import distance_m
from waylore.cli import main
from waylore.mobility import logs


def test_stays_include_the_fixes_that_cutting_leaves_out():
    trips = wl.read_trips(round_trip(van="a"))
    stays = wl.stays(trips)
    assert len(trips) == 2
    assert stays.select("driver", "place", "visits", "duration_s", "local_arrival").rows() == [
        ("a", 1, 2, 3600, "2026-03-02 08:00:00"),
        ("a", 2, 1, 1800, "2026-03-02 09:03:20"),
        ("a", 1, 2, 1200, "2026-03-02 09:36:40"),
    ]
    np.testing.assert_allclose(stays["lon"], degrees([0, 2000, 0], [0, 0, 0])[0])
    assert stays.equals(wl.stays(wl.read_trips(round_trip(van="a"), cut=False)))


def test_drivers_share_places_in_any_row_order_and_batch(monkeypatch):
    fleet = pl.concat([round_trip(van=name) for name in (3, 1, 2)])
    expected = wl.stays(fleet)
    monkeypatch.setattr(logs, "_BATCH_FIXES", 100)
    assert wl.stays(fleet.sample(fraction=1, shuffle=True, seed=0)).equals(expected)
    places = wl.stays(fleet, places=True).select("place", "visits", "drivers", "days", "total_s")
    assert places.rows() == [(1, 6, 3, 1, 14_400), (2, 3, 3, 1, 5_400)]


def test_files_without_a_driver_are_one_person_unless_they_overlap(tmp_path):
    round_trip().write_parquet(tmp_path / "a.parquet")
    round_trip().write_parquet(tmp_path / "b.parquet")
    assert wl.stays(tmp_path)["driver"].to_list() == ["a.parquet"] * 3 + ["b.parquet"] * 3
    round_trip().with_columns(pl.col("time") + 86_400).write_parquet(tmp_path / "b.parquet")
    stays = wl.stays(tmp_path)
    assert (stays["driver"].null_count(), stays["duration_s"].max()) == (5, 86_400 - 5800 + 3600)


@pytest.mark.parametrize(("away_m", "durations"), [(20, [800]), (280, [600]), (3000, [])])
def test_a_silence_is_a_stay_only_if_it_ends_nearby(away_m, durations):
    frame = log(go(0, (-1000, 0), (0, 0)), go(900, (away_m, 0), (away_m + 1000, 0)))
    assert wl.stays(frame)["duration_s"].to_list() == pytest.approx(durations, abs=1)


def test_a_spike_does_not_split_a_stay():
    frame = log(go(0, (-1000, 0), (0, 0)), wait((0, 0), 100, 500), go(500, (0, 0), (1000, 0)))
    frame[15, "lat"] += 0.01
    assert wl.stays(frame)["duration_s"].to_list() == [400]


def test_no_stays_is_an_empty_table():
    frame = log(go(0, (0, 0), (3000, 0)))
    assert wl.stays(frame).schema == wl.stays(round_trip()).schema
    assert len(wl.stays(frame)) == len(wl.stays(frame, places=True)) == 0
    assert wl.stays(frame, diary=True)["kind"].to_list() == ["leg"]
    assert wl.stays(log(wait((0, 0), 0, 900)), diary=True)["kind"].to_list() == ["stay"]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10_000))
def test_the_trackintel_preset_is_the_plain_sliding_window(seed):
    random = np.random.default_rng(seed)
    places = np.cumsum(random.normal(0, 35, (80, 2)), axis=0)
    seconds = np.cumsum(random.choice([10, 60, 200, 1000], 80, p=[0.4, 0.4, 0.15, 0.05]))
    lon, lat = degrees(*places.T)
    start, expected = 0, []
    for fix in range(1, 80):
        if seconds[fix] - seconds[fix - 1] > 900:
            start = fix
        elif distance_m(lon[start], lat[start], lon[fix], lat[fix]) >= 100:
            expected, start = [*expected, (seconds[start], seconds[fix])], fix
    expected = [(a, b) for a, b in [*expected, (seconds[start], seconds[-1])] if b - a >= 300]
    found = wl.stays(log(np.column_stack([places, seconds])), preset="trackintel")
    assert found.select(pl.col("arrival", "departure").dt.epoch("s") - EIGHT).rows() == expected


def test_a_diary_accounts_for_all_the_time():
    frame = log(
        wait((0, 0), -20, 1800),
        go(1800, (0, 0), (900, 0), speed_mps=1.5),
        go(2420, (1200, 0), (12_000, 0), speed_mps=18),
        wait((12_000, 0), 3020, 4000),
        go(20_000, (0, 0), (900, 0), speed_mps=1.5),
    )
    diary = wl.stays(frame, diary=True)
    assert diary["kind"].to_list() == ["stay", "leg", "leg", "stay", "gap", "leg"]
    assert (diary["mode"] == "walk").to_list() == [None, True, False, None, None, True]
    assert diary["start"][1:].equals(diary["end"][:-1])
    assert diary["local_start"][0] == "2026-03-02 08:00:00"
    assert diary["distance_m"][2] == pytest.approx(11_000, abs=200)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius_m": 0}, "`radius_m=` must be above zero"),
        ({"preset": "li"}, "takes waylore, trackintel"),
        ({"places": True, "diary": True}, "not both"),
        ({"model": "folder"}, "unless `diary=True`"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(wl.InputError, match=message):
        wl.stays(round_trip(), **options)


def test_tracks_without_times_are_refused():
    with pytest.raises(wl.InputError, match="needs times"):
        wl.stays(round_trip().drop("time"))


@pytest.mark.parametrize(
    ("words", "rows"),
    [
        ("stays -o out.gpkg", 3),
        ("stays --places -o out.geojson", 2),
        ("stays --diary -o out.csv", 5),
        ("summary --by driver,week -o out.csv", 1),
        ("flows --cell-m 500 -o out.gpkg", 2),
        ("flows --totals -o out.geojson", 2),
    ],
)
def test_the_commands(words, rows, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    round_trip(van="a").write_csv("log.csv")
    with pytest.raises(SystemExit, match="0"):
        main([*words.split(), "log.csv"])
    assert capsys.readouterr().out.startswith(f"{rows} row")
    assert (tmp_path / words.split()[-1]).exists()
