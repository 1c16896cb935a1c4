import numpy as np
import pytest
import shapely

from waylore._core.geometry import LocalProjection
from waylore.city.spatial_index import nearest_roads


@pytest.mark.parametrize("radius_m", [20, 65, 300])
def test_the_grid_finds_what_a_full_scan_finds(helsinki, radius_m):
    network, box, random = helsinki.network, helsinki.box.grown(400), np.random.default_rng(0)
    lon, lat = random.uniform(box.west, box.east, 500), random.uniform(box.south, box.north, 500)
    frame = LocalProjection.around(network.lon, network.lat)
    vertices = np.column_stack(frame.to_metres(network.lon, network.lat))
    roads = shapely.MultiLineString(np.split(vertices, network.vertex_offsets[1:-1]))
    true_m = shapely.distance(shapely.points(*frame.to_metres(lon, lat)), roads)
    found_m = nearest_roads(helsinki, lon, lat, radius_m).distance_m
    assert found_m[true_m < radius_m - 1] == pytest.approx(true_m[true_m < radius_m - 1], abs=0.2)
    assert np.isinf(found_m[true_m > radius_m + 1]).all()
