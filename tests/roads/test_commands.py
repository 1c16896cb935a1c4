import json
import subprocess
import sys

import polars as pl
import pyarrow.parquet as pq
import pyogrio
import pytest
from polars.testing import assert_frame_equal

import waylore as wl
from tests.roads.ranked_town import ranked_town
from waylore._io.tables import ATTRIBUTION
from waylore.cli import main

COLUMNS = {"segment_id", "way_id", "road_class", "probability", "tagged_class", "suspect"}
QUICK = "--steps 5 --width 16"


@pytest.fixture
def waylore(class_model, tmp_path, monkeypatch, capsys):
    def run(line, code=0):
        with pytest.raises(SystemExit) as stopped:
            main(["roads", *line.split()])
        printed = capsys.readouterr()
        assert stopped.value.code == code, printed.err
        return printed

    monkeypatch.chdir(tmp_path)
    ranked_town(13).write(tmp_path / "town.osm.pbf")
    class_model.save("classes")
    return run


def test_classify_credits_the_map_in_every_format(waylore):
    for suffix in ("parquet", "csv", "gpkg"):
        printed = waylore(f"classify town.osm.pbf --model classes -o out.{suffix}")
    table = pl.read_parquet("out.parquet")
    assert COLUMNS | {"geometry"} <= set(table.columns)
    assert printed.out.startswith(f"{len(table)} segments")
    assert pq.read_schema("out.parquet").metadata[b"attribution"].decode() == ATTRIBUTION
    assert set(pl.read_csv("out.csv")["attribution"]) == {ATTRIBUTION}
    assert pyogrio.read_info("out.gpkg")["layer_metadata"]["DESCRIPTION"] == ATTRIBUTION


def test_fit_then_embed_with_the_gates_weights(waylore):
    assert "classes and embeddings" in waylore(f"fit town.osm.pbf -o both {QUICK}").out
    waylore("embed town.osm.pbf --model both -o out.parquet --weights why.csv")
    city, table = wl.read_city("town.osm.pbf"), pl.read_parquet("out.parquet")
    assert table.columns == ["segment_id", "way_id", *(f"e{n}" for n in range(16)), "geometry"]
    assert table["segment_id"].to_list() == city.network.segment_id.tolist()
    weights = pl.read_csv("why.csv")
    assert set(weights["category"]) == {"fuel"}
    assert len(weights.join(table, on=["segment_id", "way_id"])) == len(weights)

    wl.roads.load("both").save("copy")
    assert_frame_equal(wl.roads.embed(city, "copy"), table)
    assert not wl.roads.embed(city, "copy", gated=True).equals(table)


def test_a_map_given_twice_counts_once(waylore, tmp_path):
    (tmp_path / "copy.osm.pbf").write_bytes((tmp_path / "town.osm.pbf").read_bytes())
    assert "counts once" in waylore("fit town.osm.pbf copy.osm.pbf -o model --no-embeddings").err
    assert len(wl.roads.load("model").record["maps"]) == 1


def test_a_road_model_is_named_where_a_model_of_trips_is_needed(waylore):
    with pytest.raises(wl.ModelError, match="is a road model, for the `roads` commands"):
        wl.load("classes")


def test_embed_needs_no_model_and_no_classes(waylore, tmp_path):
    town = ranked_town(5)
    for _, tags in town.ways.values():
        tags["highway"] = "road"
    town.write(tmp_path / "bare.osm.pbf")
    waylore(f"embed bare.osm.pbf -o out.csv {QUICK} --samples 0")
    assert pl.read_csv("out.csv")["e0"].n_unique() > 10
    assert "embeddings only" in waylore(f"fit bare.osm.pbf -o bare {QUICK} --samples 0").err
    assert "no classifier" in waylore("classify bare.osm.pbf --model bare -o out.csv", 2).err


def test_evaluate(waylore, tmp_path):
    ranked_town(19).write(tmp_path / "large.osm.pbf")
    line = f"evaluate large.osm.pbf --test town.osm.pbf {QUICK} --samples 0 --sweep 2 --json"
    rows = {
        (row["model"], row["samples"], row["split"]): row for row in json.loads(waylore(line).out)
    }
    for split in ("random", "blocks"):
        assert rows["classify", None, split]["macro_f1"] > 0.7
        assert {("sarnsage", 0, split), ("sarnsage", 2, split)} <= set(rows)
    assert rows["classify", None, "transfer"]["city"] == "town.osm.pbf"


def test_classes_need_no_torch(waylore, tmp_path, monkeypatch):
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path / "cache"))  # with no encoded texts
    (tmp_path / "torch.py").write_text("raise ImportError")  # `-m` looks in this folder first

    def run(line):
        command = [sys.executable, "-m", "waylore", "roads", *line.split()]
        return subprocess.run(command, capture_output=True, text=True)

    assert '"neural"' in run("fit town.osm.pbf -o plain").stderr
    assert run("classify town.osm.pbf --model plain -o out.csv").returncode == 0
    assert "--base-url" in run("map-labels osm --to fhwa").stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("classify town.osm.pbf --model nowhere -o out.csv", "not a model"),
        ("classify town.osm.pbf --model classes -o out.txt", "Cannot tell the format"),
        ("classify town.osm.pbf --model classes -o out.csv --box 1,2,3", "west,south,east,north"),
        ("classify town.osm.pbf --target maxspeed --target lanes -o out.csv", "--target only once"),
        ("embed town.osm.pbf --model classes -o out.csv", "without embeddings"),
        ("embed town.osm.pbf --model classes -o out.csv --width 8", "settings are fixed"),
        ("embed town.osm.pbf -o out.csv --weights ./out.csv", "the same file"),
        ("fit town.osm.pbf -o town.osm.pbf", "is a file"),
        ("fit town.osm.pbf missing.osm.pbf -o model", "does not exist"),
        ("fit town.osm.pbf -o model --no-embeddings --width 8", "without them"),
        ("evaluate town.osm.pbf --sweep 1,many", "whole numbers"),
        ("evaluate town.osm.pbf --sweep 1 --no-embeddings", "without them"),
    ],
)
def test_mistakes(waylore, tmp_path, line, message):
    assert message in waylore(line, 2).err
    assert {path.name for path in tmp_path.iterdir()} == {"town.osm.pbf", "classes"}
