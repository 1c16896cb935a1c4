import random

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests import maps
from tests.roads.ranked_town import ranked_town, ways_named
from waylore import InputError, ModelError, roads
from waylore._io.manifest import write_manifest
from waylore.city import read_city
from waylore.roads.classes.adaptation import self_trained
from waylore.roads.classes.calibration import calibrated, recalibrated
from waylore.roads.classes.classifier import RoadClassifier, correct_prior_shift
from waylore.roads.classes.suggestions import suggested_highways
from waylore.roads.labels import CLASSES, scored_pieces, tagged_classes, transfer_pieces
from waylore.roads.streets import street_network


def retagged(town, ways, highway):
    for way in ways:
        town.ways[way][1]["highway"] = highway
    return town


def suspects(table):
    return set(table.filter("suspect")["way_id"])


def test_a_town_that_it_has_not_seen(class_model, read):
    table = class_model.classify(read(ranked_town(21, offset=3)))
    assert (table["road_class"] == table["tagged_class"]).mean() > 0.95
    assert table["probability"].is_between(0.2, 1).all()
    assert table["segment_id"].is_unique().all()
    assert not suspects(table)


def test_scrambled_tags_change_no_class(class_model, ranked_map, read):
    town, draw = ranked_town(), random.Random(0)
    for way in town.ways:
        retagged(town, [way], draw.choice(["motorway", "primary_link", "residential"]))
    columns = "segment_id", "road_class"
    plain, scrambled = (class_model.classify(city) for city in (ranked_map, read(town)))
    assert_frame_equal(plain.select(columns), scrambled.select(columns), check_exact=True)
    for table in (plain, scrambled):
        agreed = (table["road_class"] == table["tagged_class"]).mean()
        assert table["probability"].mean() == pytest.approx(agreed, abs=0.08)


def test_wrong_and_missing_tags_on_the_map_that_it_was_fitted_on(read):
    town = ranked_town()
    demoted, promoted = ways_named(town, "E6 Road")[5], ways_named(town, "N12x2 Lane")[0]
    untagged = ways_named(town, "N10 Street")[3:6]
    retagged(retagged(town, [demoted], "residential"), [promoted], "primary")
    driveway = town.road([(0, 0), (-50, 0)], highway="service")
    table = roads.classify(read(retagged(town, untagged, "road")))
    marked = table.filter("suspect").select("way_id", "road_class", "suggested_class")
    assert set(marked.rows()) == {(demoted, "primary", "primary"), (promoted, "local", "local")}
    unknown = table.filter(pl.col("way_id").is_in(untagged))
    columns = "road_class", "tagged_class", "tag_support"
    assert set(unknown.select(columns).rows()) == {("tertiary", None, None)}
    assert driveway not in table["way_id"]


def test_a_class_far_commoner_than_in_training_is_not_suspect(class_model, read):
    town = ranked_town()
    lanes = [way for way, (_, tags) in town.ways.items() if tags["highway"] == "residential"]
    assert suspects(class_model.classify(read(retagged(town, lanes[:1], "motorway"))))
    table = class_model.classify(read(retagged(town, lanes[::2], "motorway")))
    assert not suspects(table.filter(tagged_class="motorway"))


def test_a_class_missing_from_training_is_not_suspect(class_model, read):
    town = ranked_town()
    assert not suspects(class_model.classify(read(retagged(town, [30], "secondary"))))


def test_held_out_classes_do_not_reach_the_classifier(ranked_map, read):
    town = ranked_town()
    held = [way for way in town.ways if way % 3 == 0]
    answers = []
    for city in (read_city(ranked_map), read(retagged(town, held, "trunk"))):
        pieces = scored_pieces(city)
        pieces = pieces[~np.isin(city.way_ids[2 * pieces], held)]
        classifier = RoadClassifier.fit([city], 0, [pieces], ["all-streets"])
        answers.append(classifier.probabilities(city))
    np.testing.assert_array_equal(*answers)


def test_a_map_of_main_roads_alone(class_model, ranked_map, read):
    town = ranked_town(33, offset=4)
    town.ways = {way: row for way, row in town.ways.items() if row[1]["highway"] != "residential"}
    city = read(town)
    table = class_model.classify(city)
    assert "local" not in table["road_class"]
    assert (table["road_class"] == table["tagged_class"]).mean() > 0.9
    with pytest.raises(ModelError, match="main roads alone"):
        roads.fit(city, embeddings=False).classify(ranked_map)


def test_a_model_without_local_streets_refuses_untagged_ones(class_model, read):
    town = ranked_town(17)
    lanes = [way for way, (_, tags) in town.ways.items() if tags["highway"] == "residential"]
    city = read(retagged(town, lanes, "road"))
    with pytest.raises(ModelError, match="main roads alone"):
        roads.classify(city)
    untagged = class_model.classify(city).filter(pl.col("tagged_class").is_null())
    assert (untagged["road_class"] == "local").mean() > 0.9


@pytest.mark.parametrize("lanes_kept", [True, False])
def test_a_minority_of_untagged_streets_is_local_if_it_is_quiet(class_model, read, lanes_kept):
    town = ranked_town(33, offset=4)
    lanes = [way for way, (_, tags) in town.ways.items() if tags["highway"] == "residential"]
    kept = lanes[: len(lanes) // 5] if lanes_kept else []
    town.ways = {way: row for way, row in town.ways.items() if way in kept or way not in lanes}
    table = class_model.classify(read(retagged(town, kept or list(town.ways)[::3], "road")))
    untagged = table.filter(pl.col("tagged_class").is_null())
    assert 0.2 < len(untagged) / len(table) < 0.5
    assert (untagged["road_class"] == "local").mean() == pytest.approx(int(lanes_kept), abs=0.2)


def test_an_untagged_way_gets_the_class_of_its_street(class_model, read):
    town = ranked_town(21, offset=3)
    street = ways_named(town, "E9 Street")
    table = class_model.classify(
        read(retagged(retagged(town, street, "primary"), street[4:5], "road"))
    )
    columns = "road_class", "suggested_class", "suggested_highway"
    assert set(table.filter(way_id=street[4]).select(columns).rows()) == {("primary",) * 3}
    assert set(table.filter(way_id=street[3])["road_class"]) == {"tertiary"}


def test_a_few_tagged_streets_teach_the_towns_convention(class_model, read):
    """This town calls tertiary what the training town calls primary."""
    town = ranked_town(25, offset=3)
    wide = [way for way, (_, tags) in town.ways.items() if tags["highway"] == "primary"]
    retagged(town, wide, "tertiary")
    hidden = [way for way, (_, tags) in town.ways.items() if tags.get("name", "").startswith("N")]
    table = class_model.classify(read(retagged(town, hidden, "road")))
    answers = table.filter(pl.col("way_id").is_in(set(wide) & set(hidden)))
    assert (answers["road_class"] == "tertiary").mean() > 0.8
    bare = class_model.classify(read(retagged(town, town.ways, "road")))
    assert (bare.join(answers, "segment_id", "semi")["road_class"] == "primary").mean() > 0.8


def test_a_model_of_two_towns_puts_the_classes_in_order(ranked_map, read):
    model = roads.fit([ranked_map, read(ranked_town(13, offset=1))], embeddings=False)
    table = model.classify(read(ranked_town(21, offset=3)))
    assert (table["road_class"] == table["tagged_class"]).mean() > 0.95


def test_self_training_mends_answers_that_the_maps_other_roads_contradict(ranked_map):
    city = read_city(ranked_map)
    tagged, streets = tagged_classes(city), street_network(city)
    wrong = (tagged == CLASSES.index("primary")) & (np.arange(len(tagged)) % 10 == 0)
    scores = np.eye(5, dtype=np.float32)[tagged]
    scores[wrong] = 0, 0.4, 0, 0, 0.6
    mended = self_trained(streets, scores, scores.argmax(axis=1))
    assert (mended.argmax(axis=1) == tagged)[wrong].mean() > 0.9
    np.testing.assert_allclose(mended.sum(axis=1), 1, atol=1e-5)


def test_calibration_favours_local_streets_and_sharpens_with_labels():
    scores = np.array([[0, 0.1, 0.1, 0.4, 0.4], [0, 0.7, 0.2, 0.1, 0]])
    alone, labelled = calibrated(scores, 0), calibrated(scores, 0.8)
    assert alone[0, 4] > 0.4 > alone[0, 3]
    assert alone[1, 1] < 0.7 < labelled[1, 1]
    assert alone[:, 0].max() < 1e-9


def test_recalibration_recovers_the_true_probabilities():
    draw = np.random.default_rng(0)
    true = draw.dirichlet(np.ones(5), 5000)
    labels = (draw.random((5000, 1)) > true.cumsum(axis=1)).sum(axis=1)
    skewed = true**1.5 * [1, 3, 1, 1, 0.5]
    found = recalibrated(skewed / skewed.sum(axis=1, keepdims=True), labels, np.arange(5000))
    assert np.abs(found - true).mean() < 0.015


@pytest.mark.parametrize("highway", ["motorway", "trunk"])
def test_a_suspect_is_offered_a_value_that_the_map_uses(class_model, read, highway):
    town = ranked_town()
    fast = [way for way, (_, tags) in town.ways.items() if tags["highway"].startswith("motorway")]
    for way in fast:
        retagged(town, [way], town.ways[way][1]["highway"].replace("motorway", highway))
    table = class_model.classify(read(retagged(town, fast[2:3], "tertiary")))
    marked = table.filter("suspect").select("highway", "suggested_highway", "url")
    link = f"https://www.openstreetmap.org/way/{fast[2]}"
    assert set(marked.rows()) == {("tertiary", highway, link)}


def test_a_bare_one_way_road_beside_a_trunk_road_is_offered_a_link(read):
    town = maps.Map()
    town.road([(0, 0), (100, 0), (300, 0), (400, 0)], highway="trunk", ref="1", oneway="yes")
    side = town.road([(100, 0), (200, 30), (300, 0)], highway="unclassified", oneway="yes")
    city = read(town)
    suggested = np.where(city.way_ids[::2] == side, CLASSES.index("motorway"), -1)
    values = suggested_highways(street_network(city), suggested)
    assert values.drop_nulls().to_list() == ["trunk_link"]


def test_the_training_map_is_refused_as_a_test_map(ranked_map):
    with pytest.raises(InputError, match="has roads of the training map"):
        roads.evaluate(ranked_map, ranked_map, embeddings=False)


def test_roads_that_a_test_map_shares_are_not_scored(read):
    town, corner = ranked_town(17), ranked_town(17)
    corner.ways = {way: row for way, row in corner.ways.items() if row[1]["highway"] == "motorway"}
    city, other = read(corner), read(town)
    shared = np.setdiff1d(scored_pieces(other), transfer_pieces(city, other))
    assert set(other.pieces["highway"][shared]) == {"motorway"}


def test_prior_shift_lowers_the_classes_of_a_city_with_many_main_roads():
    even = np.full((1, 5), 0.2)
    moved = correct_prior_shift(even, np.array([0.05, 0.2, 0.2, 0.2, 0.35]))[0]
    assert moved.sum() == pytest.approx(1)
    assert moved[0] == pytest.approx(0.2)
    assert moved[1] < 0.1 < 0.4 < moved[4]


def test_a_saved_model_gives_the_same_answers(class_model, ranked_map, tmp_path):
    class_model.save(tmp_path / "model")
    assert_frame_equal(
        roads.classify(ranked_map, tmp_path / "model"), class_model.classify(ranked_map)
    )
    assert {path.suffix for path in tmp_path.rglob("*.*")} == {".json", ".txt", ".safetensors"}

    (tmp_path / "other").mkdir()
    write_manifest(tmp_path / "other", 1, {"task": "driver"})
    with pytest.raises(ModelError, match="a model for driver"):
        roads.load(tmp_path / "other")
    next(tmp_path.rglob("grade.txt")).write_text("")
    with pytest.raises(ModelError, match=r"grade\.txt is missing or damaged"):
        roads.load(tmp_path / "model")


@pytest.mark.parametrize("highways", [["residential"], ["primary", "motorway"], ["road", "track"]])
def test_the_smallest_maps(class_model, read, highways):
    town = maps.Map()
    for row, highway in enumerate(highways):
        town.road([(0, 50 * row), (100, 50 * row)], highway=highway)
    city = read(town)
    assert class_model.classify(city)["probability"].is_between(0.2, 1).all()
    if "motorway" in highways:
        assert len(roads.classify(city)) == 4
    else:
        with pytest.raises(InputError, match="at least two"):
            roads.classify(city)
    with pytest.raises(InputError, match=r"too few classes|nothing to score"):
        roads.evaluate(city, embeddings=False)


def test_maps_that_have_no_classes_to_give(class_model, read):
    with pytest.raises(InputError, match="car profile"):
        class_model.classify(read(maps.grid(), profile="bike"))
    town = maps.grid()
    with pytest.raises(InputError, match="only service roads"):
        class_model.classify(read(retagged(town, town.ways, "service")))
