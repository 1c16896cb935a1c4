import geopandas
import numpy as np
import pytest
import shapely

from tests import maps
from waylore.city import ROAD_CLASSES, Access, read_city
from waylore.errors import InputError

MAIN, SIDE = [(0, 0), (100, 0), (300, 0)], [(100, 0), (100, 50)]


def layer(*shapes, **columns):
    shapes = [shapely.LineString(shape) if isinstance(shape, list) else shape for shape in shapes]
    shapes = shapely.transform(shapes, maps.degrees, interleaved=False)
    return geopandas.GeoDataFrame(columns, geometry=list(shapes), crs=4326)


def saved(frame, path, **options):
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_file(path, **options)
    return path


def test_only_openstreetmap_data_is_credited_to_it(tmp_path):
    own = saved(layer(MAIN, name=["Ours"]), tmp_path / "own.gpkg")
    export = saved(layer(MAIN, osm_id=["7"]), tmp_path / "export.gpkg")
    pois = saved(layer(shapely.Point(0, 0), amenity=["cafe"]), tmp_path / "pois.gpkg")
    extract = maps.write_grid(tmp_path / "town.osm.pbf")
    for _ in ("prepared", "cached"):
        assert [read_city(path).from_osm for path in (own, export, extract)] == [False, True, True]
        assert read_city(own, pois=pois).from_osm


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson", "a.shp", "a.shp.zip", "a.parquet"])
@pytest.mark.parametrize("crs", [4326, 25832])
def test_every_format_and_system_gives_the_same_roads(tmp_path, name, crs):
    columns = {
        "CLASS": ["Primary", "alley"],
        "Name": ["Große Straße", " "],
        "One_Way": [True, False],
    }
    frame = layer(
        MAIN, SIDE, None, **{k: [*v, v[1]] for k, v in columns.items()}, Speed=[60.0, 0, 0]
    )
    city = read_city(saved(frame.to_crs(crs), tmp_path / name))
    network, order = city.network, np.argsort(city.network.length_m[::2])
    assert network.length_m[::2][order] == pytest.approx([50, 100, 200], abs=0.05)
    assert network.source.max() + 1 == 4
    assert city.pieces[order].select("highway", "name", "maxspeed_kmh", "oneway").rows() == [
        ("alley", None, None, False),
        *[("Primary", "Große Straße", 60, True)] * 2,
    ]
    assert [ROAD_CLASSES[c] for c in network.road_class[2 * order]] == [
        "unknown",
        "primary",
        "primary",
    ]
    assert network.access[2 * order + 1].tolist() == [Access.OPEN, *[Access.WRONG_WAY] * 2]


def test_ids_survive_reordering_and_distant_edits(tmp_path):
    first = read_city(saved(layer(MAIN, SIDE), tmp_path / "a.gpkg"))
    later = read_city(saved(layer([(900, 0), (990, 0)], SIDE, MAIN), tmp_path / "b.gpkg"))
    assert set(first.network.segment_id) < set(later.network.segment_id)


def test_own_ids_and_multipart_lines(tmp_path):
    frame = layer(shapely.MultiLineString([MAIN, SIDE]), osm_id=[413674006.0], speed_mph=[30])
    city = read_city(saved(frame, tmp_path / "a.gpkg"))
    assert city.pieces["way_id"].to_list() == [413674006] * 3
    assert city.pieces["maxspeed_kmh"][0] == pytest.approx(48.28, abs=0.01)
    assert len(set(city.network.segment_id)) == 6


def test_a_column_of_placeholder_ids_does_not_make_one_way_of_all_lines(tmp_path):
    blank = read_city(saved(layer(MAIN, SIDE, Id=[0, 0]), tmp_path / "a.gpkg"))
    plain = read_city(saved(layer(MAIN, SIDE), tmp_path / "b.gpkg"))
    assert blank.pieces["way_id"].equals(plain.pieces["way_id"])
    assert blank.pieces["way_id"].n_unique() == 2


def test_a_street_saved_once_for_each_direction_is_one_piece(tmp_path):
    city = read_city(saved(layer(MAIN, MAIN[::-1], oneway=["yes", "yes"]), tmp_path / "a.gpkg"))
    assert city.network.access.tolist() == [Access.OPEN] * 2


@pytest.mark.parametrize(
    ("values", "access"),
    [
        (["B", "F", "T"], [[0, 0], [0, 2], [2, 0]]),
        (["F", "F", "T"], [[0, 0], [0, 0], [0, 2]]),
        ([None, "FT", "TF"], [[0, 0], [0, 2], [2, 0]]),
        ([0.0, 1.0, -1.0], [[0, 0], [0, 2], [2, 0]]),
    ],
)
def test_ways_of_writing_one_way(tmp_path, values, access):
    frame = layer(*([(0, y), (99, y)] for y in range(3)), oneway=values, id=range(3))
    city = read_city(saved(frame, tmp_path / "a.shp"))
    order = np.argsort(city.pieces["way_id"].to_numpy())
    assert city.network.access.reshape(-1, 2)[order].tolist() == access


def test_an_edit_to_a_shapefiles_table_is_noticed(tmp_path):
    for name in ("Old", "New"):
        city = read_city(saved(layer(MAIN, name=[name]), tmp_path / "a.shp"))
        assert city.pieces["name"].to_list() == [name]


def test_pois_from_a_layer_of_the_same_file_or_beside_an_extract(tmp_path):
    path = saved(layer(MAIN), tmp_path / "a.gpkg", layer="roads")
    columns = {"NAME": ["Inn", None], "type": ["hotel", None], "address": ["Rua A", None]}
    points = layer(shapely.Point(5, 5), shapely.Point(9, 9), **columns, housenumber=["07", "1"])
    saved(points.to_crs(3857), path, layer="places")
    pois = read_city(path, pois=path).pois
    rows = pois.select("name", "category", "address").rows()
    assert rows == [("Inn", "hotel", "Rua A 07"), (None, "place", None)]
    assert maps.ORIGIN.to_metres(*pois.row(0)[:2]) == pytest.approx((5, 5), abs=0.01)
    extract = maps.write_grid(tmp_path / "a.osm.pbf", 2, 2, pois=True)
    assert [len(read_city(extract, pois=more).pois) for more in (None, path)] == [1, 3]


def test_bad_layers_are_refused(tmp_path):
    projected = saved(layer(MAIN).to_crs(25832), tmp_path / "projected.shp")
    projected.with_suffix(".prj").unlink()
    for name in ("roads", "rivers"):
        saved(layer(MAIN), tmp_path / "two.gpkg", layer=name)
    for name in ("junk.gpkg", "junk.parquet"):
        (tmp_path / name).write_text("junk")
    for path, cause in [
        (projected, r"not degrees.*\.prj"),
        (tmp_path / "two.gpkg", r"several layers of lines \(roads, rivers\)"),
        (tmp_path / "junk.gpkg", "Cannot read"),
        (tmp_path / "junk.parquet", "Cannot read"),
        (saved(layer(shapely.Point(0, 0)), tmp_path / "points.geojson"), "holds no lines"),
        (saved(layer(MAIN, oneway=["north"]), tmp_path / "odd.gpkg"), "'oneway'.*'north'"),
        (saved(layer(MAIN, highway=["footway"]), tmp_path / "paths.gpkg"), "no roads for the car"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_city(path)
