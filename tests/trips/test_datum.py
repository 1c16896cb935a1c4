import numpy as np
import pytest

from waylore.trips.datum import from_wgs84, to_wgs84

# The worked example in the README of the coordtransform package.
POINT = np.array([116.404]), np.array([39.915])


def test_gcj02_agrees_with_a_published_example():
    found = np.ravel(from_wgs84(*POINT, "gcj02"))
    assert found == pytest.approx([116.41024449916938, 39.91640428150164], abs=1e-8)


def test_bd09_agrees_with_a_published_example():
    found = np.ravel(from_wgs84(*to_wgs84(*POINT, "gcj02"), "bd09"))
    assert found == pytest.approx([116.41036949371029, 39.92133699351021], abs=1e-7)
