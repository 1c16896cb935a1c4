"""report.html, opened in a browser."""

import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests import maps
from tests.asking import at, first, sensible
from tests.chat_server import ChatServer
from tests.report.reader import MARKUP, only_tasks, page_data
from tests.roads.alignment.towns import write_lines
from waylore._core.display import as_distance
from waylore.language.settings import ChatError
from waylore.workflows.demo.simulator import inject_anomalies

ROUTE, ODD, SIMILAR, SLOWEST, WATER = "#0072b2", "#e69f00", "#009e73", "#a50026", "#cfdfe8"
FASTEST = "#2a2a7c"
PATH = [(0, 0), (100, 0), (200, 0), (200, 100), (200, 200), (300, 200)]


@pytest.fixture(scope="module")
def analysis(simulation, helsinki, tmp_path_factory):
    trips = inject_anomalies(first(simulation.trips, 400), helsinki, 0)
    table = trips.table.with_columns(pl.lit(MARKUP).add(pl.all()).name.keep())
    city = replace(helsinki, pieces=helsinki.pieces.with_columns(name=MARKUP + pl.col("name")))
    inferred = {"time zone": f"{MARKUP}; `timezone=` overrides it", "columns": "lon `x"}
    reading = replace(trips.reading, dropped={"no time": 12}, inferred=inferred)
    trips = replace(trips, table=table, reading=reading)
    return wl.analyze(trips, city, output=tmp_path_factory.mktemp("all") / "out", engine="classic")


@pytest.fixture
def report(analysis):
    return analysis.folder / "report.html"


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return wl.read_city(maps.write_grid(tmp_path_factory.mktemp("town") / "town.osm.pbf"))


def test_the_first_screen_gives_the_data_and_the_findings(read, report, analysis):
    reader = read(report)
    assert reader.text("h1") == "400 simulated trips"
    assert "12 no time" in reader.text(".tiles")
    findings, odd = reader.text(".findings"), (analysis.trips["anomaly_reason"] != "ordinary").sum()
    assert f"{odd} trips" in findings
    assert f"off by {analysis.metrics['travel-time']['classic']['mae_s']:.0f} s" in findings
    assert reader.page.locator(".findings").bounding_box()["y"] < 400
    assert reader.page.locator("#engines .whisker").count() == sum(
        map(len, analysis.metrics.values())
    )
    assert "Expected against actual" in reader.text("#engines")
    assert "© OpenStreetMap contributors" in reader.text("#explore")
    assert reader.pixels(WATER) > 500
    assert not re.search(r"[a-z\d]_[a-z]", reader.page.text_content("#engines"))


def test_keywords_in_the_notes_on_reading_are_shown_as_code(read, report):
    page = read(report).page
    assert page.locator("#about code").all_inner_texts() == ["timezone="]
    notes = page.locator("#about dd").all_inner_texts()
    assert notes == [f"{MARKUP}; timezone= overrides it", "lon `x"]


def test_the_policy_stops_any_request_or_other_script(read, report):
    reader = read(report)
    with ChatServer(sensible) as server:
        attempt = "(url) => fetch(url, {method: 'POST'}).then(() => 'sent', () => 'stopped')"
        assert reader.page.evaluate(attempt, server.url) == "stopped"
    reader.page.evaluate(
        "document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))"
    )
    assert reader.page.evaluate("window.ran") is None
    assert all("Content Security Policy" in line for line in reader.problems)
    assert reader.problems
    reader.problems.clear()


def test_speeds_follow_the_hour_and_agree_with_the_table(read, report, analysis):
    reader = read(report)
    all_day = reader.pixels(SLOWEST)
    reader.page.locator("#hour").fill("17")
    assert "17:00 to 18:00" in reader.text("#legend")
    assert 0 < reader.pixels(SLOWEST) != all_day
    kmh, passes = re.search(r"([\d.]+) km/h · (\d+)", reader.text("#panel .choices")).groups()
    way = int(re.search(r"Way\s+(\d+)", reader.choose())[1])
    cells = pl.read_parquet(analysis.folder / "speeds.parquet")
    speeds = cells.filter(way_id=way, hour=17, traversals=int(passes))["speed_kmh"]
    assert (speeds - float(kmh)).abs().min() < 0.051


@pytest.fixture(scope="module")
def street(town, tmp_path_factory):
    """East at 36 km/h and west at 9; an hour later, one more creeps two metres east on it."""
    drives = [([(0, 0), (100, 0)], 10), ([(100, 0), (0, 0)], 40), ([(40, 0), (42, 0)], 10)]
    parts = [maps.trips_through(path, step_s=step_s) for path, step_s in drives]
    late = parts[2]
    parts[2] = replace(late, time=late.time + 3600, departure=late.departure + 3600)
    trips = replace(wl.Trips.join(parts), table=pl.DataFrame({"trip_id": [1, 2, 3]}))
    folder = tmp_path_factory.mktemp("street") / "out"
    return wl.analyze(trips, town, output=folder).folder


def test_a_days_speed_is_distance_over_time_in_each_direction(read, street):
    seconds = (pl.col("exit") - pl.col("enter")).dt.total_milliseconds().sum() / 1000
    driven = pl.read_parquet(street / "traversals.parquet").filter(pl.col("length_m") > 0)
    speeds = driven.group_by("segment_id").agg(kmh=3.6 * pl.sum("length_m") / seconds, n=pl.len())
    assert sorted(speeds["n"]) == [1, 2]
    card = read(street / "report.html").choose()
    shown = dict(re.findall(r"(\w+)bound\s+.* · ([\d.]+) km/h all day", card))
    west, east = speeds.sort("n")["kmh"]
    assert float(shown["East"]) == pytest.approx(east, abs=0.1)
    assert float(shown["West"]) == pytest.approx(west, abs=0.1)


def test_from_close_by_each_direction_has_its_own_colour(read, street):
    reader = read(street / "report.html")
    assert reader.text("#panel .choices .note").startswith("Westbound · 9.0 km/h")
    assert min(reader.pixels(SLOWEST), reader.pixels(FASTEST)) > 100
    reader.show("Sample trips")
    reader.choose()
    assert reader.page.locator("#map .arrow").count() > 1


def test_choosing_a_trip(read, report, analysis):
    reader = read(report)
    reader.show("Oddest trips")
    card, oddest = reader.choose(), analysis.trips.sort("anomaly_score").row(-1, named=True)
    assert reader.text("#card h3") == oddest["trip_id"]
    assert f"{oddest['anomaly_reason']}, {as_distance(oddest['anomaly_size_m'])} " in card
    assert f"· score {oddest['anomaly_score']:.2f} · fix" in card
    assert f"first {oddest['fixes'] // 2} of {oddest['fixes']} fixes" in card
    assert min(reader.pixels(ROUTE), reader.pixels(ODD)) > 100
    assert reader.pixels(SIMILAR) == 0
    reader.page.get_by_label("Show the similar trips").check()
    reader.page.get_by_label("Show the matched route").uncheck()
    assert reader.pixels(SIMILAR) > 100 > reader.pixels(ROUTE)
    reader.show("Sample trips")
    assert "had not seen this trip" in reader.choose().split("Likely destinations")[0]


def test_each_trip_says_whether_its_model_had_seen_it(report, analysis):
    trips = {trip["id"]: trip for trip in page_data(report)["trips"]}
    table = analysis.trips.filter(pl.col("trip_id").is_in(list(trips)))
    rows = (
        table.drop_nulls("expected_s").select("trip_id", "expected_held_out", "expected_s").rows()
    )
    assert {held_out for _, held_out, _ in rows} == {True, False}
    for name, held_out, expected_s in rows:
        assert ("had not seen" in trips[name]["time"]["basis"]) == held_out
        assert trips[name]["time"]["bar"]["expected"] == expected_s
        assert not any("under 0.1%" in it["line"] for it in trips[name]["destination"]["places"])
        assert name not in [other["name"] for other in trips[name]["similar"]]


def test_markup_in_ids_and_names_stays_text_in_a_narrow_window(read, report):
    reader = read(report, width=360)
    cards = reader.tour()
    assert len(cards) == 6
    assert all(MARKUP in card for card in cards.values())
    reader.page.evaluate("document.querySelectorAll('details').forEach((it) => it.open = true)")
    assert reader.fits()
    assert MARKUP in reader.text("#about")
    assert reader.page.locator("img").count() == 0
    assert reader.page.locator("#map").bounding_box()["width"] > 320
    reader.show("Oddest trips")
    reader.page.evaluate("document.querySelector('#panel').scrollIntoView()")
    reader.choose()
    assert reader.page.locator("#map").bounding_box()["y"] > -1


def test_the_keyboard_reaches_everything(read, report):
    reader = read(report)
    keys, visited = reader.page.keyboard, []
    outlined = """() => ["", "::before"]
        .map((part) => getComputedStyle(document.activeElement, part))
        .some((style) => style.outlineStyle === "solid" || style.borderTopWidth === "3px")"""
    while "hour" not in visited:
        keys.press("Tab")
        visited.append(reader.focused())
        assert reader.page.evaluate(outlined), visited
        assert len(visited) < 20
    assert {*reader.views(), "map", "+"} <= set(visited)
    keys.press("ArrowRight")
    assert "09:00 to 10:00" in reader.text("#legend")

    keys.press("Tab")
    keys.press("Enter")
    road = reader.text("#card h3")
    keys.press("Escape")
    reader.page.focus("#map")
    keys.press("Enter")  # the road is now at the centre
    assert reader.text("#card h3") == reader.focused() == road

    reader.page.get_by_role("button", name="Worst matches").press("Enter")
    reader.page.locator(".choices button:visible").nth(1).press("Enter")
    second = reader.focused()
    keys.press("Shift+Tab")
    keys.press("Enter")  # Next
    third = reader.focused()
    keys.press("Escape")
    assert second != third
    assert reader.focused().startswith(third)
    assert reader.page.locator("#card").is_hidden()


@pytest.mark.parametrize("ids", [["007", "1e3"], [9_007_199_254_740_993_123, 2]], ids=str)
def test_ids_come_back_unchanged_from_planned_routes(read, town, tmp_path, ids):
    trips = maps.trips_through(PATH, [(0, 0), (400, 400)], step_s=None)
    wl.analyze(replace(trips, table=pl.DataFrame({"trip_id": ids})), town, output=tmp_path / "out")
    reader = read(tmp_path / "out" / "report.html")
    assert "Road speeds" not in reader.views()
    card = reader.tour()["Sample trips"]
    assert "the fixes have no times" in card
    assert "No model could be fitted" in card
    assert set(reader.page.locator("#panel > :first-child bdi").all_text_contents()) == set(
        map(str, ids)
    )


def test_one_untimed_gpx_file_on_the_users_own_layer(read, tmp_path):
    points = "".join(
        f'<trkpt lon="{lon}" lat="{lat}"/>'
        for lon, lat in zip(*maps.degrees(*np.transpose(PATH)), strict=True)
    )
    (tmp_path / "walk.gpx").write_text(
        f'<gpx version="1.1"><trk><trkseg>{points}</trkseg></trk></gpx>'
    )
    write_lines(tmp_path / "roads.gpkg", [PATH[:3], PATH[2:]])
    wl.analyze(
        tmp_path / "walk.gpx", wl.read_city(tmp_path / "roads.gpkg"), output=tmp_path / "out"
    )
    reader = read(tmp_path / "out" / "report.html")
    assert "it has no departure time" in reader.tour()["Sample trips"]
    assert "The trips have no times" in reader.text("header")
    assert "Similar trips: needs 30 usable trips, and there is 1." in reader.text("#engines")
    assert "OpenStreetMap" not in reader.text()


def test_trips_that_hardly_match_are_the_first_finding(read, town, tmp_path):
    trips = maps.trips_through(PATH, [(0, 0)], [(900, 900), (950, 950)], [(0, 0), (0, 0)])
    nothing = trips.select(np.arange(1), np.zeros(2, int), np.empty(0, int))
    trips = wl.Trips.join([trips, replace(nothing, table=pl.DataFrame({"trip_id": [9]}))])
    wl.analyze(trips, town, output=tmp_path / "out")
    reader = read(tmp_path / "out" / "report.html")
    assert "of 5 trips did not match wholly" in reader.text(".findings li")
    assert "Route\nnone" in reader.tour()["Worst matches"]
    assert "no route" in reader.text("#panel .choices")


def test_trajmllm_is_asked_about_a_sample_under_one_limit(
    read, simulation, helsinki, tmp_path, monkeypatch
):
    tasks = ("travel-time", "destination", "anomaly")
    only_tasks(monkeypatch, tasks)

    def script(call):
        return sensible(call) | {"reasoning": MARKUP}

    trips = inject_anomalies(first(simulation.trips, 40), helsinki, 0)
    options = {"engine": "trajmllm", "sample": 2, "max_pictures": 1, "output": tmp_path / "out"}
    with ChatServer(script) as server:
        analysis = wl.analyze(trips, helsinki, **options, **at(server))
        # Two travel times, two destinations, two trips with their altered copies, two odd trips.
        assert len(server.calls) == 10
        # A reply costs about a cent, so that no task alone would pass this limit.
        prices = {"input_price": 0, "output_price": 300, "max_tokens": 40, "max_cost": 0.06}
        with pytest.raises(ChatError, match="`max_cost=`"):
            wl.analyze(trips, helsinki, **options, **at(server, "dear"), **prices)
    assert set(analysis.metrics["travel-time (sample)"]) == {"classic", "trajmllm"}
    assert analysis.evaluations["travel-time"].trips["test"] > 2
    reader = read(tmp_path / "out" / "report.html")
    assert "trajmllm engine on 2 trips that it had not seen, too few" in reader.text("#engines")
    for view in ("Oddest trips", "Sample trips"):
        reader.show(view)
        reader.choose()
        assert reader.text("#card blockquote") == MARKUP


def test_trajcogn_adds_its_scores_and_movement_words(
    read, simulation, helsinki, tmp_path, monkeypatch
):
    from tests.backbones import narrow_backbone

    only_tasks(monkeypatch, ("travel-time", "similar"))
    monkeypatch.setattr("waylore.workflows.trip_report._LISTED", 2)
    trips = first(simulation.trips, 40)
    trips = replace(trips, table=trips.table.select("trip_id"))
    options = {"backbone": narrow_backbone(tmp_path / "lm"), "steps": 1, "pretraining_steps": 0}
    wl.analyze(trips, helsinki, output=tmp_path / "out", **options)
    reader = read(tmp_path / "out" / "report.html")
    assert {"classic", "trajcogn"} <= set(reader.text("#engines .key:has(span)").split())
    reader.show("Sample trips")
    assert "Driver" not in reader.choose()
    words = reader.text("#card .choices bdi")
    assert re.fullmatch(r"([\w-]+ [\d.]+%(, )?){3}", words)
    reader.choose()
    assert words in reader.text("#map")


def test_an_explanation_shares_the_look_and_the_policy(read, simulation, helsinki, tmp_path):
    trips = replace(first(simulation.trips, 1), table=pl.DataFrame({"trip_id": [MARKUP]}))
    wl.unfitted("anomaly").explain(trips, helsinki, trip=MARKUP).save(tmp_path / "why.html")
    reader = read(tmp_path / "why.html", width=360)
    assert MARKUP in reader.text("h1")
    assert "simulated" in reader.text(".banner")
    assert reader.page.evaluate("[...document.images].map((it) => it.naturalWidth > 0)") == [True]
    assert reader.fits()


def test_in_a_notebook_an_explanation_is_a_frame_of_its_own(read, simulation, helsinki, tmp_path):
    trips = replace(first(simulation.trips, 1), table=pl.DataFrame({"trip_id": [MARKUP]}))
    cell = wl.unfitted("anomaly").explain(trips, helsinki, trip=MARKUP)._repr_html_()
    (tmp_path / "cell.html").write_text(f'<meta charset="utf-8">{cell}', encoding="utf-8")
    page = read(tmp_path / "cell.html").page
    assert page.locator("body > *").count() == 1
    assert page.get_attribute("iframe", "sandbox") == ""
    assert MARKUP in page.frame_locator("iframe").locator("h1").inner_text()
