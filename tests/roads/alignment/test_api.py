import json

import numpy as np
import polars as pl
import pytest

from tests import maps
from tests.roads.alignment import towns
from waylore.city import read_city
from waylore.cli import main
from waylore.errors import InputError
from waylore.roads.alignment import align, compare, pieces_to_score, score_table
from waylore.roads.alignment.problem import build_problem
from waylore.roads.alignment.taxonomy import read_taxonomy
from waylore.roads.labels import calibration_error


def truth(town):
    return np.repeat([towns.true_class(name) for name in town.pieces["name"]], 2)


@pytest.mark.parametrize("method", ["streets", "paper"])
def test_without_labels_the_descriptions_decide(town, chat, method):
    table = align(town, towns.CLASSES, chat=chat, method=method)
    assert table["segment_id"].to_list() == town.network.segment_id.tolist()
    assert set(table.select("highway", "label").rows()) == {
        ("primary", "K1"),
        ("residential", "K3"),
    }
    assert not table["verified"].any()


@pytest.mark.parametrize("blocks", [(0, 4), (0, 1, 2, 3, 4, 6, 7)])
def test_some_labels_on_a_street_reach_the_rest_of_it(town, chat, tmp_path, blocks):
    lines = towns.write_agency(tmp_path / "a.gpkg", lambda _, block: block in blocks, str.lower)
    table = align(town, towns.CLASSES, labels=lines, chat=chat)
    assert table["label"].to_list() == truth(town).tolist()
    assert table["verified"].mean() == len(blocks) / 8
    assert ((table["probability"] == 1) == table["verified"]).all()


def test_a_layer_without_local_streets_does_not_promote_them(town, chat, tmp_path):
    lines = towns.write_agency(tmp_path / "a.gpkg", lambda name, _: towns.true_class(name) != "K3")
    table = align(town, towns.CLASSES, labels=lines, chat=chat)
    assert table["label"].to_list() == truth(town).tolist()


def test_links_and_unknown_roads_go_with_their_kind(chat, tmp_path):
    town = maps.grid(3, 3)
    town.road([(200, 0), (400, 0)], highway="primary", name="High Road")
    town.road([(400, 0), (500, 0)], highway="road", name="High Road")
    town.road([(200, 100), (400, 0)], highway="primary_link")
    town.road([(0, 0), (-90, 0)], highway="road")
    table = align(read_city(town.write(tmp_path / "a.osm.pbf")), towns.CLASSES, chat=chat)
    found = dict(table.select("way_id", "label").rows())
    assert [found[way] for way in (7, 8, 9, 10)] == ["K1", "K1", "K1", "K3"]


def test_a_map_with_classes_of_its_own_or_none(chat, tmp_path):
    lines = [[(0, 0), (100, 0)], [(100, 0), (100, 100)]]
    city = read_city(towns.write_lines(tmp_path / "a.gpkg", lines, road_class=["7", "2"]))
    table = align(city, towns.CLASSES, source={"07": "heavy", "02": "houses"}, chat=chat)
    assert set(table.select("highway", "label").rows()) == {("7", "K1"), ("2", "K3")}
    bare = towns.write_lines(tmp_path / "b.gpkg", lines, agency=["K2", None])
    with pytest.raises(InputError, match="nothing to align from"):
        align(read_city(bare), towns.CLASSES, chat=chat)
    assert set(align(read_city(bare), towns.CLASSES, labels=bare)["label"]) == {"K2"}


def test_too_many_classes_are_refused_before_any_prompt(town):
    with pytest.raises(InputError, match="at most 40 classes"):
        align(town, [f"c{number}" for number in range(41)])


def test_no_method_is_shown_a_label_that_it_is_scored_on(town, chat):
    problem = build_problem(town, read_taxonomy("osm"), read_taxonomy(towns.CLASSES), chat, seed=0)
    labels = np.arange(len(town.pieces)) % 3
    pieces = pieces_to_score(town, labels)
    scores = compare(problem, {"copy": lambda shown: shown}, labels, pieces)
    assert (scores["accuracy"] == 0).all()
    assert scores["labels"][:5].round().to_list() == [115, 12, 1, 1, 0]


def test_calibration_error_is_the_gap_within_each_bin():
    confidence, right = np.repeat([0.5, 1.0], 4), np.array([1, 1, 1, 0, 1, 1, 1, 0], bool)
    assert calibration_error(confidence, right) == pytest.approx(0.25)
    assert calibration_error(np.full(8, 0.75), right) == 0


@pytest.fixture
def command(server, town_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{label};{meaning}\n" for label, meaning in towns.CLASSES.items())
    (tmp_path / "classes.csv").write_text(f"Label;Description\n{rows}")
    towns.write_agency(tmp_path / "agency.gpkg")

    def run(line):
        words = line.replace("MAP", str(town_file)).split()
        with pytest.raises(SystemExit) as ended:
            main(["roads", *words, "--llm", "reader", "--base-url", server.url])
        return ended.value.code

    return run


def test_the_align_command(command, town):
    assert command("align MAP --to classes.csv --labels agency.gpkg -o out.parquet") == 0
    assert pl.read_parquet("out.parquet")["label"].to_list() == truth(town).tolist()
    assert command("align MAP --to FHWA -o out.csv") == 0
    table = pl.read_csv("out.csv")
    assert {"segment_id", "way_id", "label", "probability", "geometry"} <= set(table.columns)
    assert set(table["label"]) == {"Principal Arterial", "Local"}
    west, south, east, north = town.box
    box = f"{west},{south},{(west + east) / 2},{north}"
    assert command(f"align MAP --to fhwa --box {box} -o part.csv") == 0
    assert 0 < len(pl.read_csv("part.csv")) < len(table)
    assert command("align MAP --to classes.csv -o classes.csv") == 2
    assert command("align MAP --to fhwa --labels agency.gpkg -o agency.gpkg") == 2


def test_the_evaluation_command(command, capsys):
    assert command("evaluate-alignment MAP --to classes.csv --labels agency.gpkg --json") == 0
    scores = pl.DataFrame(json.loads(capsys.readouterr().out))
    accuracy = dict(scores.filter(split="random", share=1)["method", "accuracy"].rows())
    assert accuracy["streets"] == 1
    assert accuracy["prompt only"] == accuracy["lookup table"] == pytest.approx(7 / 9)
    assert scores.filter(method="streets")["calibration_error"].is_between(0, 1).sum() == 10
    assert scores.filter(method="lookup table")["calibration_error"].is_null().all()
    assert len(scores) == 8 * 2 * 5
    assert "100.0% 1.000" in score_table(scores)
    assert command("evaluate-alignment MAP --to classes.csv") == 2


def test_the_mapping_command(command, tmp_path, capsys):
    (tmp_path / "mine.csv").write_text("label,description\nLane,Has houses\n")
    assert command("map-labels mine.csv --to classes.csv") == 0
    assert capsys.readouterr().out == "source,label,share,runner_up\nLane,K3,1.0,\n"
