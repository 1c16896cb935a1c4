"""The pages of the `roads` commands."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests.chat_server import ChatServer
from tests.report.reader import MARKUP, page_data
from tests.roads.alignment import towns
from tests.roads.ranked_town import ranked_town, zoned_town
from waylore.cli import main
from waylore.roads.graph import segment_table


@pytest.fixture(scope="module")
def town_file(tmp_path_factory):
    return ranked_town(17).write(tmp_path_factory.mktemp("ranked") / "town.osm.pbf")


@pytest.fixture
def roads(town_file, tmp_path, monkeypatch, capsys):
    def run(line, code=0):
        with pytest.raises(SystemExit) as stopped:
            main(["roads", *line.replace("MAP", str(town_file)).split()])
        printed = capsys.readouterr()
        assert stopped.value.code == code, printed.err
        return printed

    monkeypatch.chdir(tmp_path)
    return run


def test_classes_with_a_suspect_tag(read, roads, town_file, tmp_path):
    roads("classify MAP -o out.parquet --report page.html")
    assert len(read(tmp_path / "page.html").tour()) >= 3

    city, table = wl.read_city(town_file), pl.read_parquet("out.parquet")
    way, piece = table.filter(tagged_class="local")["way_id"][0], pl.col("way_id")
    long_id = 9_007_199_254_740_993_123
    renamed = {"name": pl.lit(MARKUP), "way_id": piece.replace(way, long_id)}
    table = table.with_columns(
        renamed["way_id"],
        suspect=piece == way,
        suggested_class=pl.when(piece == way).then(pl.lit("primary")),
        suggested_highway=pl.when(piece == way).then(pl.lit("primary_link")),
    )
    wl.report_roads(table, replace(city, pieces=city.pieces.with_columns(**renamed)), "page.html")
    reader = read(tmp_path / "page.html", width=360)
    assert f"Way {long_id} is tagged residential, and looks primary_link" in reader.text(
        ".findings"
    )
    card = reader.tour()["Suspect tags"]
    assert f"{MARKUP}\nWay\n{long_id}" in card
    assert "Tag\nresidential\nSuggested tag\nprimary_link" in card
    assert reader.page.locator(f"td a[href='https://www.openstreetmap.org/way/{way}']").count()
    reader = read(tmp_path / "page.html", width=360, link="#view=suspect-tags")
    for aside_px in (-5, 0, 5):
        reader.click_dot(aside_px)
        assert f"Way\n{long_id}" in reader.text("#card")
        assert reader.page.locator(f"#card a[href$='.org/way/{long_id}']").count()
        reader.page.go_back()
    cells = reader.page.locator("table", has_text="Tags against").locator("td").all_inner_texts()
    assert sum(map(int, cells)) == len(table) // 2


def test_a_filled_tag(read, roads, tmp_path):
    town = zoned_town()[0]
    tags = next(tags for _, tags in town.ways.values() if "maxspeed" in tags)
    tags["maxspeed:backward"] = tags.pop("maxspeed")
    town.write(tmp_path / "zoned.osm.pbf")
    line = "classify zoned.osm.pbf --target maxspeed -o out.gpkg --report page.html"
    assert "with maxspeed filled in, 0 with no answer" in roads(line).out
    reader = read(tmp_path / "page.html")
    assert "streets held out" in reader.text(".findings")
    assert "no answer" not in reader.text(".findings")
    assert "20 mph" in reader.text("#legend")
    assert "Filled in" in reader.tour()["Probability"]


def test_scores_leave_the_json_whole(read, roads, tmp_path):
    scores = json.loads(roads("evaluate MAP --no-embeddings --json --report page.html").out)
    [blocks] = [row for row in scores if (row["model"], row["split"]) == ("classify", "blocks")]
    reader = read(tmp_path / "page.html")
    assert reader.text(".tile .figure") == f"{blocks['macro_f1']:.3f}"
    [errors] = [
        view for view in page_data(tmp_path / "page.html")["views"] if view["title"] == "Errors"
    ]
    assert errors["bins"].count(2) == round(blocks["accuracy"] * blocks["pieces"])
    assert "Answer when held out" in reader.tour()["Answers"]


def test_alignment(read, roads, tmp_path):
    towns.write_town(tmp_path / "town.osm.pbf")
    with ChatServer(towns.reader) as server:
        asking = f"--llm reader --base-url {server.url}"
        roads(f"align town.osm.pbf --to fhwa -o out.csv --report page.html {asking}")
    reader = read(tmp_path / "page.html")
    assert "No label was verified" in reader.text(".findings")
    assert "Principal Arterial" in reader.text("#legend")
    assert "Predicted" in reader.tour()["Probability"]


def test_a_layer_of_ones_own_is_not_credited_to_openstreetmap(roads, tmp_path):
    towns.write_lines(
        tmp_path / "own.gpkg",
        [[(0, 0), (100, 0)], [(100, 0), (100, 90)]],
        road_class=["primary", "local"],
    )
    with ChatServer(towns.reader) as server:
        asking = f"--llm reader --base-url {server.url}"
        roads(f"align own.gpkg --to fhwa -o out.csv --report page.html {asking}")
    for name in ("out.csv", "page.html"):
        assert "OpenStreetMap" not in (tmp_path / name).read_text()


def test_embeddings_find_the_roads_with_similar_vectors(read, town_file, tmp_path):
    city = wl.read_city(town_file)
    kind = city.network.road_class[::2]
    vectors = np.eye(24)[kind] + np.random.default_rng(0).normal(0, 0.01, (len(kind), 24))
    columns = pl.DataFrame(vectors, [f"e{n}" for n in range(24)], orient="row")
    wl.report_roads(
        segment_table(city, np.arange(len(kind)), columns), city, tmp_path / "page.html"
    )
    reader = read(tmp_path / "page.html")
    own = reader.tour()["Groups"].split("Map's class\n")[1].split()[0]
    assert reader.text("#card .choices .note").startswith(f"{own} · similarity 1.00")
    assert reader.text("#legend").startswith("Similarity")


def test_mistakes_are_refused(roads, town_file, helsinki, tmp_path):
    assert "in .html" in roads("classify MAP -o out.csv --report out.csv", code=2).err
    assert not list(tmp_path.iterdir())
    table = segment_table(helsinki, np.arange(1), pl.DataFrame({"e0": [1.0]}))
    with pytest.raises(wl.InputError, match="the map it was made from"):
        wl.report_roads(table, town_file, "page.html")
    with pytest.raises(wl.InputError, match=r"roads\.classify"):
        wl.report_roads(table.drop("e0"), helsinki, "page.html")
