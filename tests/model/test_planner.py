"""One query at a time gives the answers of `predict`, `matrix`, `isochrones` and `match`."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import shapely
from polars.testing import assert_frame_equal

import waylore as wl
from tests.toy_engine import ENGINE, TimeRatio
from waylore._core import ragged
from waylore.city.routes import route_points
from waylore.cli import main
from waylore.model.pipeline import Member
from waylore.workflows.demo.simulator import HELSINKI
from waylore.workflows.planner import TABLE_STATUSES

MONDAY, FAR, SEA = "2025-06-16T08:00", (26.0, 61.0), (24.99, 60.15)
TIMES = ["seconds", "seconds_p10", "seconds_p90"]
BUILT_IN = ["priors", "classic", "trajcogn", "blend"]


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(simulation.trips, helsinki)


@pytest.fixture(scope="module")
def classic(matched):
    return wl.fit("travel-time", matched.take(np.arange(400)), engine="classic")


@pytest.fixture(scope="module")
def models(classic, matched):
    some, lengths = matched.take(np.arange(120)), {"steps": 2, "pretraining_steps": 2}
    neural = wl.fit("travel-time", some, engine="trajcogn", **lengths)
    own, other = classic.pipeline.members[0], Member(ENGINE, TimeRatio(0.2), 0.25)
    members = {
        "blend": (own, neural.pipeline.members[0]._replace(weight=0.25)),
        "own engine": (other,),
        "blend with own engine": (own, other),
    }
    return {"priors": wl.unfitted("travel-time"), "classic": classic, "trajcogn": neural} | {
        name: wl.Model(replace(classic.pipeline, members=some)) for name, some in members.items()
    }


@pytest.fixture(scope="module")
def planner(helsinki, classic):
    return wl.Planner(helsinki, classic).warm_up(wl.unfitted("anomaly"), wl.unfitted("similar"))


@pytest.fixture(scope="module")
def points(matched):
    trips = matched.trips.take(np.arange(500, 512))
    return np.column_stack([trips.at_start(trips.lon), trips.at_start(trips.lat)])


def as_plans(stops, departures, driver, wait_s=0.0):
    frames = (
        pl.DataFrame(np.array(one), ["lon", "lat"], orient="row").with_columns(
            trip_id=row, departure=departure, driver=pl.lit(driver), wait_s=wait_s
        )
        for row, (one, departure) in enumerate(zip(stops, departures, strict=True))
    )
    return pl.concat(frames)


def assert_routes_as_predicted(planner, stops, departures, driver):
    plans = as_plans(stops, departures, driver, 45.0)
    asked = {"points": "stops", "recent": planner.recent}
    whole = planner.model.predict(plans, planner.city, **asked)
    legs = planner.model.predict(plans, planner.city, legs=True, **asked)
    times = [name for name in TIMES if name in whole]
    for row, (one, departure) in enumerate(zip(stops, departures, strict=True)):
        found, expected = planner.route(one, departure, driver, [45] * len(one)), whole[row]
        assert found.status == expected["status"].item()
        if found.status != "ok":
            assert np.isnan(found.seconds)
            continue
        names = [*times, "distance_m"]
        assert [getattr(found, name) for name in names] == pytest.approx(expected[names].row(0))
        by_leg = np.array([found.leg_s, found.leg_p10, found.leg_p90][: len(times)]).T
        assert by_leg == pytest.approx(legs.filter(trip_id=row)[times].to_numpy())
        assert ragged.sums(found.row_s, found.legs.offsets) == pytest.approx(found.leg_s)
        line, offsets = route_points(planner.city, found.legs)
        assert (shapely.get_coordinates(shapely.from_wkb(expected["geometry"][0])) == line).all()
        places = np.column_stack([found.places.lon, found.places.lat])
        assert places == pytest.approx(line[[*offsets[:-1], -1]], abs=1e-9)
    return whole


@pytest.mark.parametrize("name", [*BUILT_IN, "own engine", "blend with own engine"])
def test_routes_are_those_of_predict(name, models, helsinki, points, matched):
    stops = [points[:2], points[2:6], points[6:8], points[[8, 8]], [points[0], SEA], [FAR, FAR]]
    departures = 1_750_053_600.0 + 31_000 * np.arange(len(stops))
    planner, driver = wl.Planner(helsinki, models[name]), matched.trips.table["driver"][0]
    found = assert_routes_as_predicted(planner, stops, departures, driver)
    assert found["status"][:5].to_list() == ["ok"] * 4 + ["a stop is off the map"]


@pytest.mark.parametrize("name", BUILT_IN)
def test_routes_with_recent_trips_are_the_commands(name, models, points, matched, tmp_path):
    trips, stops = matched.trips.take(np.arange(400, 440)), [points[:2], points[2:6]]
    recent, plans, folder, output = (tmp_path / one for one in ("r.csv", "p.csv", "m", "o.parquet"))
    fixes = {"trip_id": ragged.owners(trips.offsets), "lon": trips.lon, "lat": trips.lat}
    pl.DataFrame(fixes | {"time": trips.time}).write_csv(recent)
    now, words = np.ceil(trips.time.max()) + 60, ["--points", "stops", "--recent", recent]
    as_plans(stops, [now] * 2, None).drop("driver").write_csv(plans)
    words += ["--engine", "classic"] if name == "priors" else ["--model", folder]
    if name != "priors":
        models[name].save(folder)
    with pytest.raises(SystemExit, match="0"):
        main(
            list(
                map(str, ["predict", "travel-time", plans, "--map", HELSINKI, "-o", output, *words])
            )
        )
    planner = wl.Planner(HELSINKI, None if name == "priors" else folder, recent)
    found = np.array([planner.route(one, now)[1:5] for one in stops])
    assert found == pytest.approx(pl.read_parquet(output)[*TIMES, "distance_m"].to_numpy())
    assert found[0, 0] != planner.with_recent(None).route(stops[0], now).seconds


def test_a_file_with_routes_credits_the_map(classic, helsinki, points, tmp_path):
    plans, credit = as_plans([points[:2]], [1_750_053_600], "a"), helsinki.credit.encode()
    classic.predict_to_file(plans, helsinki, output=tmp_path / "routes.geojson")
    assert credit in (tmp_path / "routes.geojson").read_bytes()


def test_recent_trips_count_as_in_predict_whatever_was_asked_before(planner, matched, points):
    recent = matched.take(np.arange(400, 700))
    slowed = replace(recent, exit=recent.enter + 1.5 * (recent.exit - recent.enter))
    busy, arrivals = planner.with_recent(slowed), np.sort(recent.trips.at_end(recent.trips.time))
    departures = arrivals[[-1, 100, 250, 10, 200, 30, 101, -1]] + 1
    assert_routes_as_predicted(busy, [points[:3]] * len(departures), departures, None)
    now = departures[0]
    ratio = busy.route(points[:2], now).seconds / planner.route(points[:2], now).seconds
    tables = [one.table(points[:1], points[1:2], now).seconds.item() for one in (busy, planner)]
    assert ratio > 1.15
    assert tables[0] / tables[1] == pytest.approx(ratio, rel=0.1)
    areas = [one.isochrones(points[0], 1, now)[1][0].road_m for one in (busy, planner)]
    assert areas[0] < areas[1]
    assert busy.with_recent(None).route(points[:2], now)[:5] == planner.route(points[:2], now)[:5]
    plans = as_plans([points[:2]], [now], None)
    assert busy.predict(busy.model, plans)["seconds"].item() == busy.route(points[:2], now).seconds


@pytest.mark.parametrize("name", [*BUILT_IN, "own engine"])
def test_tables_and_isochrones_are_those_of_the_calls(name, models, helsinki, points):
    planner, every = wl.Planner(helsinki, models[name]), np.vstack([points, SEA, FAR])
    found = planner.table(every, departure=MONDAY)
    expected = wl.matrix(every, helsinki, model=models[name], departure=MONDAY)
    np.testing.assert_equal(found.seconds.ravel(), expected["seconds"].to_numpy())
    np.testing.assert_equal(found.metres.ravel(), expected["distance_m"].to_numpy())
    assert [TABLE_STATUSES[one] for one in found.status.ravel()] == expected["status"].to_list()
    apart = [planner.route(points[[0, to]], MONDAY).seconds for to in range(1, len(points))]
    assert np.median(np.abs(np.log(found.seconds[0, 1 : len(points)] / apart))) < 0.1
    status, [area] = planner.isochrones(points[0], 1, MONDAY)
    drawn = wl.isochrones(points[:1], helsinki, minutes=1, model=models[name], departure=MONDAY)
    assert (60, area.road_m, area.geometry.wkb, status) == (area.limit_s, *drawn.row(0)[2:])


def test_a_match_and_its_time_are_those_of_a_batch(planner, matched):
    some = matched.take(np.flatnonzero(matched.whole)[-6:])
    predicted = planner.model.predict(some)
    for row in range(len(some)):
        expected = some.take([row])
        trip = expected.trips
        found = planner.match(np.column_stack([trip.lon, trip.lat]), trip.time, **trip.fix_values)
        for table in ("fix_table", "traversal_table", "route_table"):
            ours, theirs = (getattr(one, table)() for one in (found, expected))
            assert_frame_equal(ours.drop("trip_id"), theirs.drop("trip_id", "simulated"))
        [journey] = planner.time_routes(found.routes, trip.time[0], trip.table["driver"][0])
        assert journey[1:4] == pytest.approx(predicted[TIMES].row(row))


def test_threads_get_the_answers_of_one(planner, points):
    def ask(number):
        stops = np.roll(points, number, axis=0)
        journey = planner.route(stops[:3], 1_750_053_600 + 5_000 * number)
        line = route_points(planner.city, journey.legs)[0][::4]
        matched = planner.match(line, 10.0 * np.arange(len(line)))
        return journey.seconds, matched.routes.segment.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(60))) == list(map(ask, range(60)))


def test_a_warm_planner_builds_no_router(planner, points, monkeypatch):
    monkeypatch.setattr("waylore.routing.router.customise", None)
    statuses = {planner.route(points[:2], 1e9 + 7_200 * hour).status for hour in range(84)}
    assert statuses == {"ok"}


def test_models_on_one_map_share_it_and_its_hierarchy(planner, models, points, monkeypatch):
    monkeypatch.setattr("waylore.routing.hierarchy._ranks", None)
    monkeypatch.setattr("waylore.routing.snapping._reachable_maximum", None)
    other = wl.Planner(planner.city, models["trajcogn"])
    assert other.city is planner.city
    assert other.route(points[:2]).status == "ok"


def test_the_map_keeps_nothing_of_a_model_that_is_gone(classic, helsinki, matched, tmp_path):
    classic.save(tmp_path / "eta")
    planner = wl.Planner(helsinki, tmp_path / "eta", matched.take(np.arange(20))).warm_up()
    traffic = planner.model.pipeline.estimator.legs.traffic
    parts = helsinki.derived(traffic.routers)(0), traffic.typical.known.rows(helsinki), traffic
    alive = list(map(weakref.ref, parts))
    del planner, traffic, parts
    gc.collect()
    assert [one() for one in alive] == [None] * 3


def test_the_nearest_roads_come_in_order(planner, points):
    near = planner.nearest(points[0], 30)
    assert len(set(near.segment >> 1)) == 30
    assert (np.diff(near.distance_m) >= 0).all()
    assert (planner.city.network.access[near.segment] == 0).all()
    east, north = (near.lon - points[0, 0]) * 55_300, (near.lat - points[0, 1]) * 111_200
    assert np.hypot(east, north) == pytest.approx(near.distance_m, rel=0.02, abs=0.1)
    assert near.distance_m[0] <= planner.snap(points[0]).distance_m[0]
    assert len(planner.nearest(points[0], 30, near.distance_m[0]).segment) < 5
    assert not len(planner.nearest(FAR).segment)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda p, two: p.route(two[0]), "two or more"),
        (lambda p, two: p.route([(1, 2), (3,)]), "pairs of longitude"),
        (lambda p, two: p.route(two * np.nan), "pairs of longitude"),
        (lambda p, two: p.route(two, "8am"), "`departure=`"),
        (lambda p, two: p.route(two, 1e300), "`departure=`"),
        (lambda p, two: p.route(two[[0, 1, 0]], wait_s=[0, -1, 0]), "`wait_s=`"),
        (lambda p, two: p.match(two, [5, 4]), "in order"),
        (lambda p, two: p.match(two, [5]), "each of the 2"),
        (lambda p, two: p.nearest(two), "one point"),
        (lambda p, two: p.table(np.zeros((5001, 2))), "25,000,000"),
    ],
)
def test_bad_queries_are_refused(planner, points, ask, message):
    with pytest.raises(wl.InputError, match=message):
        ask(planner, points[:2])
