"""OSRM's services on a small map, with no server."""

from urllib.parse import urlencode

import numpy as np
import orjson

import waylore as wl
from tests.maps import ORIGIN, degrees
from waylore.serve.osrm import Services

NOON = "2026-03-02T12:00"


class Town:
    """Takes points in metres east and north, and gives replies as a client reads them."""

    def __init__(self, town, folder, limits=None):
        self.map = town
        self.planner = wl.Planner(town.write(folder / "town.osm.pbf"))
        self.services = Services(self.planner, limits)

    def ask(self, service, *points, **options):
        path = f"/{service}/v1/driving/{coordinates(np.transpose(degrees(*np.transpose(points))))}"
        if service != "nearest":
            options.setdefault("departure", NOON)
        query = urlencode({name: value for name, value in options.items() if value is not None})
        status, content = self.services.answer(path, query)
        assert status == (200 if content["code"] == "Ok" else 400)
        return orjson.loads(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY))

    def route(self, *points, **options):
        options = {"geometries": "geojson", "overview": "full"} | options
        return self.ask("route", *points, **options)["routes"][0]


def coordinates(points):
    return ";".join(f"{lon:.7f},{lat:.7f}" for lon, lat in points)


def metres(lon_lat):
    """A point or a line, to the metre."""
    return np.rint(ORIGIN.to_metres(*np.transpose(lon_lat))).T.astype(int).tolist()


def line_of(route):
    return metres(route["geometry"]["coordinates"])
