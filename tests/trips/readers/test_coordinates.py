import numpy as np
import polars as pl
import pyproj
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.trips.samples import assert_accounted, assert_same, drive
from waylore.errors import InputError
from waylore.trips import read_trips
from waylore.trips.readers.coordinates import from_wgs84, to_wgs84


@pytest.mark.parametrize(
    "text",
    [
        "lon,lat\n8.61W,41.1N",
        "lon,lat\nW 8.61°,n41.1",
        "lon,lat\n\u22128.61,+41.1",
        "lon,lat\n8°36'36\"W,41°06'00\"N",
        "lon,lat\n-8 36 36,41° 6.0'",
        "lat,N/S,lon,E/W\n41.1,N,8.61,W",
        "lat,a,lon,b\n41.1,North,8.61,West",
        "lat,a,lon,b\n4106.0000,N,00836.6000,W",
        "lat,lon,heading\n41.1,-8.61,E",
        "latitudeE7,longitudeE7\n411000000,-86100000",
        "x,y,lat,lon\n1,2,41.1,-8.61",
        "WKT,name\nPOINT (-8.61 41.1),a",
        "geometry\nPOINT (-8.61 41.1)",
    ],
)
def test_one_position_in_many_spellings(save, text):
    trips = read_trips(save(text))
    assert (trips.lon[0], trips.lat[0]) == pytest.approx((-8.61, 41.1), abs=1e-9)


def test_rows_without_a_position_are_counted_by_reason():
    lon, lat = [-8.61, None, 0.0, -8.61, -8.61], [41.1, 41.1, 0.0, 400.0, 41.101]
    trips = read_trips(drive().with_columns(lon=pl.Series(lon), lat=pl.Series(lat)))
    reasons = ["no readable position", "position at (0, 0)", "position out of range"]
    assert trips.reading.dropped == dict.fromkeys(reasons, 1)
    assert_accounted(trips)


def test_projected_coordinates_need_their_system():
    clean = drive()
    to_utm = pyproj.Transformer.from_crs(4326, 32629, always_xy=True)
    x, y = to_utm.transform(clean["lon"].to_numpy(), clean["lat"].to_numpy())
    projected = clean.select("time", easting=x, northing=y)
    assert_same(read_trips(projected, crs="EPSG:32629"), read_trips(clean))
    for crs in (None, "EPSG:4326", "Portugal's own"):
        with pytest.raises(InputError, match="`crs=`"):
            read_trips(projected, crs=crs)


def test_swapped_axes_are_named():
    with pytest.raises(InputError, match="swapped"):
        read_trips(pl.DataFrame({"lon": [37.7], "lat": [-122.4]}))


@given(st.floats(75, 134), st.floats(18, 53), st.sampled_from(["gcj02", "bd09"]))
def test_datums_invert(lon, lat, datum):
    true = np.array([[lon], [lat]])
    np.testing.assert_allclose(to_wgs84(*from_wgs84(*true, datum), datum), true, 0, 1e-7)


def test_gcj02_is_shifted_in_china_only():
    frame = pl.DataFrame({"lon": [116.410244, -8.61], "lat": [39.916404, 41.1]})
    trips = read_trips(frame, datum="GCJ-02")
    np.testing.assert_allclose([trips.lon, trips.lat], [[116.404, -8.61], [39.915, 41.1]], 0, 1e-6)
    with pytest.raises(InputError, match="`datum=`"):
        read_trips(frame, datum="ed50")


# The worked example in the README of the coordtransform package.
POINT = np.array([116.404]), np.array([39.915])


def test_gcj02_agrees_with_a_published_example():
    found = np.ravel(from_wgs84(*POINT, "gcj02"))
    assert found == pytest.approx([116.41024449916938, 39.91640428150164], abs=1e-8)


def test_bd09_agrees_with_a_published_example():
    found = np.ravel(from_wgs84(*to_wgs84(*POINT, "gcj02"), "bd09"))
    assert found == pytest.approx([116.41036949371029, 39.92133699351021], abs=1e-7)
