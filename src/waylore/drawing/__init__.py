"""Pictures of trips on their map, drawn from the extract with no browser and no tile server.

trip = Line(lon, lat)
near = nearby(city, trip, theta_m=50)
jpeg = draw(city, View.around(lon, lat), [trip], end_marks(trip), pois=near.pois)
"""

from waylore.drawing.geometry import Line, Mark, View, end_marks, segment_marks
from waylore.drawing.picture import LEGEND, draw
from waylore.drawing.proximity import Nearby, nearby
from waylore.drawing.road_marks import is_unmapped

__all__ = [
    "LEGEND",
    "Line",
    "Mark",
    "Nearby",
    "View",
    "draw",
    "end_marks",
    "is_unmapped",
    "nearby",
    "segment_marks",
]
