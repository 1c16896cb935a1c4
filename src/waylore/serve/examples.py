"""Requests that work on this map: for the OpenAPI page, and to warm up what they use."""

from typing import Any

import numpy as np

from waylore._core.arrays import Floats
from waylore._core.geometry import distance_m
from waylore.city.routes import route_points
from waylore.serve.catalog import Snapshot
from waylore.tasks.travel_time import TASK
from waylore.workflows.planner import Planner

DEPARTURE = "2026-03-02T08:30"
_FIXES, _TRIES = 12, 8
_LENGTH_M, _SPEED_MPS = 1_000.0, 6.0


def example_line(planner: Planner) -> Floats:
    """Points along a short route near the middle of the map, or of the model's part of it."""
    network, area = planner.city.network, planner.model.pipeline.coverage
    inside = slice(None) if area is None else area.holds(network.lon, network.lat)
    points = np.column_stack([network.lon[inside], network.lat[inside]])
    points = points[:: len(points) // 20_000 + 1]
    away_m = distance_m(*points.T, *np.median(points, axis=0))
    starts, ends = (points[np.abs(away_m - at_m).argsort()[:_TRIES]] for at_m in (0, _LENGTH_M))
    line = points[[0, -1]]
    for pair in zip(starts, ends, strict=True):
        if len(found := route_points(planner.city, planner.route(pair).legs)[0]):
            line = found
            break
    along_m = np.append(0, distance_m(*line[:-1].T, *line[1:].T).cumsum())
    steps_m = np.linspace(0, along_m[-1], _FIXES)
    return np.column_stack([np.interp(steps_m, along_m, axis) for axis in line.T]).round(6)


def example_bodies(snapshot: Snapshot, line: Floats) -> dict[str, dict[str, Any]]:
    """For each task, bodies of `/v1/predict` by their titles."""
    places = [{"lon": lon, "lat": lat} for lon, lat in line.tolist()]
    step_s = int(distance_m(*line[:-1].T, *line[1:].T).max() / _SPEED_MPS) + 1
    times = np.datetime64(DEPARTURE, "s") + step_s * np.arange(len(line))
    fixes = [place | {"time": str(time)} for place, time in zip(places, times, strict=True)]
    middle = len(line) // 2
    recorded = {"A recorded trip": {"trips": [{"trip_id": "a", "points": fixes}]}}
    stops = [places[0], places[middle] | {"wait_s": 120}, places[-1]]
    journeys = {
        "Two places": {"trips": [{"departure": DEPARTURE, "points": [places[0], places[-1]]}]},
        "A round of stops": {"trips": [{"departure": DEPARTURE, "points": stops}], "legs": True},
        "A trip under way": {"trips": [{"points": fixes[:middle], "destination": places[-1]}]},
    }
    return dict.fromkeys(snapshot.models, recorded) | {TASK.name: journeys | recorded}
