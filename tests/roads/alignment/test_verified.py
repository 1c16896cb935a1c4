import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from tests import maps
from tests.roads.alignment.towns import write_lines
from waylore.city import read_city
from waylore.errors import InputError
from waylore.roads.alignment.taxonomy import read_taxonomy
from waylore.roads.alignment.verified import conflate, read_verified

FHWA = read_taxonomy("fhwa")
MAIN, LANE = [(-50, 0), (450, 0)], [(0, 200), (400, 200)]


@pytest.fixture(scope="module")
def city(tmp_path_factory):
    town = maps.Map()
    town.road([(0, -9), (400, -9)], name="eastbound", highway="primary", oneway="yes")
    town.road([(400, 4), (0, 4)], name="westbound", highway="primary", oneway="yes")
    town.road([(0, -17), (400, -17)], name="frontage")
    town.road([(200, -8), (200, 3)], name="crossing")
    town.road(LANE, name="lane")
    town.road([(400, 200), (415, 200)], name="beyond")
    return read_city(town.write(tmp_path_factory.mktemp("map") / "map.osm.pbf"))


def joined(city, path, column="kind", taxonomy=FHWA):
    taxonomy, labels = read_verified(city, taxonomy, path, column)
    named = zip(city.pieces["name"], labels, strict=True)
    return {name: taxonomy[label].label for name, label in named if label >= 0}


@pytest.mark.parametrize(("name", "crs"), [("a.gpkg", 25832), ("a.parquet", 3857), ("a.shp", 4326)])
def test_a_centre_line_labels_both_carriageways_and_nothing_beside(city, tmp_path, name, crs):
    halves = shapely.MultiLineString([[(0, 200), (180, 200)], [(400, 200), (180, 200)]])
    path = write_lines(tmp_path / name, [MAIN, halves], crs, KIND=["MINOR_ARTERIAL ", "local"])
    both = dict.fromkeys(["eastbound", "westbound"], "Minor Arterial")
    assert joined(city, path) == joined(city, path, None) == both | {"lane": "Local"}


@pytest.mark.parametrize("blank", [None, " ", "N/A", "<Null>"])
def test_a_blank_line_keeps_its_street_from_a_neighbours_label(city, tmp_path, blank):
    lines = [MAIN, LANE, [(0, 210), (400, 210)]]
    path = write_lines(tmp_path / "a.gpkg", lines, kind=["Interstate", blank, "Local"])
    assert "lane" not in joined(city, path)


def test_a_piece_takes_the_label_of_most_of_its_length(city, tmp_path):
    lines = [[(0, 200), (150, 200)], [(150, 200), (400, 200)], [(0, 0), (150, 0)]]
    path = write_lines(tmp_path / "a.gpkg", lines, kind=[7.0, 5.0, 1.0])
    assert joined(city, path) == {"lane": "Major Collector"}


@given(st.floats(-18, 18), st.booleans(), st.integers(2, 90))
def test_offset_sense_and_vertices_do_not_matter(city, offset_m, backwards, vertices):
    east = np.linspace(0, 400, vertices)[:: -1 if backwards else 1]
    line = shapely.linestrings(*maps.degrees(east, np.full(vertices, 200 + offset_m)))
    found = conflate(city, np.array([line]), np.array([3]))
    assert city.pieces["name"].filter(found == 3).to_list() == ["lane"]


def test_one_collector_stands_for_both(city, tmp_path, caplog):
    path = write_lines(tmp_path / "a.gpkg", [MAIN, LANE], kind=["Interstate", "collector"])
    taxonomy, _ = read_verified(city, FHWA, path, "kind")
    assert [term.label for term in taxonomy[3:]] == ["Minor Arterial", "Collector", "Local"]
    assert joined(city, path)["lane"] == "Collector"
    path = write_lines(tmp_path / "b.gpkg", [MAIN, LANE], kind=["Major Collector", "Collector"])
    assert set(joined(city, path).values()) == {"Major Collector"}
    assert "only Collector are left out" in caplog.text


@pytest.mark.parametrize(
    "value",
    [
        "Urban Principal Arterial",
        "3 - Principal Arterial - Other",
        "Principal Arterial-Other",
        "02: RURAL \u2013 Principal Arterial \u2013 Other",
    ],
)
def test_the_fhwas_classes_as_agencies_spell_them(city, tmp_path, value):
    path = write_lines(tmp_path / "a.gpkg", [LANE], kind=[value], lanes=[2])
    assert joined(city, path, None) == {"lane": "Principal Arterial"}


def test_a_class_may_be_named_like_a_blank(city, tmp_path):
    path = write_lines(tmp_path / "a.gpkg", [LANE], kind=[0])
    assert joined(city, path, taxonomy=read_taxonomy(["0", "1"])) == {"lane": "0"}


@pytest.mark.parametrize(
    ("line", "value", "column", "message"),
    [
        (LANE, "MINART", "kind", "holds 'MINART', not among the classes"),
        (LANE, "Local", "class", "no column 'class'; it has .*'kind'"),
        (LANE, "MINART", None, "Say with `label_column=`"),
        (LANE, None, "kind", "holds no labels"),
        ([(9000, 0), (9400, 0)], "Local", "kind", "No labelled line .* cover lon 10.12"),
        ([(100, 100), (300, 100)], "Local", "kind", "No labelled line"),
    ],
)
def test_mistakes_are_named(city, tmp_path, line, value, column, message):
    with pytest.raises(InputError, match=message):
        joined(city, write_lines(tmp_path / "a.gpkg", [line], kind=[value]), column)


def test_a_column_needs_a_layer(city, tmp_path):
    with pytest.raises(InputError, match="give that layer too"):
        joined(city, None)
    with pytest.raises(InputError, match="not a file of lines"):
        joined(city, tmp_path / "missing.gpkg")


def test_the_line_to_a_stray_vertex_labels_nothing(city, tmp_path):
    path = write_lines(tmp_path / "a.gpkg", [LANE, [(0, 0), (900_000, 0)]], kind=[7, 1])
    assert joined(city, path) == {"lane": "Local"}
