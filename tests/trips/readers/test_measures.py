import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.trips.samples import assert_same, drive
from waylore._io import spill
from waylore.trips import read_trips
from waylore.trips.readers import frames

SPEED_MPS = 11.12
"""Of `drive`."""


def values(frame, key, **options):
    return read_trips(frame, **options).fix_values.get(key)


@pytest.mark.parametrize(
    ("name", "cell", "key", "expected"),
    [
        ("Speed (km/h)", "40,03", "speed_mps", SPEED_MPS),
        ("speedMph", 24.87, "speed_mps", SPEED_MPS),
        ("SPEED_IN_KNOTS", 21.62, "speed_mps", SPEED_MPS),
        ("speed", 11.12, "speed_mps", SPEED_MPS),
        ("gps_speed", 40.03, "speed_mps", SPEED_MPS),
        ("speed", 24.87, "speed_mps", SPEED_MPS),
        ("sog", 21.62, "speed_mps", SPEED_MPS),
        ("Course", -2, "heading_deg", 358),
        ("heading", 0, "heading_deg", 0),
        ("bearing_rad", 0.1, "heading_deg", 5.73),
        ("horizontalAccuracy", 5, "accuracy_m", 5),
        ("Accuracy (ft)", 10, "accuracy_m", 3.048),
    ],
)
def test_usual_names_and_units(name, cell, key, expected):
    np.testing.assert_allclose(
        values(drive(20).with_columns(pl.lit(cell).alias(name)), key), expected, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "cell", "subject"),
    [
        *(("speed", cell, "speeds") for cell in (0, -1, 70, "fast")),
        ("speed_kmh", 11.12, "speeds"),
        ("heading", 180, "headings"),
        ("accuracy", 0, "accuracies"),
    ],
)
def test_a_column_at_odds_with_the_track_is_left_out(name, cell, subject):
    trips = read_trips(drive(20).with_columns(pl.lit(cell).alias(name)))
    assert trips.fix_values == {}
    assert "left out" in trips.reading.inferred[subject]


@pytest.mark.parametrize("name", ["hdop", "speed_limit", "vertical_accuracy", "Accuracy (%)"])
def test_other_measures_are_not_mistaken(name):
    assert read_trips(drive(20, **{name: 11})).fix_values == {}


def test_sparse_fixes_cannot_tell_mph_from_knots():
    frame = drive(20, step_s=60).with_columns(lat=41.1 + pl.int_range(20) * 0.006, speed=25)
    trips = read_trips(frame)
    assert trips.fix_values == {}
    assert "speed_kmh" in trips.reading.inferred["speeds"]


def test_each_vehicle_has_its_own_unit_or_else_its_files():
    def fleet(*speeds):
        parts = (drive(n, vehicle=f"v{i}").with_columns(speed=v) for i, (n, v) in enumerate(speeds))
        return values(pl.concat(parts), "speed_mps")

    np.testing.assert_allclose(fleet((20, 40.03), (2, 40.03)), SPEED_MPS, rtol=1e-3)
    mixed = fleet((20, 40.03), (20, 11.12), (2, 40.03))
    np.testing.assert_allclose(mixed, [SPEED_MPS] * 40 + [np.nan] * 2, rtol=1e-3)


def test_columns_may_be_named_or_left_out():
    frame = drive(20, v_kmh=40.03, accuracy=4)
    trips = read_trips(frame, columns={"speed_mps": "v_kmh", "accuracy_m": ""})
    assert list(trips.fix_values) == ["speed_mps"]


def test_gpx_elements_and_files_without_them(save):
    point = '<trkpt lon="-8.61" lat="41.10{0}"><time>2024-01-15T09:00:{0}0Z</time>{1}</trkpt>'
    inside = [
        "<course>3</course><speed>11</speed>",
        "",
        "<extensions><x:speed>12</x:speed></extensions>",
    ]
    points = "".join(point.format(n, text) for n, text in enumerate(inside))
    folder = save(f"<gpx><trk><trkseg>{points}</trkseg></trk></gpx>", "b.gpx").parent
    drive(2).write_csv(folder / "a.csv")
    drive(2, 7200).write_csv(folder / "c.csv")
    found, nan = read_trips(folder).fix_values, np.nan
    np.testing.assert_array_equal(found["speed_mps"], [nan, nan, 11, nan, 12, nan, nan])
    np.testing.assert_array_equal(found["heading_deg"], [nan, nan, 3, nan, nan, nan, nan])


@settings(max_examples=10, deadline=None)
@given(st.integers(0, 1000), st.booleans())
def test_values_follow_their_fixes_in_any_order_and_on_disk(seed, spills):
    frame = pl.concat(drive(8, 5000 * (n % 3), vehicle=n // 3, north=10 * n) for n in range(6))
    messy = pl.concat([frame, frame.head(5)]).sample(fraction=1, shuffle=True, seed=seed)
    with pytest.MonkeyPatch.context() as patch:
        if spills:
            patch.setattr(spill, "MAX_IN_MEMORY", 10)
            patch.setattr(spill, "CHUNK_ITEMS", 7)
            patch.setattr(frames, "BATCH_ROWS", 20)
        trips = read_trips(messy.with_columns(accuracy="lat"))
    np.testing.assert_array_equal(trips.fix_values["accuracy_m"], trips.lat)
    assert_same(trips, read_trips(frame))
