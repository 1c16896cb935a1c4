import csv
import json
import zipfile
from datetime import UTC, datetime

import fastexcel
import geopandas
import polars as pl
import pyarrow.parquet as pq
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from waylore import WayloreError, read_trips, write_table
from waylore._io import workbooks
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


@pytest.mark.parametrize("name", ["t.parquet", "t.csv", "t.xlsx", "t.geojson", "t.gpkg"])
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


@pytest.mark.parametrize(("name", "cause"), [("t.ods", "format"), ("t.gpkg", "no places")])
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


@pytest.mark.parametrize("name", ["t.parquet", "t.csv", "t.geojson", "t.gpkg"])
def test_roads_carry_their_credit(tmp_path, name):
    credit = "© OpenStreetMap contributors".encode()
    write_table(LINES.with_columns(segment_id=1), tmp_path / name)
    assert credit in (tmp_path / name).read_bytes()
    write_table(LINES, tmp_path / name)
    assert credit not in (tmp_path / name).read_bytes()


ODD_IDS = ["=1+1", "'=1+1", "@a", "-17", "'-17", "+49 170", "007", "O'Neil", "<r>&</r>", "_x0041_"]


def read_back(path, ids):
    start = datetime(2024, 7, 1, 8, tzinfo=UTC)
    write_table(pl.DataFrame({"trip_id": ids}).with_columns(time=start, lon=10, lat=50.5), path)
    trips = read_trips(path)
    assert set(trips.departure) == {start.timestamp()}
    return sorted(trips.ids)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_ids_and_instants_are_read_back(tmp_path, name):
    assert read_back(tmp_path / name, ODD_IDS) == sorted(ODD_IDS)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.sets(st.text("'=+-@1a\",", min_size=1, max_size=4), min_size=1))
def test_any_guarded_id_is_read_back(tmp_path_factory, ids):
    assert read_back(tmp_path_factory.mktemp("t") / "t.csv", list(ids)) == sorted(ids)


def test_a_workbook_keeps_text_long_ids_and_the_credit(tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "_SHEET_ROWS", 2)
    table = {"=name": ["=A1", "007", None], "segment_id": [2**62 + 1, 5, 6], "n": [1.5, 2, None]}
    write_table(pl.DataFrame(table), tmp_path / "t.xlsx", credit="© someone")
    book = fastexcel.read_excel(tmp_path / "t.xlsx")
    assert book.sheet_names == ["Sheet1", "Sheet2", "Attribution"]
    rows = book.load_sheet(0).to_polars().rows()
    assert rows == [("=A1", str(2**62 + 1), 1.5), ("007", "5", 2)]
    assert b"<f>" not in zipfile.ZipFile(tmp_path / "t.xlsx").read("xl/worksheets/sheet1.xml")


def test_a_shape_too_long_for_a_cell_is_left_out_and_not_cut(tmp_path, caplog):
    line = shapely.LineString([(n / 7, 50) for n in range(3000)])
    write_table(pl.DataFrame({"n": [1], "geometry": [line.wkb]}), tmp_path / "t.xlsx")
    assert fastexcel.read_excel(tmp_path / "t.xlsx").load_sheet(0).to_polars().row(0) == (1, None)
    assert "left empty" in caplog.text


def test_a_header_is_guarded_and_local_times_stay_local(tmp_path):
    table = pl.DataFrame({"=a": [datetime.fromisoformat("2024-01-15 08:00")]})
    table = table.with_columns(b=pl.first().dt.replace_time_zone("Europe/Rome"))
    write_table(table, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == "'=a,b\n2024-01-15T08:00:00,2024-01-15T07:00:00Z\n"


def test_every_type_of_shape_is_listed(tmp_path):
    mixed = LINES.with_columns(pl.col("geometry").fill_null(shapely.Point(1, 2, 3).wkb))
    for parts in ([mixed], [LINES, mixed]):
        write_frames(parts, tmp_path / "t.parquet")
        geo = json.loads(pq.read_metadata(tmp_path / "t.parquet").metadata[b"geo"])
        assert geo["columns"]["geometry"]["geometry_types"] == ["LineString", "Point Z"]


def test_a_geopackage_takes_any_column_names(tmp_path):
    table = LINES.with_columns(fid=pl.lit("x"), geom=1, Name=2, name=3)
    write_table(table, tmp_path / "t.gpkg")
    found = geopandas.read_file(tmp_path / "t.gpkg").iloc[1]
    assert found[["fid", "geom", "Name", "name_"]].to_list() == ["x", 1, 2, 3]


def test_two_ends_are_a_line_and_any_other_place_a_point(tmp_path):
    ends = {"start_lon": [1, None], "start_lat": 2, "end_lon": 3, "end_lat": 4}
    write_table(table := pl.DataFrame(ends), tmp_path / "t.gpkg")
    line = shapely.LineString([(1, 2), (3, 4)])
    assert geopandas.read_file(tmp_path / "t.gpkg").geometry.to_list() == [line, None]
    write_table(table.drop("start_lon"), tmp_path / "t.gpkg")
    assert geopandas.read_file(tmp_path / "t.gpkg").geometry[0] == shapely.Point(3, 4)
