import io

import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from waylore.drawing import View, raster
from waylore.drawing.canvas import Canvas, Pen, pack_colour
from waylore.drawing.geometry import MapShapes

SIZE = 43
CENTRES = shapely.points(*np.meshgrid(np.arange(SIZE) + 0.5, np.arange(SIZE) + 0.5))
coordinates = st.integers(-3000, 7000).map(lambda hundredths: hundredths / 100)
paths = st.lists(st.tuples(coordinates, coordinates), min_size=3, max_size=7).map(np.array)


def cover(paint):
    canvas = Canvas(View(0.0, 0.0, 1.0, SIZE), "black")
    paint(canvas)
    return np.array(Image.open(io.BytesIO(canvas.encode("png"))))[..., 0] / 255


@given(paths, st.floats(0.5, 12))
def test_a_stroke_covers_what_lies_within_half_its_width(points, width):
    edges = np.hstack([points[:-1], points[1:]])
    away = shapely.distance(CENTRES, shapely.LineString(points))
    drawn = cover(lambda canvas: canvas.stroke(edges, width, Pen("white")))
    np.testing.assert_allclose(drawn, np.clip(width / 2 + 0.5 - away, 0, 1), atol=0.03)


@given(paths)
def test_a_fill_covers_the_pixels_whose_centres_are_inside(points):
    ring = np.vstack([points, points[:1]])
    edges, areas = np.hstack([ring[:-1], ring[1:]]), np.zeros(len(points), np.int64)
    drawn = cover(lambda canvas: canvas.fill(edges, areas, np.array([pack_colour("white")])))
    inside = shapely.contains(shapely.Polygon(ring), CENTRES)
    plain = shapely.distance(CENTRES, shapely.LineString(ring)) > 1e-6
    np.testing.assert_array_equal(drawn[plain], inside[plain])


@given(paths, st.sampled_from([1.0, 10.0, 40.0]))
def test_a_simplified_line_keeps_its_ends_and_strays_under_a_pixel(points, pixel):
    shapes = MapShapes(np.array([0, len(points)]), points, np.zeros((1, 4)))
    edges = raster.project_edges(shapes, np.array([0]), 0.0, 0.0, pixel)[0]
    exact = points * [1, -1] / pixel
    np.testing.assert_allclose([edges[0, :2], edges[-1, 2:]], exact[[0, -1]])
    simple = shapely.multilinestrings(edges.reshape(-1, 2, 2))
    assert shapely.distance(shapely.points(exact), simple).max() < 0.61
