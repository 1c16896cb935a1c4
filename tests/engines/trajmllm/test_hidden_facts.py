"""Requests, pictures included, do not change by a byte when only what is hidden does."""

from dataclasses import replace

import numpy as np
import pytest

import waylore as wl
from tests.asking import first, requests
from tests.drives import drive
from tests.journeys import as_trips
from tests.maps import grid
from waylore.tasks import Dataset, find_task


@pytest.fixture(scope="module")
def county(tmp_path_factory):
    """So wide that a crop around a trip leaves most of it out."""
    county = grid(61, 61, 400)
    for way, (_, tags) in county.ways.items():
        tags["name"] = f"Road {way}"
    for east in range(20, 24_000, 800):
        for north in range(20, 24_000, 800):
            county.node((east, north), name=f"Inn {east} {north}", tourism="hotel")
    return county.write(tmp_path_factory.mktemp("county") / "county.osm.pbf")


@pytest.fixture(params=["fast", "paper"])
def preset(request):
    return request.param


def exported(model, trips, city, path):
    [file] = model.export_requests(trips, city, output=path / "requests.jsonl")
    return file.read_bytes()


def test_travel_time_ignores_the_clock(preset, simulation, helsinki, tmp_path):
    trips, model = first(simulation.trips, 6), wl.unfitted("travel-time", "trajmllm", preset=preset)
    start = np.repeat(trips.departure, trips.fix_counts)
    slower = replace(trips, time=start + (trips.time - start) * 1.5)
    later = replace(trips, time=trips.time + 7200, departure=trips.departure + 7200)
    usual, slow, late = (exported(model, t, helsinki, tmp_path) for t in (trips, slower, later))
    assert usual.count(b"image_url") >= 12
    assert usual == slow
    assert usual != late


def test_travel_time_ignores_the_number_of_fixes_and_the_other_trips(preset, county, tmp_path):
    corners = (6000, 6000), (12_000, 6000), (12_000, 13_200)
    dense, sparse = drive(*corners, every_s=5), drive(*corners, speed_mps=4, every_s=100)
    model = wl.unfitted("travel-time", "trajmllm", preset=preset)
    other = drive((6000, 13_200), (8000, 13_200))
    alone = exported(model, as_trips([dense]), county, tmp_path)
    assert exported(model, as_trips([sparse]), county, tmp_path) == alone
    assert exported(model, as_trips([dense, other]), county, tmp_path).startswith(alone)


def endings():
    """One long prefix, and last five fixes that go far off in different directions."""
    prefix = drive((4000, 4000), (12_000, 4000), (12_000, 12_000), speed_mps=20, every_s=20)
    for end in ((4000, 12_000), (20_000, 12_000), (12_000, 12_400)):
        rest = np.linspace(prefix[-1], (*end, prefix[-1, 2] + 400), 6)[1:]
        yield np.vstack([prefix, rest])


def test_destination_ignores_the_last_fixes(preset, county, tmp_path):
    options = {"output": tmp_path / "requests.jsonl", "sample": 1, "preset": preset}
    files = [
        wl.export_exam("destination", as_trips([track] * 30), county, **options)[0].read_bytes()
        for track in endings()
    ]
    assert b"Candidates from NOW" in files[0]
    assert files[0] == files[1] == files[2]


def test_destination_ignores_a_map_that_was_cropped_around_the_last_fixes(preset, county):
    digests, sizes = set(), set()
    for track in endings():
        trips = as_trips([track])
        city = wl.read_city(county, around=trips)
        questions = find_task("destination").protocol(Dataset(trips, city), 0).questions
        digests.add(requests("destination", None, None, questions, preset=preset)[0].digest)
        sizes.add(len(city))
    assert (len(sizes), len(digests)) == (3, 1)


@pytest.mark.parametrize("task", ["anomaly", "mode", "purpose"])
def test_ids_drivers_and_labels_are_not_shown(preset, task, helsinki, simulation):
    trips = first(simulation.trips, 2)
    labelled = replace(trips, table=as_trips([np.zeros((1, 3))] * 2, mode=["bus", "walk"]).table)
    ours, theirs = (requests(task, each, helsinki, preset=preset) for each in (trips, labelled))
    assert [request.digest for request in ours] == [request.digest for request in theirs]
