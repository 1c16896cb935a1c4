"""Requests on the demo's map, and the form of OSRM's replies to them.

`benchmarks/osrm_replies.py` asks `osrm-routed` and writes the file.
"""

from pathlib import Path

FILE = Path(__file__).with_name("osrm-26.10.json")

A, B, C = "24.9384,60.1699", "24.9502,60.1741", "24.9460,60.1660"
TRACE = "24.9492,60.16782;24.948,60.16779;24.9465,60.16775;24.945,60.16771"
ROUTE, ROUND = f"/route/v1/driving/{A};{B}", f"/route/v1/driving/{A};{B};{C}"
TABLE, NEAREST = f"/table/v1/driving/{A};{B};{C}", f"/nearest/v1/driving/{A}"
MATCH = f"/match/v1/driving/{TRACE}"
_QUERIES = {
    ROUTE: """
        steps=true geometries=geojson geometries=polyline6 overview=false overview=full
        overview=by_legs annotations=true annotations=false annotations=nodes
        annotations=speed,weight annotations=datasources
        alternatives=false alternatives=true alternatives=0
        generate_hints=false skip_waypoints=true hints=; radiuses=200;unlimited radiuses=;
        bearings=0,180; bearings=; approaches=curb;opposite approaches=;unrestricted
        snapping=default continue_straight=default steps=true&geometries=geojson
        steps=yes steps= colour=red geometries=wkt overview=half annotations=colour radiuses=50
        radiuses=0.01;0.01 radiuses=a;b bearings=90,20 bearings=400,20; bearings=90,200;
        bearings=90; approaches=curb approaches=left;left alternatives=99 exclude=colour
        sources=0 number=1 timestamps=1;2 waypoints=0;1 waypoints=0 waypoints=1;0 waypoints=0;5
        hints=
    """,
    ROUND: "continue_straight=true continue_straight=false waypoints=0;2 waypoints=0;1",
    TABLE: """
        annotations=distance annotations=duration,distance sources=0 sources=all&destinations=1;2
        sources=0;0 scale_factor=2 fallback_speed=10 fallback_speed=10&fallback_coordinate=snapped
        skip_waypoints=true sources=3 sources=-1 sources= scale_factor=0 scale_factor=-1
        fallback_speed=0 fallback_coordinate=other annotations=speed annotations=true steps=true
        radiuses=0.01;; radiuses=0.01;0.01;0.01
    """,
    NEAREST: """
        number=3 bearings=90,90 radiuses=100 generate_hints=false skip_waypoints=true number=0
        number=101 number=x radiuses=0.01 steps=true
    """,
    MATCH: """
        timestamps=0;15;30;45 radiuses=10;10;10;10 annotations=true steps=true geometries=geojson
        gaps=ignore tidy=true waypoints=0;3 skip_waypoints=true timestamps=0;15
        timestamps=45;30;15;0 gaps=other waypoints=1;3 radiuses=10 alternatives=true sources=0
    """,
}
URLS = [
    *_QUERIES,
    *(f"{path}?{query}" for path, queries in _QUERIES.items() for query in queries.split()),
    f"{ROUND}?alternatives=2",
    f"{ROUTE}.json",
    f"{NEAREST};{B}",
    f"/route/v1/car/{A};{B}",
    f"/route/v1/driving/{A};{A}?steps=true&annotations=true",
    "/route/v1/driving/polyline(%7B%7DfnJ_xewCgYghA)",
    "/route/v1/driving/polyline6(winwqB_ybqn%40oeGo%60V)",
    *(f"/{service}/v1/driving/{A}" for service in ("route", "table", "match")),
    f"/route/v2/driving/{A};{B}",
    f"/route/v1/{A};{B}",
    f"/route/v1/driving/{A};",
    f"/route/v1/driving/{A};east,north",
    f"/route/v1/driving/{A};200,60",
    f"/route/v1/driving/{A};25,95",
    "/route/v1/driving/",
    "/match/v1/driving/20,60;20.001,60",
]


def fields(value, path=""):
    """The path and JSON type of everything in a reply. The elements of a list share a path."""
    if isinstance(value, dict):
        return {one for name in value for one in fields(value[name], f"{path}.{name}")}
    if isinstance(value, list):
        return {f"{path}[]"}.union(*(fields(one, f"{path}[]") for one in value))
    return {f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}
