"""The codes and fields are OSRM's, and what is not supported is refused by name."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.maps import grid
from tests.serve.osrm.asking import Town
from tests.serve.osrm.recorded import FILE, MATCH, NEAREST, ROUTE, TABLE, URLS, A, B, fields
from waylore.serve.osrm import SERVICES, Limits

LEFT_OUT = re.compile(r"\.intersections\[]\.(lanes|classes)")


def test_each_reply_has_the_status_code_and_fields_of_osrms(server):
    forms = json.loads(FILE.read_text())
    assert {url for form in forms for url in form["urls"]} == set(URLS)
    for form in forms:
        wanted = {field for field in form["fields"] if not LEFT_OUT.search(field)}
        for url in form["urls"]:
            reply = server.get(url)
            assert (reply.status_code, reply.json()["code"]) == (form["status"], form["code"]), url
            found = fields(reply.json())
            assert not wanted - found, url
            added = {re.findall(r"\w+", one.partition(":")[0])[-1] for one in found - wanted}
            assert added <= {"status", "departure", "duration_low", "duration_high"}, url


@pytest.mark.parametrize(
    ("url", "name"),
    [
        (f"{ROUTE}?exclude=motorway", "exclude"),
        (f"{ROUTE}?snapping=any", "snapping"),
        (f"{ROUTE}?depart_at=now", "depart_at"),
        (f"{ROUTE}?steps=true&steps=false", "steps"),
        (f"{ROUTE}?departure=1772440200000", "departure"),
        (f"{ROUTE}?departure=tomorrow", "departure"),
        (f"{ROUTE}.flatbuffers", "flatbuffers"),
        (f"{TABLE}?driver=7", "driver"),
        (f"{TABLE}?scale_factor=nan", "scale_factor"),
        (f"{NEAREST}?departure=now", "departure"),
        (f"{MATCH}?approaches=curb;;;", "approaches"),
        (f"{MATCH}?timestamps=0;1;2;1772440200000", "milliseconds"),
        (f"/trip/v1/driving/{A};{B}", "trip"),
        ("/tile/v1/car/tile(1,2,12).mvt", "tile"),
        (f"/route/v1/foot/{A};{B}", "foot"),
        (f"/route/v1/Cycling-road/{A};{B}", "Cycling-road"),
        (f"{ROUTE}?departure=2195-01-01T00:00", "before 2191"),
        ("/route/v1/driving/polyline(a)", "polyline"),
    ],
)
def test_a_refusal_names_its_cause_and_no_coordinate(server, url, name):
    reply = server.get(url)
    assert reply.status_code == 400
    assert name in reply.json()["message"]
    assert "24.9" not in reply.text


def test_a_request_at_a_limit_is_answered_and_one_past_it_is_too_big(tmp_path):
    town, point = Town(grid(), tmp_path, Limits(3, 3, 3, 3, 1)), (50, 0)
    for service in SERVICES:
        points = [point, (150, 0), (250, 0), (350, 0)]
        assert town.ask(service, *points[:3])["code"] == "Ok"
        assert town.ask(service, *points)["code"] == "TooBig"
    assert town.ask("table", *[point] * 9, sources=0)["code"] == "Ok"
    assert town.ask("table", *[point] * 10, sources=0)["code"] == "TooBig"


def test_only_quick_requests_count_as_small(town):
    large = town.services.is_large
    assert not any(map(large, (ROUTE, TABLE, NEAREST, MATCH, "/route/wrong")))
    assert large(ROUTE, "alternatives=true")
    assert large(TABLE + f";{A}" * 20)
    assert large(TABLE, "sources=" + ";".join("0" * 50))
    assert large(f"/match/v1/driving/{A};25.5,60.5")


_NAMES = """bearings radiuses approaches steps annotations waypoints departure driver timestamps
    alternatives continue_straight sources fallback_speed number overview"""
_VALUES = "0 1 0;2 0;1;2 true false 0,0;;180,5 0;0;0 1e309 nan;inf;-1 curb;curb;opposite by_legs"
_PLACES = st.sampled_from([(0, 0), (0, 1), (200, 200), (390, 7), (800, 2500), (9000, 0)])


@pytest.mark.parametrize("service", SERVICES)
@given(
    points=st.lists(_PLACES, min_size=3, max_size=3),
    name=st.sampled_from(_NAMES.split()),
    value=st.sampled_from(_VALUES.split()) | st.text(max_size=6),
)
def test_any_request_is_answered_or_refused(town, service, points, name, value):
    for options in ({name: value}, {"steps": "true"} if service in ("route", "match") else {}):
        reply = town.ask(service, *points, **options)
        assert (reply["code"] == "Ok") != ("message" in reply)


@pytest.mark.parametrize("service", ["route", "table", "match"])
def test_swapped_coordinates_are_named_as_such(server, service):
    swapped = server.get(f"/{service}/v1/driving/60.170,24.944;60.168,24.940").json()
    elsewhere = server.get(f"/{service}/v1/driving/10,50;10.01,50").json()
    assert swapped["code"] == elsewhere["code"]
    assert "look swapped" in swapped["message"]
    assert "swapped" not in elsewhere["message"]
