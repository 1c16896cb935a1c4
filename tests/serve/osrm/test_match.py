import pytest

from tests.serve.osrm.asking import line_of, metres

TRACE = [(x, 405) for x in range(50, 800, 100)] + [(795, y) for y in range(450, 900, 100)]
START = 1772436600


def match(town, points=TRACE, seconds=None, **options):
    seconds = seconds or range(0, 10 * len(points), 10)
    timestamps = ";".join(str(START + one) for one in seconds)
    return town.ask("match", *points, timestamps=timestamps, geometries="geojson", **options)


def indices(reply):
    return [one and (one["matchings_index"], one["waypoint_index"]) for one in reply["tracepoints"]]


def test_a_matching_has_a_leg_from_each_fix_to_the_next(town):
    reply = match(town, annotations="nodes")
    [matching] = reply["matchings"]
    assert line_of(matching)[0] == [50, 400]
    assert matching["confidence"] > 0.9
    legs = matching["legs"]
    assert [leg["distance"] for leg in legs] == pytest.approx([100] * 12, abs=1)
    assert legs[1]["annotation"]["nodes"] == [town.map.node((x, 400)) for x in (0, 200, 400)]
    assert indices(reply) == [(0, number) for number in range(13)]
    assert metres(reply["tracepoints"][-1]["location"]) == [800, 850]


def test_an_outlier_has_no_tracepoint(town):
    reply = match(town, [*TRACE[:3], (350, 9000), *TRACE[4:]])
    assert indices(reply)[2:5] == [(0, 2), None, (0, 3)]
    assert reply["matchings"][0]["distance"] == pytest.approx(1200, abs=3)


def test_a_silence_splits_the_trace_unless_gaps_are_ignored(town):
    seconds = [10 * fix + 600 * (fix > 5) for fix in range(13)]
    split = match(town, seconds=seconds)
    assert indices(split)[5:7] == [(0, 5), (1, 0)]
    first, second = split["matchings"]
    assert second["departure"] - first["departure"] == 660
    assert len(match(town, seconds=seconds, gaps="ignore")["matchings"]) == 1


def test_waypoints_choose_the_ends_of_the_legs(town):
    reply = match(town, waypoints="0;4;12")
    legs = reply["matchings"][0]["legs"]
    assert [leg["distance"] for leg in legs] == pytest.approx([400, 800], abs=2)
    assert indices(reply)[3:6] == [(0, None), (0, 1), (0, None)]


def test_a_matching_leaves_at_its_first_timestamp_unless_told_else(town):
    rush, noon = (match(town, departure=when)["matchings"][0] for when in (None, START + 14_400))
    assert (rush["departure"], noon["departure"]) == (START, START + 14_400)
    assert rush["duration"] > 1.1 * noon["duration"]


def test_a_trace_that_cannot_be_matched_gets_osrms_code(town):
    assert match(town, [(9000, 0), (9100, 0)])["code"] == "NoSegment"
    assert match(town, [(100, 400), (9100, 0)])["code"] == "NoMatch"
