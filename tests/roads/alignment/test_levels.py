"""The default reading of the classes, by the text encoder."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from tests import maps
from tests.roads.alignment import towns
from waylore.city import read_city
from waylore.roads import align, map_labels
from waylore.roads.alignment.hierarchy import Readings, WayKind, is_of_roads, read_hierarchy
from waylore.roads.alignment.placement import Crosswalk, RoadSets
from waylore.roads.alignment.problem import build_problem
from waylore.roads.alignment.streets import StreetModel
from waylore.roads.alignment.taxonomy import read_taxonomy

pytest.importorskip("sentence_transformers")

CLASSES = {
    "Speedway": "Nonstop driving between cities, with flyovers at every crossing.",
    "Spine": "The widest, most crowded roads across the city.",
    "Gatherer": "Brings cars out of a quarter to the bigger roads.",
    "Doorstep": "A sleepy street where people live.",
    "Rear lane": "An alley behind the shops, for rubbish trucks.",
    "Bike route": "Only bicycles are allowed.",
}
EXPECTED = {
    "motorway": "Speedway",
    "primary": "Spine",
    "tertiary": "Gatherer",
    "residential": "Doorstep",
    "service": "Rear lane",
    "cycleway": "Bike route",
}


@pytest.mark.parametrize("order", [range(6), range(5, -1, -1), [3, 5, 0, 4, 2, 1]])
def test_classes_are_matched_by_meaning_in_any_order(order):
    table = map_labels("osm", dict(list(CLASSES.items())[n] for n in order))
    found = dict(table.select("source", "label").rows())
    assert {name: found[name] for name in EXPECTED} == EXPECTED


def test_an_agency_maps_back_to_the_highway_values_in_each_spelling():
    table = map_labels({**CLASSES, "DOORSTEP": CLASSES["Doorstep"]}, "osm")
    found = dict(table.select("source", "label").rows())
    assert found["Speedway"] in ("motorway", "trunk")
    assert found["Bike route"] == "cycleway"
    assert found["DOORSTEP"] == found["Doorstep"] == "residential"


def test_the_order_of_a_list_ranks_classes_that_read_alike():
    alike = {f"Grade {n}": "A through road." for n in "XQ"}
    for middle in (alike, dict(reversed(alike.items()))):
        ends = {name: CLASSES[name] for name in ("Speedway", "Doorstep")}
        terms = read_taxonomy({"Speedway": "", **middle, **ends})
        assert (np.diff(np.nanmean(read_hierarchy(terms, 0).level, axis=0)) > 0).all()


def test_lists_of_other_things_are_not_read_as_roads():
    assert is_of_roads(read_taxonomy("fhwa"))
    assert not is_of_roads(read_taxonomy(["Food and drink", "Health", "Transport"]))


def test_without_labels_every_road_gets_a_class_short_of_certainty(town):
    table = align(town, CLASSES)
    assert set(table.select("highway", "label", "pseudo_label").rows()) == {
        (name, EXPECTED[name], EXPECTED[name]) for name in ("primary", "residential")
    }
    assert table["probability"].is_between(0.3, 0.97).all()
    assert table.equals(align(replace(town), CLASSES))


def test_a_map_with_classes_of_its_own_is_read_by_level_too(tmp_path):
    lines = [[(0, 0), (100, 0)], [(100, 0), (100, 100)]]
    city = read_city(towns.write_lines(tmp_path / "a.gpkg", lines, road_class=[*"ad"]))
    table = align(city, CLASSES, source=dict(zip("abcdef", CLASSES.values(), strict=True)))
    assert set(table.select("highway", "label").rows()) == {("a", "Speedway"), ("d", "Doorstep")}


def test_ramps_take_a_class_for_ramps_or_else_their_roads(tmp_path):
    town = maps.grid(3, 3)
    town.road([(200, 0), (400, 0)], highway="motorway_link")
    city = read_city(town.write(tmp_path / "a.osm.pbf"))
    ramps = {**CLASSES, "Ramp": "A slip road on or off a motorway."}
    for classes, label in ((CLASSES, "Speedway"), (ramps, "Ramp")):
        table = align(city, classes).filter(pl.col("way_id") == 7)
        assert set(table["label"]) == {label}


def test_labels_override_descriptions_that_mislead(town):
    model = StreetModel(build_problem(town, read_taxonomy("osm"), read_taxonomy(CLASSES), None, 0))
    truth = np.where(town.pieces["highway"] == "primary", 3, 0)
    labels = np.where(np.arange(len(truth)) % 13 == 0, truth, -1)
    assert (model(labels).argmax(axis=1) == truth).all()


def test_a_small_class_takes_few_roads_from_a_large_one():
    def moved_up(share):
        readings = Readings(np.full((1, 2), WayKind.ROAD), np.array([[4.0, 5.0]]))
        crosswalk = Crosswalk(readings, np.zeros((2, 2)), readings)
        places = RoadSets(np.arange(2), crosswalk.kind, crosswalk.level, np.array(share))
        return crosswalk.probabilities(places)[0, 1, 0]

    assert moved_up([1, 9]) * 2 < moved_up([5, 5]) < 0.5
