import csv
import json

import geopandas
import polars as pl
import pyarrow.parquet as pq
import pytest
import shapely

from waylore import WayloreError, write_table
from waylore._io.tables import check_table_path, write_frames

LINES = pl.DataFrame(
    {"trip_id": ["a", "b"], "geometry": [None, shapely.LineString([(10, 50), (11, 51)]).wkb]}
)


def test_text_that_a_spreadsheet_would_run_stays_text(tmp_path):
    ids = ["=1+1", "@cmd", "-2+3", "-17", "007", "a=b"]
    write_table(pl.DataFrame({"trip_id": ids, "lon": -8.5}), tmp_path / "t.csv")
    rows = list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))[1:]
    assert [row[0] for row in rows] == ["'=1+1", "'@cmd", "'-2+3", "-17", "007", "a=b"]
    assert {row[1] for row in rows} == {"-8.5"}


@pytest.mark.parametrize("name", ["t.parquet", "t.csv", "t.geojson", "t.gpkg"])
def test_an_interruption_between_parts_is_raised_and_leaves_nothing(tmp_path, name):
    def parts():
        yield LINES
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_frames(parts(), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rows", [0, 1])
def test_a_geopackage_without_places_is_written(tmp_path, rows):
    write_table(LINES.head(rows), tmp_path / "t.gpkg")
    assert len(geopandas.read_file(tmp_path / "t.gpkg")) == rows


def test_geoparquet_metadata(tmp_path):
    write_table(LINES, tmp_path / "t.parquet", credit="© someone")
    metadata = pq.read_schema(tmp_path / "t.parquet").metadata
    geo = json.loads(metadata[b"geo"])
    assert geo["version"] == "1.1.0"
    assert geo["columns"]["geometry"] == {"encoding": "WKB", "geometry_types": ["LineString"]}
    assert metadata[b"attribution"].decode() == "© someone"


@pytest.mark.parametrize("name", ["t.geojson", "t.gpkg"])
def test_layers_hold_lines_or_points(tmp_path, name):
    write_table(LINES, tmp_path / name)
    assert geopandas.read_file(tmp_path / name).geometry.to_list()[1].length == 2**0.5
    write_table(pl.DataFrame({"lon": [10.0, None], "lat": [50.0, None]}), tmp_path / name)
    assert geopandas.read_file(tmp_path / name).geometry.to_list() == [shapely.Point(10, 50), None]


@pytest.mark.parametrize(("name", "cause"), [("t.xlsx", "format"), ("t.gpkg", "no places")])
def test_a_format_that_cannot_hold_the_table_is_refused(tmp_path, name, cause):
    with pytest.raises(WayloreError, match=cause):
        write_table(pl.DataFrame({"seconds": [1.0]}), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("source", ["days/monday.csv", "days", "days/*.csv"])
def test_an_input_is_never_written_over(tmp_path, source):
    (tmp_path / "days").mkdir()
    (tmp_path / "days" / "monday.csv").touch()
    with pytest.raises(WayloreError, match="also an input"):
        check_table_path(tmp_path / "days" / "monday.csv", [tmp_path / source])
    assert check_table_path(tmp_path / "new.csv", [tmp_path / source]) == ".csv"


def test_output_is_not_written_into_an_input_folder(tmp_path):
    with pytest.raises(WayloreError, match="would be read as trips"):
        check_table_path(tmp_path / "destinations.csv", [tmp_path])


def test_a_stretch_is_put_where_it_starts(tmp_path):
    write_table(pl.DataFrame({"first_lon": [10.0], "first_lat": [50.0]}), tmp_path / "t.gpkg")
    assert geopandas.read_file(tmp_path / "t.gpkg").geometry[0] == shapely.Point(10, 50)


@pytest.mark.parametrize("name", ["t.parquet", "t.geojson", "t.gpkg"])
def test_roads_carry_their_credit(tmp_path, name):
    credit = "© OpenStreetMap contributors".encode()
    write_table(LINES.with_columns(segment_id=1), tmp_path / name)
    assert credit in (tmp_path / name).read_bytes()
    write_table(LINES, tmp_path / name)
    assert credit not in (tmp_path / name).read_bytes()
