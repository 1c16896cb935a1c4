import numpy as np
import polars as pl
import pytest

from tests import maps
from tests.roads.ranked_town import ranked_town, ways_named, zoned_town
from waylore import InputError, roads
from waylore.roads.classes.tag_values import standard_values
from waylore.roads.classes.tags import held_out_tags


def by_way(table, column):
    return dict(table["way_id", column].rows())


def test_limits_follow_the_district_and_the_maps_unit(read):
    town, hidden = zoned_town()
    unlimited = ways_named(town, "E6 Road")[0]
    town.ways[unlimited][1]["maxspeed"] = "none"
    city = read(town)
    table = roads.classify(city, target="maxspeed")
    filled = table.filter("filled")
    found = by_way(filled, "maxspeed")
    assert found.keys() == hidden.keys()
    assert np.mean([found[way] == hidden[way] for way in hidden]) > 0.85
    assert filled["probability"].is_between(0.3, 1).all()
    assert filled.filter(maxspeed="20 mph")["maxspeed_kmh"][0] == pytest.approx(32.187, abs=0.01)
    kept = table.filter(way_id=unlimited)["maxspeed", "probability", "url"].row(0)
    assert kept == ("none", None, f"https://www.openstreetmap.org/way/{unlimited}")


def test_each_direction_keeps_its_own_limit(read):
    town, _ = zoned_town()
    both, one = ways_named(town, "E6 Road")[:2]
    town.ways[both][1].update({"maxspeed:forward": "50 mph"})
    town.ways[one][1]["maxspeed:backward"] = town.ways[one][1].pop("maxspeed")
    table = roads.classify(read(town), target="maxspeed")
    assert table.filter(way_id=both)["maxspeed"].to_list()[:2] == ["50 mph", "40 mph"]
    assert table.filter(way_id=one)["maxspeed_kmh"].round().to_list()[:2] == [None, 64]


def test_held_out_tags_do_not_reach_the_model(read):
    town, draw = ranked_town(17), np.random.default_rng(0)
    limits = {}
    for _, tags in town.ways.values():
        tags["maxspeed"] = limits.setdefault(tags.get("name"), str(draw.choice([20, 30, 40, 50])))
    ways = held_out_tags(read(town), "maxspeed", "streets", 0)
    assert (ways["tag"] == ways["answer"]).mean() < 0.45
    assert ways["probability"].mean() < 0.5


def test_scores_beside_the_commonest_value(read):
    scores = roads.evaluate(read(zoned_town()[0]), target="maxspeed").filter(split="streets")
    errors = dict(scores.select("model", 1 - pl.col("accuracy")).rows())
    assert errors["classify"] < errors["commonest"] / 2


def test_a_class_with_no_tag_gets_no_answer_and_a_slip_is_kept(read):
    town = ranked_town(17)
    lanes = [way for way, (_, tags) in town.ways.items() if tags["highway"] == "residential"]
    for way in lanes[10:]:
        town.ways[way][1].update(lanes="2", surface="Asphalt")
    town.ways[lanes[0]][1].update(lanes="55", surface="EN 107")
    city = read(town)
    for tag, usual, slip in (("lanes", 2, 55), ("surface", "asphalt", "EN 107")):
        table = roads.classify(city, target=tag)
        assert set(table.filter("filled")[tag]) == {usual}
        assert table["probability"].max() < 1
        assert by_way(table, tag)[lanes[0]] == slip
        assert table.filter(highway="motorway")[tag].is_null().all()


def test_a_value_on_one_street_is_not_spread(read):
    town, _ = zoned_town()
    for way in ways_named(town, "N10 Street")[::2]:
        town.ways[way][1]["maxspeed"] = "5 mph"
    for way in ways_named(town, "N10 Street")[1::2]:
        town.ways[way][1].pop("maxspeed", None)
    table = roads.classify(read(town), target="maxspeed")
    assert set(table.filter(maxspeed="5 mph")["filled"]) == {False}


def test_limits_are_spelt_as_openstreetmap_spells_them(read):
    spellings = {"25mph": "25 mph", "25": None, "US:urban": "US:urban", "fast": None, "30;20": None}
    town = maps.Map()
    for row, text in enumerate([*spellings, *["30 mph"] * 30]):
        town.road([(0, 50 * row), (100, 50 * row)], maxspeed=text)
    city = read(town)
    found = zip(city.pieces["maxspeed"], standard_values(city, "maxspeed"), strict=True)
    assert dict(found) == spellings | {"30 mph": "30 mph"}


def test_mistakes(class_model, read):
    city = read(maps.grid())
    with pytest.raises(InputError, match="valid maxspeed on 0 streets"):
        roads.classify(city, target="maxspeed")
    with pytest.raises(InputError, match="not 'width'"):
        roads.classify(city, target="width")
    with pytest.raises(InputError, match="leave out `model=`"):
        roads.classify(city, class_model, target="lanes")
    with pytest.raises(InputError, match="one map alone"):
        roads.evaluate(city, [city], target="lanes")
