import pytest

from tests import maps
from waylore.city import ROAD_CLASSES, Access, SegmentFlag
from waylore.city.osm.road_tags import parse_duration_s, parse_maxspeed_kmh

OPEN, RESTRICTED, WRONG = Access
BOTH, FORWARD, BACKWARD, LIMITED = (OPEN, OPEN), (OPEN, WRONG), (WRONG, OPEN), (RESTRICTED,) * 2

# Tags, then access along and against the way for a car, a bicycle and a walker; None if absent.
CASES = [
    ("", BOTH, BOTH, BOTH),
    ("oneway=yes", FORWARD, FORWARD, BOTH),
    ("oneway=1", FORWARD, FORWARD, BOTH),
    ("oneway=true", FORWARD, FORWARD, BOTH),
    ("oneway=-1", BACKWARD, BACKWARD, BOTH),
    ("oneway=reversible", BOTH, BOTH, BOTH),
    ("junction=roundabout", FORWARD, FORWARD, BOTH),
    ("junction=circular oneway=no", BOTH, BOTH, BOTH),
    ("highway=motorway", FORWARD, (RESTRICTED, WRONG), LIMITED),
    ("highway=motorway oneway=no", BOTH, LIMITED, LIMITED),
    ("highway=motorway_link", BOTH, LIMITED, LIMITED),
    ("highway=trunk motorroad=yes", BOTH, LIMITED, LIMITED),
    ("oneway=yes oneway:bicycle=no", FORWARD, BOTH, BOTH),
    ("oneway=yes cycleway:left=opposite_lane", FORWARD, BOTH, BOTH),
    ("oneway=no oneway:motor_vehicle=yes", FORWARD, BOTH, BOTH),
    ("oneway:vehicle=yes oneway:motorcar=-1", BACKWARD, FORWARD, BOTH),
    ("access=private", LIMITED, LIMITED, LIMITED),
    ("access=destination", BOTH, BOTH, BOTH),
    ("access=no motorcar=yes foot=designated", BOTH, LIMITED, BOTH),
    ("access=no vehicle=yes", BOTH, BOTH, LIMITED),
    ("motor_vehicle=delivery oneway=yes", (RESTRICTED, WRONG), FORWARD, BOTH),
    ("motor_vehicle=delivery;destination", BOTH, BOTH, BOTH),
    ("highway=pedestrian", LIMITED, LIMITED, BOTH),
    ("highway=footway access=yes", None, LIMITED, BOTH),
    ("highway=footway bicycle=yes", None, BOTH, BOTH),
    ("highway=cycleway motor_vehicle=no", None, BOTH, BOTH),
    ("highway=path motorcar=yes", BOTH, BOTH, BOTH),
    ("highway=road", BOTH, BOTH, BOTH),
    ("highway=pedestrian area=yes", None, LIMITED, BOTH),
    ("highway=service area=yes", None, None, None),
    ("highway=construction motorcar=yes", LIMITED, LIMITED, LIMITED),
    ("highway=construction construction=footway", None, LIMITED, LIMITED),
    ("motor_vehicle:backward=no", (OPEN, RESTRICTED), BOTH, BOTH),
    ("vehicle:forward=private", (RESTRICTED, OPEN), (RESTRICTED, OPEN), BOTH),
    ("motor_vehicle=no motor_vehicle:forward=yes", (OPEN, RESTRICTED), BOTH, BOTH),
    ("access:forward=no motorcar=yes", BOTH, (RESTRICTED, OPEN), (RESTRICTED, OPEN)),
    ("oneway=yes bicycle:backward=yes", FORWARD, BOTH, BOTH),
    ("impassable=yes motorcar=yes", LIMITED, LIMITED, LIMITED),
    ("smoothness=impassable", LIMITED, LIMITED, BOTH),
    ("highway=proposed", None, None, None),
]


def separate_roads(*tag_texts):
    town = maps.Map()
    for row, text in enumerate(tag_texts):
        town.road([(0, 10 * row), (100, 10 * row)], dict(tag.split("=") for tag in text.split()))
    return town


@pytest.mark.parametrize(("column", "profile"), [(1, "car"), (2, "bike"), (3, "foot")])
def test_access_and_direction(read, column, profile):
    city = read(separate_roads(*(case[0] for case in CASES)), profile=profile)
    access = dict(
        zip(city.pieces["way_id"], map(tuple, city.network.access.reshape(-1, 2)), strict=True)
    )
    found = {case[0]: access.get(way) for way, case in enumerate(CASES, 1)}
    assert found == {case[0]: case[column] for case in CASES}


@pytest.mark.parametrize(
    ("text", "kmh"),
    [
        *[("50", 50), ("50 km/h", 50), ("30 mph", 48.28), ("10 knots", 18.52), ("50;30", 50)],
        *[("walk", 7), ("PT:urban", 50), ("DE:zone30", 30), ("DE:zone:20", 20), ("RU:rural", 90)],
        *[("none", None), ("signals", None), ("0", None), ("5 furlongs", None), ("", None)],
    ],
)
def test_speed_limits(text, kmh):
    assert parse_maxspeed_kmh(text) == pytest.approx(kmh, abs=0.01)


@pytest.mark.parametrize(
    ("tags", "profile", "kmh"),
    [
        ("", "car", [30, 30]),
        ("maxspeed=signals highway=primary", "car", [55, 55]),
        ("maxspeed=none highway=motorway", "car", [140, 140]),
        ("maxspeed=70 maxspeed:backward=50", "car", [70, 50]),
        ("maxspeed=70", "bike", [16, 16]),
        ("maxspeed=10", "bike", [10, 10]),
        ("highway=steps", "foot", [3, 3]),
    ],
)
def test_free_flow_speed(read, tags, profile, kmh):
    assert read(separate_roads(tags), profile=profile).network.speed_mps * 3.6 == pytest.approx(kmh)


def test_pieces_keep_raw_attributes(read):
    tags = "highway=trunk_link name=Ponte name:en=Bridge ref=007 lanes=2;3 bridge=viaduct tunnel=no"
    city = read(separate_roads(f"{tags} surface=sett oneway=-1 maxspeed=none"))
    assert city.pieces.to_dicts() == [
        {
            **{"way_id": 1, "highway": "trunk_link", "name": "Ponte", "name_en": "Bridge"},
            **{"ref": "007", "maxspeed_kmh": None, "lanes": 2, "oneway": True, "bridge": True},
            **{"tunnel": False, "roundabout": False, "surface": "sett", "link": True},
            **{"tagged_oneway": -1, "maxspeed": "none"},
            **{"maxspeed_forward": "none", "maxspeed_backward": "none"},
        }
    ]
    assert ROAD_CLASSES[city.network.road_class[0]] == "motorway"


@pytest.mark.parametrize(("column", "profile"), [(1, "car"), (2, "bus")])
def test_bus_lanes_are_open_to_buses_and_restricted_for_cars(read, column, profile):
    contraflow = (OPEN, RESTRICTED), BOTH, (False, True)
    cases = [
        ("oneway=yes", FORWARD, FORWARD, (False, False)),
        ("oneway=yes oneway:bus=no", *contraflow),
        ("oneway=yes oneway:psv=no", *contraflow),
        ("oneway=yes busway:left=opposite_lane", *contraflow),
        ("oneway=yes lanes:psv:backward=1", *contraflow),
        ("motor_vehicle:backward=no bus=yes", *contraflow),
        ("oneway=-1 oneway:bus=no", (RESTRICTED, OPEN), BOTH, (True, False)),
        ("oneway:bus=yes", BOTH, FORWARD, (False, False)),
        ("highway=busway", LIMITED, BOTH, (True, True)),
        ("highway=bus_guideway", LIMITED, BOTH, (True, True)),
        ("access=no psv=yes", LIMITED, BOTH, (True, True)),
        ("psv=yes bus=no", BOTH, LIMITED, (False, False)),
    ]
    city = read(
        separate_roads(*(case[0] for case in cases), "highway=platform bus=yes"), profile=profile
    )
    assert len(city.pieces) == len(cases)
    for way, case in enumerate(cases, 1):
        assert tuple(city.network.access[city.way_ids == way]) == case[column], case[0]
        assert tuple(city.flagged(SegmentFlag.BUS_ONLY)[city.way_ids == way]) == case[3], case[0]


def test_flags(read):
    cases = {
        "tunnel=no covered=no": 0,
        "tunnel=yes": SegmentFlag.COVERED,
        "covered=arcade": SegmentFlag.COVERED,
        "highway=service location=underground": SegmentFlag.COVERED | SegmentFlag.SERVICE,
        "highway=track": 0,
        "route=ferry": SegmentFlag.FERRY,
        "highway=construction": SegmentFlag.CONSTRUCTION | SegmentFlag.AUXILIARY,
    }
    city = read(separate_roads(*cases))
    flags = dict(zip(city.way_ids, city.network.flags, strict=True))
    assert {text: flags[way] for way, text in enumerate(cases, 1)} == cases


def test_durations():
    cases = {"8": 480, "00:08": 480, "1:30:15": 5415, "PT1H30M": 5400, "P1DT2H": 93_600}
    cases |= dict.fromkeys(["", "0", "P", "soon", "-5"])
    assert {text: parse_duration_s(text) for text in cases} == cases
