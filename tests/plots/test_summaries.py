import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

import waylore as wl
from waylore._core.geometry import METRES_PER_DEGREE
from waylore.matching import matched_trips
from waylore.trips import model

MARKUP = "<script>\x1b"


def test_trips_in_round_numbers():
    fixes = {
        "trip_id": "a",
        "time": [f"2024-07-01T07:{minute:02}:00Z" for minute in range(12)],
        "lon": [-8.6] * 11 + [None],
        "lat": 41.1 + 500 / METRES_PER_DEGREE * np.arange(12),
        "driver": "x",
    }
    trips = wl.read_trips(pl.DataFrame(fixes))
    assert repr(trips).splitlines() == [
        "1 trip, 11 fixes",
        "  period   2024-07-01 08:00 to 2024-07-01 08:10 (Europe/Lisbon)",
        "  area     lon -8.6000 to -8.6000, lat 41.1000 to 41.1450",
        "  median   5.0 km, 10.0 min, a fix every 60 s",
        "  drivers  1",
        "  dropped  1 no readable position; of 12 rows",
    ]
    untimed = wl.read_trips(pl.DataFrame(fixes).drop("time"))
    assert "no times\n" in repr(untimed)
    assert "5.0 km\n" in repr(untimed)


def test_users_text_stays_text(simulation, evaluation):
    trips = simulation.trips
    trips = replace(trips, table=trips.table.with_columns(mode=pl.lit(MARKUP)))
    assert "\x1b" not in repr(trips)
    odd = replace(evaluation, scores=[one._replace(engine=MARKUP) for one in evaluation.scores])
    analysis = wl.Analysis(Path(MARKUP), trips.table, {"travel-time": odd}, {"mode": MARKUP})
    model = odd.best
    [member] = model.pipeline.members
    renamed = member._replace(engine=replace(member.engine, name=MARKUP))
    model = wl.Model(replace(model.pipeline, members=(renamed,)))
    for page in (one._repr_html_() for one in (trips, odd, analysis, model)):
        assert "&lt;script&gt;" in page
        assert "<script" not in page


def test_matches_are_counted_in_batches(matched, monkeypatch):
    monkeypatch.setattr(matched_trips, "_BATCH_FIXES", 5000)
    text = repr(replace(matched))
    assert f"{matched.routes.length_m.sum() / 1000:,.0f} km of route" in text
    assert f"{matched.whole.sum():,} matched" in text
    assert f"{(matched.fixes.status == 0).sum():,} matched" in text
    assert "of a random 5,000 fixes" in text
    assert repr(matched.take(np.arange(0))).startswith("0 simulated trips on 0 m")


def test_a_city(helsinki):
    assert f"{helsinki.network.length_m.sum() / 2000:.1f} km of road" in repr(helsinki)
    assert f"{len(helsinki.pois):,} POIs" in helsinki._repr_html_()


def test_no_column_of_fixes_is_copied(monkeypatch):
    monkeypatch.setattr(model, "_SAMPLE_FIXES", 2000)
    column = np.linspace(10, 11, 2_000_000)
    column.flags.writeable = False
    offsets = np.arange(0, len(column) + 1, 1000)
    table = pl.DataFrame({"trip_id": offsets[:-1]})
    trips = wl.Trips(table, offsets, column, column, column, column[offsets[:-1]])
    repr(trips.take(np.arange(3)))  # imports
    tracemalloc.start()
    text = repr(trips)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "of a random 2 trips" in text
    assert peak < len(column)
