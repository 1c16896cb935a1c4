import numpy as np
import pytest

from tests.drives import read_town
from tests.maps import degrees, grid
from waylore.engines.common.state import KnownSegments
from waylore.engines.common.trip_statistics import ObservedTimes, SegmentTimes
from waylore.mobility.undriven import DrivenTotals, predicted_speeds_mps


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    """A grid mapped at 30 km/h, and one road far to the north."""
    roads = grid(21, 6, 200)
    roads.road([(0, 9000), (100, 9000)], name="Far Lane")
    return read_town(tmp_path_factory.mktemp("town"), roads)


def named(town, name):
    return np.repeat(town.pieces["name"].eq_missing(name).to_numpy(), 2)


def east_m(town):
    return (
        1000
        * (town.network.lon[town.end_vertices[0]] - degrees(0, 0)[0])
        / (degrees(1000, 0)[0] - degrees(0, 0)[0])
    )


def slow_in_the_west(town):
    """Ten passes of all but Street 2 and Far Lane: at 3 m/s in the west, and 7 in the east."""
    segment = np.flatnonzero(~named(town, "Street 2") & ~named(town, "Far Lane"))
    metres = 10 * town.network.length_m[segment]
    return DrivenTotals(segment, metres, metres / np.where(east_m(town) < 2000, 3, 7)[segment])


def test_an_undriven_street_gets_the_speed_of_its_district(town):
    mps, street = predicted_speeds_mps(town, slow_in_the_west(town)), named(town, "Street 2")
    assert mps[street & (east_m(town) < 1300)].mean() == pytest.approx(3, rel=0.15)
    assert mps[street & (east_m(town) > 2700)].mean() == pytest.approx(7, rel=0.15)
    assert np.isnan(mps[named(town, "Far Lane")]).all()


def test_a_prediction_never_exceeds_the_maps_speed(town):
    driven = slow_in_the_west(town)
    mps = predicted_speeds_mps(town, driven._replace(seconds=driven.metres / 30))
    assert np.nanmax(mps) == np.nanmin(mps) == pytest.approx(30 / 3.6)


def test_nothing_is_predicted_from_no_time(town):
    driven = slow_in_the_west(town)
    assert np.isnan(predicted_speeds_mps(town, driven._replace(seconds=0 * driven.seconds))).all()


def test_a_models_segment_times_keep_the_predictions_for_its_router(town):
    segment, metres, seconds = slow_in_the_west(town)
    observed = ObservedTimes(segment, metres / town.network.speed_mps[segment], seconds)
    by_class = SegmentTimes.learn(town, KnownSegments.among(town, segment), observed)
    stored = SegmentTimes.from_arrays(by_class.with_undriven(town, observed).arrays())
    street, pace = named(town, "Street 2"), stored.pace(town)
    expected = predicted_speeds_mps(town, slow_in_the_west(town))
    np.testing.assert_allclose(1 / pace[street], expected[street], rtol=1e-4)
    np.testing.assert_array_equal(pace[~street], by_class.pace(town)[~street])
