"""`/v1` gives what the commands write."""

import json
import random
from datetime import datetime

import numpy as np
import polars as pl
import pytest
import shapely

from tests.serve.bodies import DEPARTURE, PLACES, PLAN, ROUTE, TIME, as_trips, fixes_of, untidy_body
from waylore.cli import main
from waylore.workflows.demo.simulator import HELSINKI

STEP, COUNT = pl.int_range(pl.len()).over("trip_id"), pl.len().over("trip_id")
FORMS = {
    "driven route": lambda fixes: fixes,
    "origin and destination": lambda fixes: planned(
        fixes.filter((STEP == 0) | (STEP == COUNT - 1))
    ),
    "round of stops": lambda fixes: planned(fixes.filter(STEP % 4 == 0)).with_columns(wait_s=60),
    "time left": lambda fixes: fixes.with_columns(
        pl.col("lon", "lat").last().over("trip_id").name.prefix("destination_")
    ).filter(STEP < COUNT // 2),
}


def planned(fixes):
    return fixes.drop("time").with_columns(departure=pl.lit(DEPARTURE))


@pytest.fixture(scope="module")
def fixes(served_trips):
    return fixes_of(served_trips.take(np.flatnonzero(served_trips.trips.fix_counts > 12)[-4:]))


def command(folder, *words):
    with pytest.raises(SystemExit) as stopped:
        main([*map(str, words), "--map", str(HELSINKI), "-o", str(folder / "out.parquet")])
    assert stopped.value.code == 0
    return pl.read_parquet(folder / "out.parquet")


def assert_same(rows, table):
    assert len(rows) == len(table) > 0
    assert [list(row) for row in rows] == [table.columns] * len(table)
    for column in table:
        found = [row[column.name] for row in rows]
        if column.dtype == pl.Binary:
            found = [shapely.from_geojson(json.dumps(shape)).wkb for shape in found]
        elif column.dtype == pl.Datetime:
            found = list(map(datetime.fromisoformat, found))
        elif "segment_id" in column.name:
            column = column.cast(pl.String)
        assert pl.Series(found, dtype=column.dtype).to_list() == column.to_list(), column.name


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_travel_time_is_the_commands(server, fixes, tmp_path, form):
    rows = FORMS[form](fixes)
    rows.write_csv(tmp_path / "in.csv")
    table = command(
        tmp_path, "predict", "travel-time", tmp_path / "in.csv", "--model", server.model
    )
    assert set(table.select("form", "status").rows()) == {(form, "ok")}
    assert_same(server.post(TIME, json={"trips": as_trips(rows)}).json()["answers"], table)
    alone = server.post(TIME, json={"trips": as_trips(rows)[:1]}).json()["answers"]
    assert_same(alone, table.head(1))


def test_other_tasks_take_their_own_options(server, served_models, fixes, tmp_path):
    (few := fixes.filter(pl.col("trip_id") == fixes["trip_id"][0])).write_csv(tmp_path / "few.csv")
    fixes.write_csv(tmp_path / "all.csv")
    for task, flags, options in (
        ("recovery", ["--every-s", 5], {"every_s": 5}),
        ("similar", ["--top", 2, "--among", tmp_path / "all.csv"], {"top": 2}),
    ):
        model = served_models / task
        table = command(tmp_path, "predict", task, tmp_path / "few.csv", "--model", model, *flags)
        body = {"trips": as_trips(few), **options}
        if "--among" in flags:
            body["among"] = as_trips(fixes)
        reply = server.post(f"/v1/predict/{task}", json=body).json()
        assert_same(reply["answers"], table)
        assert reply["model"] == server.get("/health").json()["models"][task]["version"]


def test_isochrones_are_the_commands(server, tmp_path):
    pl.DataFrame([{"id": 1, **PLACES[0]}]).write_csv(tmp_path / "in.csv")
    flags = "--minutes", "1,2.5", "--departure", DEPARTURE, "--model", server.model
    table = command(tmp_path, "isochrones", tmp_path / "in.csv", *flags)
    query = {**PLACES[0], "minutes": "2.5,1", "departure": DEPARTURE}
    reply = server.get("/v1/isochrones", params=query).json()
    assert (reply["type"], reply["status"]) == ("FeatureCollection", "ok")
    for feature, row in zip(reply["features"], table.to_dicts(), strict=True):
        assert feature["properties"] == {"minutes": row["minutes"], "road_m": row["road_m"]}
        shape = shapely.from_geojson(json.dumps(feature["geometry"]))
        assert shape.equals(shapely.from_wkb(row["geometry"]))
    far = server.get("/v1/isochrones?lon=10&lat=10").json()
    assert far["features"] == []
    assert far["status"] != "ok"


def test_a_departure_may_be_written_in_any_form_and_osrm_agrees(server):
    forms = [DEPARTURE, "2026-03-02T06:30:00Z", "2026-03-02 07:30+01:00", 1_772_433_000]
    trips = [{"departure": one, "points": PLACES} for one in forms]
    rows = server.post(TIME, json={"trips": trips}).json()["answers"]
    assert [row["trip_id"] for row in rows] == [0, 1, 2, 3]
    [(seconds, _)] = {(row["seconds"], row["arrival"]) for row in rows}
    assert server.get(ROUTE).json()["routes"][0]["duration"] == pytest.approx(seconds, abs=0.051)


def test_a_trip_without_an_answer_has_a_status_and_spoils_no_other(server):
    [alone] = server.post(TIME, json=PLAN).json()["answers"]
    trips = [*PLAN["trips"], {"points": [PLACES[0], {"lon": 25.5, "lat": 60.5}]}]
    good, bad = server.post(TIME, json={"trips": trips}).json()["answers"]
    assert good == alone
    assert (bad["status"], bad["seconds"], bad["geometry"]) == ("a stop is off the map", None, None)


@pytest.mark.parametrize("names", [["007", "7"], ["-1", "x"], ["<b>", "=1+1"]])
def test_trips_keep_their_ids(server, names):
    trips = [{"trip_id": name, "points": PLACES} for name in names]
    rows = server.post(TIME, json={"trips": trips}).json()["answers"]
    assert [(row["trip_id"], row["status"]) for row in rows] == [(name, "ok") for name in names]


def test_each_untidy_trip_gets_a_row(server):
    choices, statuses = random.Random(0), set()
    for body in (untidy_body(choices) for _ in range(40)):
        if (reply := server.post(TIME, json=body)).status_code == 400:
            assert "outside the map" in reply.json()["message"]
        else:
            rows = reply.json()["answers"]
            assert sorted(row["trip_id"] for row in rows) == list(range(len(body["trips"])))
            statuses |= {row["status"] for row in rows}
    assert statuses > {"ok"}


def test_a_trip_numbered_0_is_no_placeholder(server):
    hours = [PLACES[hour % 2] | {"time": f"2026-03-02T{hour:02}:30"} for hour in range(0, 24, 3)]
    trips = [{"points": points} for points in (hours, TIMED, TIMED)]
    rows = server.post(TIME, json={"trips": trips}).json()["answers"]
    assert [row["trip_id"] for row in rows] == [0, 1, 2]


TIMED = [place | {"time": f"2026-03-02T08:3{at}"} for at, place in enumerate(PLACES)]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"trips": "trips.csv"}, "trips: Input should be a valid array"),
        (PLAN | {"recent": "trips.csv"}, "recent: Input should be a valid array"),
        (PLAN | {"top": 3}, "top: Extra inputs"),
        (PLAN | {"engine": "trajmllm"}, "engine: Extra inputs"),
        (PLAN | {"points": "both"}, "'auto', 'stops' or 'line'"),
        ({"trips": [{"points": [{"lon": True, "lat": 60}]}]}, "points.0.lon"),
        ({"trips": [{"points": [PLACES[0], TIMED[1]]}]}, "every point a time"),
        ({"trips": [{"points": PLACES}, {"points": TIMED}]}, "separate requests"),
        ({"trips": [{"points": PLACES, "destination": PLACES[0]}]}, "the last point"),
        ({"trips": [{"points": [one | {"wait_s": 60} for one in TIMED]}]}, "no wait_s"),
        ({"trips": [{"points": [one | {"heading_deg": 9} for one in PLACES]}]}, "no heading_deg"),
        ({"trips": [{"points": PLACES, "trip_id": 1}] * 2}, "trip_id of its own"),
        ({"trips": [{"points": PLACES, "trip_id": "NA"}]}, "missing value"),
        ({"trips": [{"points": PLACES, "trip_id": one} for one in ("a", "a ")]}, "spaces"),
        ({"trips": [{"points": PLACES, "departure": "20260302"}]}, "from 1990"),
        ({"trips": [{"points": PLACES}] * 1001}, "at most 1000"),
        ({"trips": [{"points": PLACES * 5001}] * 2}, "limit of 20,000"),
        ({"trips": [{"points": [TIMED[0], TIMED[1] | {"time": "2026-04-02"}]}]}, "limit is 100"),
        (
            {"trips": [{"points": [{"lon": one["lat"], "lat": one["lon"]} for one in PLACES]}]},
            "swap",
        ),
    ],
)
def test_a_wrong_body_is_refused_with_its_reason(server, body, said):
    reply = server.post(TIME, json=body)
    assert reply.status_code == 400
    assert said in reply.json()["message"]


@pytest.mark.parametrize(
    ("method", "path", "status", "said"),
    [
        ("POST", "/v1/predict/driver", 404, "recovery, similar"),
        ("POST", "/v1/predict/..%2Ftask.toml", 404, "has models for"),
        ("POST", f"{TIME}?legs=true", 400, "in the body"),
        ("POST", TIME, 400, "Invalid JSON"),
        ("GET", TIME, 405, "POST"),
        ("POST", ROUTE, 405, "GET"),
        ("GET", "/docs/..%2F__init__.py", 404, "/docs"),
        ("GET", "/trip/v1/driving/1,1;2,2", 400, "trip service"),
        ("GET", "/v1/isochrones?lon=24.94&lat=60.17&minutes=121", 400, "minutes"),
        ("GET", "/v1/isochrones?lon=24.94&lat=60.17&minutes=1&minutes=2", 400, "once"),
        ("GET", "/v1/isochrones?lon=24.94&lat=60.17&departure=soon", 400, "departure"),
        ("GET", "/v1/isochrones?lon=24.94&lat=60.17&mode=foot", 400, "mode"),
    ],
)
def test_a_wrong_url_is_refused_with_its_reason(server, method, path, status, said):
    reply = server.request(method, path)
    assert reply.status_code == status
    assert said in reply.json()["message"]
