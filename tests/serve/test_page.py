"""The page at `/`, in Chromium."""

from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.report.reader import Reader

ROUTE_COLOUR = "#0072b2"


@pytest.fixture
def open_page(browser, server):
    readers = []

    def open_page(link="", width=1280):
        readers.append(Reader(browser, server.url + "/", width, link))
        readers[-1].page.wait_for_selector("#answer[aria-busy=false]")
        return readers[-1]

    yield open_page
    for reader in readers:
        reader.page.close()


def click(reader, across, down):
    box = reader.page.locator("#map").bounding_box()
    with reader.page.expect_response(lambda reply: "isochrones" in reply.url):
        reader.page.mouse.click(box["x"] + across * box["width"], box["y"] + down * box["height"])
    reader.page.wait_for_selector("#answer[aria-busy=false]")


@pytest.mark.parametrize("width", [1280, 390])
def test_clicks_and_an_hour_show_the_route_that_the_service_gives(open_page, server, width):
    reader = open_page(width=width)
    assert "choose where to start" in reader.text("#panel")
    assert "the fleet's model (classic)" in reader.text("#panel")
    click(reader, 0.45, 0.4)
    assert "km of road can be reached" in reader.text("#panel")
    assert reader.pixels(ROUTE_COLOUR) == 0
    click(reader, 0.55, 0.65)
    reader.page.fill("#day", "2026-03-02")
    with reader.page.expect_response(lambda reply: "2026-03-02T08" in reply.url):
        reader.page.fill("#hour", "8")
    reader.page.wait_for_selector("#answer[aria-busy=false]")

    stops = dict(parse_qsl(urlsplit(reader.page.url).fragment))["stops"]
    [route] = server.get(f"/route/v1/driving/{stops}?departure=2026-03-02T08:00").json()["routes"]
    assert float(reader.text("#time").split()[0]) == pytest.approx(route["duration"] / 60, abs=0.06)
    assert f"take {route['duration_low'] / 60:.1f} to" in reader.text("#panel")
    assert reader.pixels(ROUTE_COLOUR) > 50
    assert reader.fits()

    reader.show("Undo")
    reader.page.wait_for_selector("#time", state="detached")
    assert reader.pixels(ROUTE_COLOUR) == 0
    assert reader.problems == []


def test_a_link_with_a_stop_off_the_map_says_why_there_is_no_route(open_page, server):
    stops = "24.944,60.170;10,50"
    reader = open_page(f"#view=route&stops={stops}&day=never&hour=99")
    assert server.get(f"/route/v1/driving/{stops}").json()["message"] in reader.text("#panel")
    assert reader.page.locator("#time").count() == 0
    assert "km of road can be reached" in reader.text("#panel")
