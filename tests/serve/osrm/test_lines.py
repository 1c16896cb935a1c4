import numpy as np
import shapely

from waylore.serve.osrm.lines import overview_points


def test_a_simplified_line_is_shapelys_and_keeps_the_ends_of_its_legs():
    points = np.random.default_rng(0).normal(2e-4, 1e-4, (400, 2)).cumsum(axis=0)
    points[0, 1], points[150] = 0, points[149]  # on the equator, so both degrees are as long
    pixel = (np.ptp(points, axis=0) / (1024, 640)).max()
    first, second = (
        shapely.get_coordinates(
            shapely.simplify(shapely.linestrings(leg), pixel, preserve_topology=False)
        )
        for leg in np.split(points, [150])
    )
    found = overview_points(points, np.array([0, 150, 400]), True)
    assert 10 < len(found) < 200
    assert np.array_equal(found, np.vstack([first, second[1:]]))
