"""OSRM's clients get the commands' answers. Each is given the server's address, since its own
default is a public host."""

import numpy as np
import polars as pl
import pytest
import routingpy
from osrm import OsrmClient
from osrm.utils import OsrmException

from tests.serve.bodies import DEPARTURE, fixes_of
from tests.serve.test_answers import command

STOPS = [(24.9384, 60.1699), (24.9502, 60.1741), (24.9460, 60.1660)]
TENTH = {"abs": 0.06}


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="module")
def trip(served_trips):
    return served_trips.take(np.flatnonzero(served_trips.whole & (served_trips.quality > 0.9))[:1])


@pytest.fixture(scope="module")
def trace(trip):
    return list(zip(trip.trips.lon.tolist(), trip.trips.lat.tolist(), strict=True))


def predicted(server, folder, rows):
    rows.write_csv(folder / "in.csv")
    table = command(folder, "predict", "travel-time", folder / "in.csv", "--model", server.model)
    return table.row(0, named=True)


def assert_same_times(route, row):
    found = [route[name] for name in ("duration", "duration_low", "duration_high")]
    times = [row[name] for name in ("seconds", "seconds_p10", "seconds_p90")]
    assert found == pytest.approx(times, abs=0.15)
    assert route["distance"] == pytest.approx(row["distance_m"], **TENTH)


@pytest.mark.parametrize("count", [2, 3])
def test_routingpys_directions_are_the_commands(server, trip, tmp_path, count):
    given = {"departure": DEPARTURE, "driver": str(trip.trips.table["driver"][0])}
    rows = pl.DataFrame([{"trip_id": 1, "lon": x, "lat": y, **given} for x, y in STOPS[:count]])
    client = routingpy.OSRM(base_url=server.url)
    found = client.directions(STOPS[:count], steps=True, annotations=True, **given)
    assert_same_times(found.raw["routes"][0], predicted(server, tmp_path, rows))
    assert np.allclose(found.geometry[-1], STOPS[count - 1], atol=1e-3)
    with pytest.raises(routingpy.exceptions.RouterApiError, match="exclude"):
        client.directions(STOPS, exclude="toll")


def test_routingpys_matrix_is_the_commands(server, tmp_path):
    pl.DataFrame(STOPS, ["lon", "lat"], orient="row").write_csv(tmp_path / "in.csv")
    flags = "--departure", DEPARTURE, "--model", server.model
    table = command(tmp_path, "matrix", tmp_path / "in.csv", *flags)
    found = routingpy.OSRM(base_url=server.url).matrix(STOPS, departure=DEPARTURE)
    assert np.ravel(found.durations) == pytest.approx(table["seconds"].to_numpy(), **TENTH)
    assert np.ravel(found.distances) == pytest.approx(table["distance_m"].to_numpy(), **TENTH)


def test_a_matching_is_the_commands(server, trip, trace, tmp_path):
    path = f"/match/v1/driving/{';'.join(f'{lon},{lat}' for lon, lat in trace)}"
    query = {"timestamps": ";".join(map(str, trip.trips.time)), "gaps": "ignore"}
    reply = server.get(path, params=query | {"driver": trip.trips.table["driver"][0]}).json()
    [matching] = reply["matchings"]
    assert_same_times(matching, predicted(server, tmp_path, fixes_of(trip)))
    located = trip.fix_table().select("matched_lon", "matched_lat").drop_nulls()
    found = [point["location"] for point in reply["tracepoints"] if point]
    assert np.allclose(found, located, rtol=0, atol=1e-6)


def test_py_osrm_client_reads_all_four_services(server, trace):
    with OsrmClient(base_url=server.url) as client:
        [route] = client.route(STOPS, steps=True, annotations=True).routes
        table = client.table(STOPS, sources=["0"], annotations=["duration", "distance"])
        nearest = client.nearest(STOPS[0], number=2)
        matched = client.match(trace, steps=True, radiuses=";".join(["10"] * len(trace)))
        with pytest.raises(OsrmException, match="NoSegment"):
            client.route([STOPS[0], (25.5, 60.5)])
    first = route.legs[0]
    assert [step.maneuver.type for step in first.steps[:: len(first.steps) - 1]] == [
        "depart",
        "arrive",
    ]
    assert table.distances[0][1] == pytest.approx(first.distance, rel=0.05)
    assert nearest.waypoints[0].name == first.steps[0].name == "Kaivokatu"
    assert len(matched.tracepoints) == len(matched.matchings[0].legs) + 1 == len(trace)


def test_mappymatch_finds_a_road_for_each_leg(server, trace, helsinki):
    pytest.importorskip("mappymatch", reason="`make test` installs it")
    from mappymatch.constructs.trace import Trace
    from mappymatch.matchers.osrm import OsrmMatcher

    frame = pl.DataFrame(trace, ["longitude", "latitude"], orient="row").to_pandas()
    result = OsrmMatcher(osrm_address=server.url).match_trace(Trace.from_dataframe(frame, xy=False))
    nodes = [int(match.road.road_id.start) for match in result.matches]
    assert len(nodes) == len(trace) - 1
    assert len(set(nodes)) > 2
    assert np.isin(nodes, helsinki.network.node_id).all()
