"""A town whose streets' classes show in their form."""

import re
from itertools import pairwise

from tests import maps

BLOCK_M = 120


def ranked_town(size=25, offset=2):
    """A grid with a way for every two blocks, and a motorway along its south side.

    Every eighth street is a wide primary road, those half way between them are tertiary, and the
    rest are residential, with a new name every four blocks.
    """
    town = maps.Map()
    for axis in range(2):
        for number in range(size):
            points = [(step * BLOCK_M, number * BLOCK_M)[:: 1 - 2 * axis] for step in range(size)]
            for start, end in pairwise(range(0, size, 2)):
                tags = _tags(f"{'EN'[axis]}{number}", (number + offset) % 8, start // 4)
                town.road(points[start : end + 1], tags)
    far_m = (size - 1) * BLOCK_M
    for north_m, stops in ((-300, range(0, far_m + 1, 480)), (-280, range(far_m, -1, -480))):
        for start, end in pairwise(stops):
            points = [(start, north_m), (end, north_m)]
            town.road(points, highway="motorway", oneway="yes", ref="A 1", maxspeed="120")
    for east_m in (0, far_m):
        town.road([(east_m, 0), (east_m, -280), (east_m, -300)], highway="motorway_link")
    for step in range(0, size - 1, 3):
        town.node((step * BLOCK_M + 20, step * BLOCK_M + 30), amenity="fuel", name=f"Fuel {step}")
    return town


def zoned_town(size=17):
    """The town with limits in mph, lower in its west, and the limits that some streets lack."""
    town, hidden = ranked_town(size), {}
    for way, (_, tags) in town.ways.items():
        tags["maxspeed"] = "60 mph" if "motorway" in tags["highway"] else "40 mph"
        if found := re.fullmatch(r"([EN])(\d+)x(\d+) Lane", tags.get("name", "")):
            axis, number, part = found[1], int(found[2]), int(found[3])
            tags["maxspeed"] = "20 mph" if (number if axis == "N" else 4 * part) < 8 else "30 mph"
            if (number + part) % 5 == 0:
                hidden[way] = tags.pop("maxspeed")
    return town, hidden


def ways_named(town, name):
    return [way for way, (_, tags) in town.ways.items() if tags.get("name") == name]


def _tags(label, place, part):
    if place == 0:
        return {"highway": "primary", "name": f"{label} Road", "lanes": "4", "maxspeed": "60"}
    if place == 4:
        return {"highway": "tertiary", "name": f"{label} Street"}
    return {"name": f"{label}x{part} Lane"}
