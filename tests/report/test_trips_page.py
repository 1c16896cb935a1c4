"""report.html, opened in a browser."""

import re
import shlex
import shutil
from dataclasses import replace
from html import escape
from types import MappingProxyType
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests import maps
from tests.asking import first, sensible
from tests.chat_server import ChatServer
from tests.report.reader import MARKUP, page_data
from tests.roads.alignment.towns import write_lines
from tests.toy_task import Reach
from waylore._core.display import as_distance, as_duration
from waylore.cli import main
from waylore.mobility.speeds import segment_speeds
from waylore.report import trip_cards
from waylore.tasks import Dataset
from waylore.tasks.anomaly.rates import detour_rates
from waylore.tasks.cards import CardPart, Overlay, Pin, TripList
from waylore.tasks.registry import TASKS
from waylore.workflows.demo.simulator import inject_anomalies
from waylore.workflows.results import Results
from waylore.workflows.trip_report import report_page

ROUTE, ODD, EXPECTED, FAULT, SIMILAR = "#0072b2", "#e66100", "#3fbf8f", "#cc79a7", "#7b5bd6"
SLOWEST, FASTEST, WATER = "#a50026", "#2a2a7c", "#cfdfe8"
PATH = [(0, 0), (100, 0), (200, 0), (200, 100), (200, 200), (300, 200)]


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    trips = inject_anomalies(first(simulation.trips, 400), helsinki, 0)
    table = trips.table.with_columns(pl.lit(MARKUP).add(pl.all()).name.keep())
    city = replace(helsinki, pieces=helsinki.pieces.with_columns(name=MARKUP + pl.col("name")))
    inferred = {"time zone": f"{MARKUP}; `timezone=` overrides it", "columns": "lon `x"}
    reading = replace(trips.reading, dropped={"no time": 12}, inferred=inferred)
    return wl.match(replace(trips, table=table, reading=reading), city)


@pytest.fixture(scope="module")
def analysis(matched, tmp_path_factory):
    folder = tmp_path_factory.mktemp("all") / "out"
    return wl.analyze(matched, output=folder, engine="classic", flagged_share=0.06)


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
    findings, scores = reader.text(".findings"), analysis.metrics["travel-time"]["classic"]
    mae_s, bias_s, inside = (
        scores[f"origin and destination/{name}"]
        for name in ("mae_s", "median_error_s", "inside_p10_p90_pct")
    )
    assert f"off by {mae_s:.0f} s" in findings
    assert f"{abs(bias_s):.0f} s too {'long' if bias_s > 0 else 'short'}" in findings
    assert f"{inside:.0f}% of trips fell in the range" in findings
    for finding in reader.page.locator(".findings li").all_inner_texts():
        assert re.search(r"\d trips", finding)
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
    notes = page.locator("#about dd").all_inner_texts()[:2]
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


def test_speeds_follow_the_hour_and_no_slower_street_is_left_out(read, report, analysis, matched):
    reader = read(report, link="#view=speeds")
    all_day = reader.pixels(SLOWEST)
    reader.page.locator("#hour").fill("17")
    assert "17:00 to 18:00" in reader.text("#legend")
    assert 0 < reader.pixels(SLOWEST) != all_day
    least = int(reader.page.input_value("#menu-passes"))
    cells = segment_speeds(matched, by="hour", min_traversals=least).filter(hour=17)
    cells = cells.filter(matched.city.network.length_m[cells["segment"]].round() >= 50)
    slowest = cells.sort("speed_kmh").row(0, named=True)
    kmh, passes = re.search(r"([\d.]+) km/h · (\d+)", reader.text("#panel .choices")).groups()
    assert float(kmh) == pytest.approx(slowest["speed_kmh"], abs=0.051)
    assert int(passes) == slowest["traversals"]
    assert f"Way\n{matched.city.way_ids[slowest['segment']]}" in reader.choose()
    assert f"{kmh}\t{passes}" in reader.text(".hours .chosen")


@pytest.fixture(scope="module")
def street(town, tmp_path_factory):
    """East at 36 km/h and west at 9; an hour later, one more goes east at 18."""
    drives = [([(0, 0), (100, 0)], 10), ([(100, 0), (0, 0)], 40), ([(0, 0), (100, 0)], 20)]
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
    card = read(street / "report.html", link="#view=speeds").choose()
    shown = dict(re.findall(r"(\w+)bound\s+([\d.]+) km/h all day", card))
    west, east = speeds.sort("n")["kmh"]
    assert float(shown["East"]) == pytest.approx(east, abs=0.1)
    assert float(shown["West"]) == pytest.approx(west, abs=0.1)


def test_from_close_by_each_direction_has_its_own_colour(read, street):
    reader = read(street / "report.html", link="#view=speeds")
    assert reader.text("#panel .choices .note").startswith("Westbound · 9.0 km/h")
    assert min(reader.pixels(SLOWEST), reader.pixels(FASTEST)) > 100
    reader.show("Sample")
    reader.choose()
    assert reader.page.locator("#map .arrow").count() > 1


def test_guesses_and_similar_trips_are_drawn_only_on_request(read, report):
    reader = read(report, width=390, link="#view=sample")
    assert "had not seen this trip" in reader.choose()
    assert reader.page.locator("#map .pin").all_inner_texts()[-2:] == ["Start", "End"]
    assert "★" not in reader.text("#map")
    assert reader.pixels(ROUTE) > 100 > reader.pixels(SIMILAR)
    reader.page.locator("summary", has_text="Likely destinations").click()
    reader.page.wait_for_selector("#map .pin span:has-text('★')")
    reader.page.locator("summary", has_text="Similar trips").click()
    reader.page.get_by_label("Show the driven route").uncheck()
    assert reader.pixels(SIMILAR) > 100 > reader.pixels(ROUTE)
    similar = reader.page.locator("#card li a").first
    name = similar.inner_text()
    assert name != reader.text("#card h3")
    similar.click()
    assert reader.text("#card h3") == name


def test_any_trip_or_driver_is_found_by_id(read, report, analysis):
    reader, trip = read(report), analysis.trips.row(237, named=True)
    card = reader.find(f" {trip['trip_id'].upper()} ")
    assert reader.text("#card h3") == trip["trip_id"]
    assert f"{trip['departure'].astimezone(ZoneInfo('Europe/Helsinki')):%-d %b %Y, %H:%M}" in card
    assert reader.pixels(ROUTE) > 100
    own = analysis.trips.filter(driver=trip["driver"])["trip_id"]
    assert f"{len(own)} trips, " in reader.find(trip["driver"])
    assert set(reader.listed()) <= set(own)
    assert len(reader.listed()) == min(len(own), 30)
    assert "400 trips" in reader.find("trip")
    reader.page.get_by_role("button", name="Show more").click()
    assert len(reader.listed()) == 60
    assert "No id in this page" in reader.find("nobody")


def test_a_filtered_view_has_a_link_and_back_and_reload_keep_it(read, report, analysis):
    reader = read(report)
    page, start = reader.page, reader.text("#panel")
    page.locator(".findings li", has_text="slowest").get_by_role("link").click()
    assert ":00 to " in reader.text("#legend")
    reader.show("Delays")
    driver = page.locator("#menu-driver option").nth(1).get_attribute("value")
    page.select_option("#menu-driver", driver)
    listed = reader.listed()
    late = analysis.trips.filter(pl.col("duration_s") > pl.col("expected_s_p90"), driver=driver)
    assert sorted(listed) == sorted(late["trip_id"])
    card = reader.choose()
    page.press("#map", "ArrowRight")
    page.wait_for_url(re.compile("at="))
    link = page.url
    page.reload()
    page.wait_for_selector("#card h3")
    assert (reader.text("#panel"), page.url) == (card, link)
    page.get_by_role("link", name="About the data").click()
    page.go_back()
    assert reader.listed() == listed
    for _ in range(3):
        page.go_back()
    assert reader.text("#panel") == start


@pytest.mark.parametrize(
    ("link", "shown"),
    [
        ("#view=delays&trip=nobody", "No trip has this id"),
        ("#view=drivers&driver=nobody", "No driver has this id"),
        ("#view=speeds&hour=99&road=-1&passes=x&at=1_x", "Hour: any"),
    ],
)
def test_a_mistyped_link_still_opens(read, report, link, shown):
    assert shown in read(report, link=link).text("#panel")


@pytest.mark.parametrize("indexed", [100, 1])
def test_a_trip_that_is_not_drawn_opens_with_the_command_given(
    read, town, tmp_path, monkeypatch, capsys, indexed
):
    for name, value in (("FEATURED", 1), ("_MAX_DRAWN_TRIPS", 1), ("_MAX_INDEXED", indexed)):
        monkeypatch.setattr(trip_cards, name, value)
    ids = [f"-O'Neil $HOME {number}" for number in range(6)]
    trips = replace(maps.trips_through(*[PATH] * 6), table=pl.DataFrame({"trip_id": ids}))
    wl.analyze(trips, town, output=tmp_path / "out")
    drawn = page_data(report := tmp_path / "out" / "report.html")["drawn"]
    wanted, reader = next(name for at, name in enumerate(ids) if at not in drawn), read(report)
    assert "track is not in this page" in reader.find(wanted)
    monkeypatch.chdir(tmp_path / "out")
    shutil.copy(town.source.path, ".")
    with pytest.raises(SystemExit, match="0"):
        main(shlex.split(reader.text(".command"))[1:])
    assert wanted in read(tmp_path / "out" / "trip.html").text("h1")


def test_a_detour_is_shown_beside_the_expected_route_and_counts_for_its_driver(
    read, report, analysis
):
    detours = analysis.trips.filter(detour_reason="detour")
    top, reader = detours.sort("detour_score").row(-1, named=True), read(report)
    assert f"{len(detours)} trips took a detour" in reader.text(".findings")
    card = reader.choose()
    assert reader.text("#card h3") == top["trip_id"]
    assert f"Detour: {as_distance(top['extra_m'])} further than expected" in card
    assert f"Expected\n{as_duration(top['duration_s'] - top['extra_s'])}" in card
    assert f"Usual\n{as_duration(top['expected_s'])}" in card
    assert min(reader.pixels(EXPECTED), reader.pixels(ODD)) > 100
    reader.page.locator("#card dd a").click()
    rate = detour_rates(analysis.trips).filter(driver=top["driver"]).row(0, named=True)
    shown = re.search(
        r"(\d+) detours? in (\d+) trips: .* \((.*)% to (.*)%\)", reader.text("#panel")
    )
    assert tuple(map(int, shown.groups()[:2])) == (rate["detours"], rate["trips"])
    assert float(shown[4]) == pytest.approx(100 * rate["rate_high"], abs=0.5)
    assert top["trip_id"] in reader.listed()[: rate["detours"]]
    reader.show("GPS faults")
    assert "GPS fault: " in reader.choose()
    assert reader.pixels(FAULT) > 100


def test_a_chat_models_review_ranks_the_detours_and_its_reason_stays_text(
    read, matched, analysis, tmp_path
):
    table = analysis.trips
    first_id, *_, last_id = table.filter(detour_reason="detour").sort(-pl.col("detour_score"))[
        "trip_id"
    ]
    score = pl.col("trip_id").replace_strict({first_id: 0.1, last_id: 0.9}, default=None)
    table = table.with_columns(
        review_score=score,
        review_verdict=pl.when(score > 0.5)
        .then(pl.lit("detour"))
        .when(score > 0)
        .then(pl.lit("errand")),
        review_reason=pl.when(score > 0).then(pl.lit(MARKUP)),
    )
    page = report_page(Results(Dataset(matched), table, {}, {}, 0), {}, {}, None)
    (tmp_path / "page.html").write_text(page, encoding="utf-8")
    reader = read(tmp_path / "page.html", link="#view=detours&kind=detour")
    assert (reader.listed()[0], reader.listed()[-1]) == (last_id, first_id)
    assert "review: detour" in reader.choose()
    assert reader.text("#card blockquote") == MARKUP


def test_a_halt_is_marked_on_the_map(read, town, tmp_path):
    out = [(0, 0), (0, 200), (0, 400), (200, 400), *[(400, 400)] * 20]
    trips = maps.trips_through([*out, (400, 200), (400, 0), (300, 0), (200, 0)], step_s=20)
    wl.analyze(trips, town, output=tmp_path / "out")
    reader = read(tmp_path / "out" / "report.html", link=f"#view=sample&trip={trips.ids[0]}")
    assert re.search(r"Halted\n6\.\d min in 1 halt", reader.text("#card"))
    assert "H1" in reader.text("#map")


def test_markup_in_ids_and_names_stays_text_in_a_narrow_window(read, report):
    reader = read(report, width=360)
    cards = reader.tour()
    assert len(cards) == len(reader.views())
    assert all(MARKUP in card or "Unnamed road" in card for card in cards.values())
    assert MARKUP in cards["Traffic volume"]
    reader.page.evaluate("document.querySelectorAll('details').forEach((it) => it.open = true)")
    assert reader.fits()
    assert MARKUP in reader.text("#about")
    assert reader.page.locator("img").count() == 0
    assert reader.page.locator("#map").bounding_box()["width"] > 320
    reader.show("Delays")
    reader.page.evaluate("document.querySelector('#panel').scrollIntoView()")
    reader.choose()
    assert reader.page.locator("#map").bounding_box()["y"] > -1


def test_the_keyboard_reaches_everything(read, report):
    reader = read(report, link="#view=speeds")
    keys, visited = reader.page.keyboard, []
    outlined = """() => ["", "::before"]
        .map((part) => getComputedStyle(document.activeElement, part))
        .some((style) => style.outlineStyle === "solid" || style.borderTopWidth === "3px")"""
    while "hour" not in visited:
        keys.press("Tab")
        visited.append(reader.focused())
        assert reader.page.evaluate(outlined), visited
        assert len(visited) < 35
    assert {*reader.views(), "find", "map", "+"} <= set(visited)
    keys.press("ArrowRight")
    assert "09:00 to 10:00" in reader.text("#legend")

    for key in ("Tab", "Tab", "Tab", "Enter"):  # past two menus
        keys.press(key)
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
    card = reader.tour()["Sample"]
    assert "No model could be fitted" in card
    reader.find("")
    assert reader.listed() == list(map(str, ids))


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
    assert "has no departure time" in reader.tour()["Sample"]
    assert "The trips have no times" in reader.text("header")
    assert "Similar trips: needs 30 usable trips, and there is 1." in reader.text("#engines")
    assert "OpenStreetMap" not in reader.text()


def test_trips_that_hardly_match_are_the_first_finding(read, town, tmp_path):
    trips = maps.trips_through(PATH, [(0, 0)], [(900, 900), (950, 950)], [(0, 0), (0, 0)])
    nothing = trips.select(np.arange(1), np.zeros(2, int), np.empty(0, int))
    trips = wl.Trips.join([trips, replace(nothing, table=pl.DataFrame({"trip_id": [9]}))])
    wl.analyze(trips, town, output=tmp_path / "out")
    reader = read(tmp_path / "out" / "report.html")
    assert "of 5 trips could not be traced" in reader.text(".findings li")
    assert "1 left the map (20%)" in reader.text(".tiles")
    assert "Route\nnone" in reader.tour()["Worst matches"]
    reader.show("Worst matches")
    reader.page.select_option("#menu-kind", "left the map")
    assert reader.listed() == [str(trips.ids[2])]


def test_a_task_brings_its_own_list_and_card(read, town, tmp_path, monkeypatch):
    class Listed(Reach):
        trip_columns = MappingProxyType({})

        def trip_lists(self, table):
            heading = "reach", "Far trips", MARKUP
            return [TripList.of(heading, table.reverse(), 1, lambda trip: f"{trip['fixes']} fixes")]

        def add_details(self, details, models):
            for row in details.rows.tolist():
                pin = Pin(*details.track(row)[-1], "Furthest")
                details.parts[row].append(
                    CardPart("Reach", layers=[Overlay("halts", "Far", pins=[pin])])
                )

    monkeypatch.setitem(TASKS, "reach", Listed())
    trips = maps.trips_through(PATH, PATH[:4])
    wl.analyze(trips, town, output=tmp_path / "out")
    reader = read(tmp_path / "out" / "report.html", link="#view=reach")
    assert reader.listed() == [str(trips.ids[1])]
    assert "Reach" in reader.choose()
    assert "Furthest" in reader.text("#map")


def test_the_report_works_in_a_sandboxed_frame(read, street, tmp_path):
    page = escape((street / "report.html").read_text(encoding="utf-8"))
    frame = f'<iframe sandbox="allow-scripts" width=1000 height=700 srcdoc="{page}"></iframe>'
    (tmp_path / "cell.html").write_text(f'<meta charset="utf-8">{frame}', encoding="utf-8")
    inner = read(tmp_path / "cell.html").page.frame_locator("iframe")
    inner.get_by_role("button", name="Sample", exact=True).click()
    inner.locator(".choices button").first.click()
    assert "The track" in inner.locator("#card").inner_text()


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
