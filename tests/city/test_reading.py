import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import maps
from waylore._core.geometry import Box
from waylore._io.files import file_digest
from waylore.city import check_overlap, read_city, reading
from waylore.errors import InputError
from waylore.routing.router import build_router, fastest_routes
from waylore.workflows.demo.simulator import HELSINKI


@pytest.fixture
def town():
    town = maps.grid(4, 4, one_way=True, signals=True, pois=True)
    town.restriction(1, (0, 0), 5, restriction="no_right_turn")
    return town


@pytest.fixture(params=[0, 1 << 30], ids=["large", "small"])
def _either_size(request, monkeypatch, tmp_path):
    monkeypatch.setattr(reading, "WHOLE_BELOW_BYTES", request.param)
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("name", ["a.osm", "a.osm.gz", "a.osm.bz2"])
def test_xml_gives_the_same_city(tmp_path, read, town, name):
    path = town.write(tmp_path / name)
    city = read_city(path.rename(tmp_path / f"My Map (1){path.suffix.upper()}"))
    maps.assert_same_city(city, read(town))


def test_order_and_repeats_in_the_file_do_not_matter(tmp_path, read, town):
    elements = list(town.elements()) * 2
    np.random.default_rng(0).shuffle(elements)
    city = read_city(maps.write_elements(tmp_path / "merged.osm.pbf", elements))
    maps.assert_same_city(city, read(town))


def test_an_editors_negative_ids(tmp_path, town):
    path = maps.write_elements(tmp_path / "drawn.osm", town.elements(sign=-1))
    city = read_city(path)
    assert (len(city), len(city.pois), len(city.network.banned_turns)) == (48, 9, 1)
    assert city.way_ids.max() < 0 < city.network.segment_id.min()
    assert city.fingerprint == file_digest(path)


def described(city):
    """Each piece's id and everything about it, in order."""
    network, columns = city.network, ("length_m", "access", "signals", "speed_mps")
    vertices = np.split(network.lon + network.lat + network.along_m, network.vertex_offsets[1:-1])
    segments = np.column_stack([getattr(network, name) for name in columns]).reshape(
        len(vertices), -1
    )
    rows = zip(map(tuple, vertices), map(tuple, segments), city.pieces.rows(), strict=True)
    return dict(zip(network.segment_id[::2].tolist(), rows, strict=True))


kilometres = st.integers(-8, 8).map(lambda step: 3_000 * step)
random_ways = st.lists(
    st.tuples(
        st.lists(
            st.tuples(kilometres, st.sampled_from([0, 9_000, 18_000])), min_size=2, max_size=6
        ),
        st.sampled_from(["residential", "motorway", "footway"]),
    ),
    max_size=12,
)


@settings(max_examples=25)
@given(random_ways, kilometres)
def test_a_crop_changes_neither_ids_nor_pieces_nor_their_order(tmp_path_factory, ways, west_m):
    town, folder = maps.Map(), tmp_path_factory.mktemp("crop")
    town.road([(x, 0) for x in range(-24_000, 24_001, 1_000)])
    for points, highway in ways:
        town.road(points, highway=highway)
    path = town.write(folder / "tangle.osm.pbf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "WHOLE_BELOW_BYTES", 0)
        patch.setenv("WAYLORE_CACHE", str(folder))
        part = described(read_city(path, around=Box.of(*maps.degrees([west_m], [0]))))
        whole = described(read_city(path))
    assert list(part.items()) == [item for item in whole.items() if item[0] in part]


@pytest.mark.parametrize("profile", ["car", "foot"])
def test_a_real_crop_is_the_same_read_directly_or_cut_from_the_whole(
    monkeypatch, tmp_path, profile
):
    box = Box(24.94, 60.165, 24.941, 60.166)
    cut_out = read_city(HELSINKI, around=box, profile=profile)
    assert 0 < len(cut_out) < len(read_city(HELSINKI, profile=profile))
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path))
    monkeypatch.setattr(reading, "WHOLE_BELOW_BYTES", 0)
    maps.assert_same_city(read_city(HELSINKI, around=box, profile=profile), cut_out)


@pytest.mark.usefixtures("_either_size")
def test_around_keeps_the_trips_surroundings_and_whole_outlines(read):
    town = maps.grid(41, 3, 1_000, pois=True)
    corners = [(0, 0), (0, 30_000), (30_000, 30_000), (30_000, 20_000), (0, 0)]
    sides = [("w", town.way(corners[i : i + 2]), "outer") for i in range(4)]
    town.relation(sides, type="multipolygon", landuse="forest")
    city = read(town, around=maps.trips_through([(0, 0), (500, 0), (-9_000, 0)]))
    assert 2_000 < maps.ORIGIN.to_metres(city.box.east, 50)[0] < 6_000
    assert 2 <= len(city.pois) <= 10
    assert city.land["kind"].to_list() == ["forest"]
    assert set(city.network.source) == set(range(city.network.source.max() + 1))


@pytest.mark.usefixtures("_either_size")
def test_a_two_point_plan_can_be_routed_round_a_bay(read):
    town = maps.Map()
    shore = [(x, 15_000 - abs(x - 20_000) * 3 // 4) for x in range(0, 40_001, 1_000)]
    for step in range(40):
        town.road(shore[step : step + 2])
    plan = maps.trips_through([shore[0], shore[-1]], step_s=None)
    ends = [(plan.lon[[fix]], plan.lat[[fix]]) for fix in (0, 1)]
    route = fastest_routes(build_router(read(town, around=plan)), *ends)
    assert route.length_m[0] == pytest.approx(50_000, rel=0.01)


def test_a_straight_road_with_no_vertex_near_the_trips_is_kept(read):
    town = maps.Map()
    town.road([(-30_000, 0), (30_000, 0)])
    assert len(read(town, around=maps.trips_through([(0, 0), (99, 0)]))) == 2


@pytest.mark.usefixtures("_either_size")
def test_trips_elsewhere_are_refused_with_both_boxes(read, town):
    far = maps.trips_through([(90_000, 0), (90_100, 0)])
    boxes = r"(?s)trips: lon 11\.2592.*map: +lon 10\.0000 to 10\.0042.*Use a map"
    with pytest.raises(InputError, match=boxes):
        read(town, around=far)
    with pytest.raises(InputError, match=boxes):
        check_overlap(far, read(town))
    check_overlap(maps.trips_through([(90_000, 0), (100, 0)]), read(town))
    with pytest.raises(InputError, match="no roads in the box"):
        read(town, around=(0, 0, 1, 1))


@pytest.mark.usefixtures("_either_size")
def test_swapped_axes_are_named(read, town):
    trips = maps.trips_through([(0, 0), (100, 0)])
    trips.lon[:], trips.lat[:] = trips.lat.copy(), trips.lon.copy()
    with pytest.raises(InputError, match="longitude and latitude swapped"):
        read(town, around=trips)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("a.osm.pbf", lambda data: data[:-20], "cut short"),
        ("a.osm.pbf", lambda data: data[:-20] + bytes(20), "does not decompress"),
        ("a.osm.pbf", lambda _: b"", "it is empty"),
        ("a.osm.pbf", lambda _: b"<html>404</html>", "not in the PBF format"),
        ("a.osm", lambda data: data[:-20], "XML parsing error"),
        ("a.osm", lambda data: data.replace(b'lat="50', b'lat="x'), "Cannot read"),
        ("a.osm.gz", lambda data: data[:-40], "Cannot read"),
        ("a.osm.bz2", lambda data: data[:-40], "Cannot read"),
    ],
)
def test_a_damaged_extract_gets_a_message(tmp_path, town, name, damage, cause):
    path = town.write(tmp_path / name)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=cause):
        read_city(path)


def test_bad_arguments_are_refused(tmp_path, read, town):
    paths = maps.Map()
    paths.road([(0, 0), (99, 0)], highway="footway")
    (tmp_path / "map.png").touch()
    for mistake, cause in [
        (lambda: read_city(tmp_path / "absent.osm.pbf"), "does not exist"),
        (lambda: read_city(tmp_path), "is a folder"),
        (lambda: read_city(tmp_path / "map.png"), "must end in"),
        (lambda: read(paths), "no roads for the car profile"),
        (lambda: read(maps.Map()), "no roads for the car profile"),
        (lambda: read(town, profile="boat"), "car, bus, bike or foot"),
        (lambda: read(town, around=(11, 49, 10, 51)), "west, south, east and north"),
    ]:
        with pytest.raises(InputError, match=cause):
            mistake()


def test_a_cached_map_needs_no_heavy_library(tmp_path, town):
    path = town.write(tmp_path / "town.osm.pbf")
    read_city(path)
    script = (
        "import sys; from waylore.city import read_city; read_city(sys.argv[1]);"
        "print(*{'numba', 'osmium', 'shapely', 'pyogrio', 'pyproj'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == ""
