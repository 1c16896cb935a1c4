"""The page at `/`. It holds the map, and asks the server for routes and isochrones."""

import numpy as np

from waylore.city import City
from waylore.report.base_map import BaseMap
from waylore.report.page import render_with_map
from waylore.trips.clock import local_zone

HEADERS = {"content-security-policy": "frame-ancestors 'none'", "referrer-policy": "no-referrer"}
"""The rest of the policy is in the page. Its address may hold the token."""


def page(city: City) -> str:
    """The page's HTML."""
    base = BaseMap.of(city, np.zeros(len(city.pieces)))
    first = city.network.vertex_offsets[base.pieces]
    lon, lat = city.network.lon[first], city.network.lat[first]
    data = {"base": base.data(lon, lat), "profile": city.profile, "zone": local_zone(lon, lat)}
    title = "Routes and travel times"
    return render_with_map("routes.html", city.credit, ["routes_page"], data, title=title)
