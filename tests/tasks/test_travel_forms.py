"""Travel time for two places, rounds, lines, trips under way, recent traffic and matrices."""

import json
import time
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import shapely
from polars.testing import assert_frame_equal

import waylore as wl
from tests.maps import Map, degrees, grid, trips_through
from waylore.cli import main
from waylore.tasks import Dataset
from waylore.tasks.travel_time import TASK
from waylore.workflows.demo.simulator import HELSINKI

MONDAY = "2025-06-16T08:00"


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return wl.read_city(grid(8, 8, 200).write(tmp_path_factory.mktemp("town") / "map.osm.pbf"))


@pytest.fixture(scope="module")
def priors():
    return wl.unfitted("travel-time")


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(simulation.trips, helsinki)


@pytest.fixture(scope="module")
def evaluation(matched):
    return wl.evaluate("travel-time", matched, engine="classic")


@pytest.fixture(scope="module")
def model(evaluation):
    return evaluation.best


@pytest.fixture(scope="module")
def later(matched, evaluation):
    return matched.take(evaluation.test_rows)


def plans(*routes):
    return trips_through(*routes, step_s=None)


def pairs_of(trips):
    ends = {"origin": trips.at_start, "destination": trips.at_end}
    places = {
        f"{end}_{axis}": at(getattr(trips, axis))
        for end, at in ends.items()
        for axis in ("lon", "lat")
    }
    return pl.DataFrame({"trip_id": trips.ids, **places, "departure": trips.departure})


def test_every_form_is_scored_and_beats_the_baseline(evaluation):
    scores = {(one.exam, one.engine): one.metrics for one in evaluation.scores}
    for name in TASK.protocol_names:
        assert scores[name, "classic"]["mae_s"] < scores[name, "mean speed"]["mae_s"], name
    for name in ("driven route", "origin and destination", "planned line", "time left"):
        assert 60 < scores[name, "classic"]["inside_p10_p90_pct"] < 95, name


def test_every_plan_gets_a_form_and_a_time_or_a_reason(town, priors):
    line = [(x, 0) for x in range(100, 1400, 50)] + [(1400, y) for y in range(0, 1301, 50)]
    routes = plans(
        [(100, 0), (1400, 1300)],
        line,
        [(100, 0), (1400, 0), (1400, 1300)],
        [(100, 0)],
        [(100, 0), (9000, 0)],
        [(100, 0), (5000, 0), (700, 0)],
        [(x, 0) for x in range(100, 3000, 50)],
        [(100, 0), (700, 0)],
    )
    routes.departure[-1] = np.nan
    table = priors.predict(routes, town)
    assert table["form"][:3].to_list() == [
        "origin and destination",
        "planned line",
        "round of stops",
    ]
    assert table["status"].to_list() == [
        *["ok"] * 3,
        "fewer than two fixes",
        *["a stop is off the map"] * 2,
        "not wholly matched",
        "no departure time",
    ]
    assert table["distance_m"][:3].to_list() == pytest.approx([2600] * 3, abs=5)
    assert table["seconds"][0] == pytest.approx(table["seconds"][1], rel=0.01)
    assert (
        table.select("seconds", "distance_m", "arrival", "geometry")[3:].null_count().row(0)
        == (5,) * 4
    )
    assert priors.predict(routes, town, points="line")["form"][2] == "planned line"
    assert priors.predict(routes, town, points="stops")["form"][1] == "round of stops"


def test_a_round_visits_every_stop_and_waits_there(town, priors):
    stops = [(100, 0), (1300, 0), (100, 0), (100, 0), (0, 500)]
    lon, lat = degrees(*np.array(stops).T)
    plan = pl.DataFrame(
        {
            "trip_id": "r",
            "lon": lon,
            "lat": lat,
            "wait_min": [9, 5, 1, 2, 9],
            "departure": "2025-06-15 03:00Z",
        }
    )
    whole, legs = (priors.predict(plan, town, legs=one) for one in (False, True))
    assert legs["leg"].to_list() == list(range(1, len(legs) + 1))
    assert legs.filter(pl.col("distance_m") > 1)["distance_m"].to_list() == pytest.approx(
        [1200, 1200, 600], abs=5
    )
    assert whole["seconds"].item() == pytest.approx(legs["seconds"].sum() + 8 * 60)
    assert legs["arrival"][-1] == whole["arrival"].item()
    assert (legs["arrival"][1] - legs["arrival"][0]).total_seconds() == pytest.approx(
        300 + legs["seconds"][1], abs=0.01
    )
    last_points = [line.coords[-1] for line in shapely.from_wkb(legs["geometry"].to_list())]
    np.testing.assert_allclose(
        last_points[:: len(legs) - 1], np.column_stack([lon, lat])[[1, -1]], atol=1e-5
    )


def test_a_round_that_cannot_be_timed_as_given_says_why(town, priors):
    lon, lat = degrees(*np.array([(100, 0), (1300, 0), (100, 0)] * 3).T)
    plan = pl.DataFrame(
        {"trip_id": np.repeat([1, 2, 3], 3), "lon": lon, "lat": lat, "departure": MONDAY}
    )
    plan[1, "lon"], plan[4, "departure"], plan[5, "departure"] = (
        None,
        "2025-06-16T09:00",
        "2025-06-16T09:30",
    )
    table = priors.predict(plan, town)
    assert table["status"].to_list() == [
        "a point is unreadable",
        "its stops have different departures",
        "ok",
    ]
    assert table["seconds"].is_null().to_list() == [True, True, False]
    plan[7, "trip_id"] = None
    with pytest.raises(wl.InputError, match="no id"):
        priors.predict(plan, town)


def test_a_trip_under_way_without_a_destination_gets_no_arrival(town, priors):
    lon, lat = degrees(*np.array([(100, 0), (700, 0)] * 2 + [(1300, 0)]).T)
    fixes = pl.DataFrame(
        {
            "trip_id": [1, 1, 2, 2],
            "time": 1.75e9 + np.array([0, 60, 100, 160]),
            "lon": lon[:4],
            "lat": lat[:4],
        }
    )
    known = pl.col("trip_id") == 1
    fixes = fixes.with_columns(
        destination_lon=pl.when(known).then(lon[4]), destination_lat=pl.when(known).then(lat[4])
    )
    table = priors.predict(fixes, town)
    assert table.select("status", pl.col("distance_m").round()).rows() == [
        ("ok", 600),
        ("no destination", None),
    ]


def test_rows_keep_their_order_ids_and_columns(model, later):
    asked = pairs_of(later.trips.take([2, 1, 0])).with_columns(
        trip_id=pl.lit("same"),
        departure=pl.lit("now"),
        job=pl.Series(["007", "b", "c"]),
        status=pl.lit("open"),
    )
    table = model.predict(asked)
    assert table.select("trip_id", "job", "status_input", "status").rows() == [
        ("same", job, "open", "ok") for job in ("007", "b", "c")
    ]
    assert (table["arrival"].dt.epoch("s") - table["seconds"]).to_list() == pytest.approx(
        [time.time()] * 3, abs=120
    )


def test_an_answer_is_the_same_alone_among_others_and_on_any_crop(model, later, helsinki):
    random, asked = np.random.default_rng(0), pairs_of(later.trips.take(np.arange(40)))
    together = model.predict(asked, helsinki)
    assert set(together["status"]) == {"ok"}
    for row in random.choice(len(asked), 6, replace=False).tolist():
        one = asked[row]
        crop = wl.read_city(
            HELSINKI,
            around=wl.Box.of(one["origin_lon"].to_numpy(), one["origin_lat"].to_numpy()).grown(
                random.uniform(50, 900)
            ),
        )
        for city in (helsinki, crop, HELSINKI):
            assert_frame_equal(model.predict(one, city), together[row])


def test_a_model_remembers_the_map_file_and_not_its_crop(tmp_path):
    town = Map()
    town.road([(0, 0), (1000, 0)])
    town.road([(1000, 0), (1000, 20_000), (1400, 20_000), (1400, 0)])
    path = town.write(tmp_path / "map.osm.pbf")
    history = trips_through(*[[(0, 0), (500, 0), (1000, 0)]] * 40, step_s=70)
    model = wl.fit("travel-time", history, path, engine="classic")
    for city in (None, path):
        answer = model.predict(plans([(0, 0), (1400, 0)]), city).row(0, named=True)
        assert answer["distance_m"] == pytest.approx(41_400, rel=0.01)
    # It is far outside what training saw, so the range is wide and the time near the priors'.
    prior_s = wl.unfitted("travel-time").predict(plans([(0, 0), (1400, 0)]), path)["seconds"].item()
    assert answer["seconds"] == pytest.approx(prior_s, rel=0.1)
    assert answer["seconds_p90"] > 1.2 * answer["seconds_p10"]


def test_rows_in_another_zone_change_no_answer(tmp_path, priors):
    places = {"Lisbon": (-9.14, 38.72), "Madrid": (-3.7, 40.42)}
    (tmp_path / "roads.geojson").write_text(
        json.dumps(
            {
                "type": "FeatureCollection",
                "features": [
                    {
                        "type": "Feature",
                        "properties": {},
                        "geometry": {"type": "LineString", "coordinates": [[x, y], [x + 0.02, y]]},
                    }
                    for x, y in places.values()
                ],
            }
        )
    )
    rows = pl.DataFrame(
        [(x, y, x + 0.02, y) for x, y in [places["Lisbon"], *[places["Madrid"]] * 5]],
        ["origin_lon", "origin_lat", "destination_lon", "destination_lat"],
        orient="row",
    )
    for departure in ("2025-06-16 08:30", "2025-06-16 07:30Z"):
        asked = rows.with_columns(departure=pl.lit(departure))
        alone, among = (
            priors.predict(some, tmp_path / "roads.geojson") for some in (asked[:1], asked)
        )
        assert_frame_equal(alone, among[:1])
        assert alone["status"].item() == "ok"


def slowed(trips, factor):
    start = np.repeat(trips.departure, trips.fix_counts)
    return replace(trips, time=start + factor * (trips.time - start))


def test_recent_traffic_counts_and_nothing_after_the_departure_does(model, later):
    trips, asked = later.trips, pairs_of(later.trips.take([-30]))
    slow = slowed(trips, 1.5)
    ended = slow.at_end(slow.time) < asked["departure"].item()
    before, after = (slow.take(np.flatnonzero(side)) for side in (ended, ~ended))
    assert (after.departure < asked["departure"].item()).any() or len(after) >= 30

    def seconds(recent):
        return model.predict(asked, recent=recent)["seconds"].item()

    assert seconds(before) > 1.1 * seconds(trips.take(np.flatnonzero(ended)))
    assert seconds(slow) == seconds(before) == seconds(wl.Trips.join([before, slowed(after, 2)]))
    assert seconds(after) == seconds(None)


def test_a_trip_under_way_is_asked_as_its_protocol_asks(model, later):
    data = Dataset(later)
    protocol = TASK.protocol(data, 0, "time left")
    questions, trips = protocol.questions, later.trips.take(protocol.rows)
    shown = trips.time <= np.repeat(questions.departure, trips.fix_counts)
    fixes = pl.DataFrame({"time": trips.time, "lon": trips.lon, "lat": trips.lat}).hstack(
        trips.table.select("trip_id", "driver").with_columns(
            destination_lon=trips.at_end(trips.lon), destination_lat=trips.at_end(trips.lat)
        )[np.repeat(np.arange(len(trips)), trips.fix_counts)]
    )
    table = model.predict(fixes.filter(shown))
    assert set(table["form"]) == {"time left"}
    expected = model.pipeline.estimator.predict(questions)["seconds"]
    assert table["seconds"].to_list() == pytest.approx(expected.to_list(), rel=1e-3)


def test_a_known_driver_changes_the_answer_and_an_unknown_one_does_not(model, later):
    def seconds(driver):
        table = later.trips.table.with_columns(driver=driver)
        return model.predict(replace(later, trips=replace(later.trips, table=table)))["seconds"]

    nobody = seconds(pl.lit(None, pl.String))
    assert seconds(pl.lit("a newcomer")).equals(nobody)
    assert not seconds(pl.col("driver")).equals(nobody)


@pytest.mark.parametrize("fitted", [True, False])
def test_a_matrix_agrees_with_asking_pair_by_pair(fitted, model, priors, later, helsinki):
    trips = later.trips.take(np.arange(12))
    points = np.column_stack([trips.at_start(trips.lon), trips.at_start(trips.lat)])
    table = wl.matrix(
        points[:5], helsinki, to=points[5:], model=model if fitted else None, departure=MONDAY
    )
    assert table.select("origin_id", "destination_id").rows() == [
        (a, b) for a in range(5) for b in range(7)
    ]
    ends = np.hstack([points[:5].repeat(7, axis=0), np.tile(points[5:], (5, 1))])
    asked = pl.DataFrame(
        ends, ["origin_lon", "origin_lat", "destination_lon", "destination_lat"], orient="row"
    )
    apart = (model if fitted else priors).predict(
        asked.with_columns(departure=pl.lit(MONDAY)), helsinki
    )
    assert table["distance_m"].to_list() == pytest.approx(apart["distance_m"].to_list(), abs=0.5)
    assert (table["seconds"] / apart["seconds"]).log().abs().quantile(0.5 if fitted else 1) < (
        0.08 if fitted else 0.01
    )


def test_an_isochrone_holds_the_places_within_its_time(model, later):
    trips = later.trips
    origin, others = [(trips.lon[0], trips.lat[0])], np.column_stack([trips.lon, trips.lat])[::9]
    seconds = wl.matrix(origin, to=others, model=model, departure=MONDAY)["seconds"].to_numpy()
    areas = wl.isochrones(origin, minutes=[5, 3], model=model, departure=MONDAY)
    assert areas["minutes"].to_list() == [3, 5]
    for minutes, area in zip(
        areas["minutes"], shapely.from_wkb(areas["geometry"].to_list()), strict=True
    ):
        inside = shapely.contains_xy(area, *others.T)
        assert inside[seconds < 45 * minutes].mean() > 0.9
        assert inside[seconds > 90 * minutes].sum() < 0.1 * len(others)


def test_the_commands(model, later, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("eta")
    trips = later.trips.take(np.arange(3))
    lon, lat = (
        np.append(trips.at_start(trips.lon), 25.5),
        np.append(trips.at_start(trips.lat), 60.2),
    )
    pl.DataFrame({"id": ["b", "a", "=c", "far"], "lon": lon, "lat": lat}).write_csv("points.csv")

    def run(line, code=0):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), "--map", str(HELSINKI)])
        assert stop.value.code == code
        return capsys.readouterr()

    run(f"matrix points.csv --model eta --departure {MONDAY} -o matrix.parquet")
    table = pl.read_parquet("matrix.parquet")
    assert table["destination_id"][:4].to_list() == ["b", "a", "=c", "far"]
    assert table["status"].cast(str)[:4].to_list() == ["ok", "ok", "ok", "a stop is off the map"]
    assert table["seconds"][0] == pytest.approx(0, abs=0.01)
    assert "6 ok" in run("isochrones points.csv --minutes 1,2 -o reach.gpkg").out
    assert "--departure takes" in run("matrix points.csv --departure 8am -o m.csv", 2).err
    pairs_of(trips).write_csv("asked.csv")
    run("predict travel-time asked.csv --model eta --no-geometry -o times.csv")
    assert "geometry" not in pl.read_csv("times.csv")
    assert "3 ok" in run("predict travel-time asked.csv --model eta --legs -o times.geojson").out


def test_too_large_a_matrix_is_refused_at_once():
    with pytest.raises(wl.InputError, match="over 25,000,000 pairs"):
        wl.matrix(np.zeros((5001, 2)), "no such map")


def test_a_destination_model_checks_its_sampling_rate(matched):
    model, trips = (
        wl.fit("destination", matched.take(np.arange(100)), engine="classic"),
        matched.trips.take([0]),
    )
    time_s = np.arange(trips.time[0], trips.time[-1] + 0.5)
    lon, lat = (np.interp(time_s, trips.time, axis) for axis in (trips.lon, trips.lat))
    dense = replace(trips, offsets=np.array([0, len(lon)]), lon=lon, lat=lat, time=time_s)
    assert model.predict(trips)["status"].item() == "ok"
    assert model.predict(dense)["status"].item() == "not at the model's sampling rate"
    usual, thinned = (
        model.predict(one, horizon="any").row(0, named=True) for one in (trips, dense)
    )
    assert (thinned["lon"], thinned["lat"]) == pytest.approx((usual["lon"], usual["lat"]), abs=2e-3)
