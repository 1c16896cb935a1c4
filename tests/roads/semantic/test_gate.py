from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

from tests import maps
from waylore.errors import InputError
from waylore.roads.semantic import Encoder, Gate, Settings

KINDS = ("school", "fuel", "bank", "bar")
QUICK = Settings(steps=5, width=16)


@pytest.fixture
def lanes(read):
    """Identical lanes far apart, and which of KINDS is beside each, drawn at random."""
    town, beside = maps.Map(), np.random.default_rng(0).random((300, len(KINDS))) < 0.5
    for lane, row in enumerate(beside):
        east, north = 900 * (lane % 20), 900 * (lane // 20)
        town.road([(east, north), (east + 100, north)])
        for kind in np.flatnonzero(row):
            town.node((east + 20 * int(kind) + 10, north + 15), amenity=KINDS[kind])
    city = read(town)
    return city, beside[city.way_ids[::2] - 1]


@pytest.mark.parametrize(("kind", "dtype"), [("school", pl.String), ("fuel", pl.Float64)])
def test_each_task_admits_its_relevant_pois(words, lanes, kind, dtype):
    city, beside = lanes
    encoder = Encoder.fit([city], Settings(steps=150, width=32))
    before = encoder.embed(city)
    labels = pl.Series(beside[:, KINDS.index(kind)]).cast(dtype).scatter(range(0, 300, 5), None)
    weights = Gate.fit(encoder, [city], [labels]).weights(city)
    admitted = dict(weights.group_by("category").agg(pl.col("gate").mean()).rows())
    assert admitted.pop(kind) > 0.1 + 3 * max(admitted.values())
    np.testing.assert_array_equal(encoder.embed(city), before)


def test_a_gate_learns_on_the_context_that_the_encoder_reads(words, town):
    encoder = Encoder.fit([town], QUICK)
    net = encoder.net(town)
    every, none = torch.ones_like(net.link_decay), torch.zeros_like(net.link_decay)
    opened, closed = (encoder.surroundings.with_own_context(net, one) for one in (every, none))
    torch.testing.assert_close(opened.surroundings, net.surroundings)
    assert not torch.allclose(closed.surroundings, net.surroundings)


def test_pois_unlike_any_in_training_change_nothing(words, town):
    encoder = Encoder.fit([town], QUICK)
    gate = Gate.fit(encoder, [town])
    strange = town.pois.head(5).with_columns(category=pl.lit("haiku"))
    noisy, bare = (replace(town, pois=pois) for pois in (strange, strange.clear()))
    np.testing.assert_array_equal(gate.embed(noisy), gate.embed(bare))
    assert not np.allclose(encoder.embed(noisy), encoder.embed(bare))
    assert gate.weights(bare).schema == gate.weights(noisy).schema


def test_weights_say_which_poi_is_beside_which_road(words, town, tmp_path):
    encoder = Encoder.fit([town], replace(QUICK, radius_m=60))
    gate = Gate.fit(encoder, [town])
    gate.save(tmp_path / "gate")
    weights = Gate.load(tmp_path / "gate", encoder).weights(town)
    assert weights.equals(gate.weights(town))
    assert set(weights.filter(way_id=1)["name"]) == {f"Cafe {x} 0" for x in range(0, 700, 100)}
    np.testing.assert_allclose(weights["distance_m"], 50, atol=0.5)
    assert weights.equals(weights.sort("piece", -pl.col("weight"), maintain_order=True))
    assert weights.group_by("piece").agg(pl.col("weight").sum())["weight"].is_between(0.01, 1).all()


def test_cities_without_labels_or_pois_are_no_obstacle(words, town):
    bare, count = replace(town, pois=town.pois.clear()), len(town.pieces)
    labels = [pl.Series([None] * count), pl.Series(["a", "b"] + [None] * (count - 2))]
    gate = Gate.fit(Encoder.fit([town], QUICK), [town, bare], labels)
    np.testing.assert_array_equal(gate.embed(town), gate.encoder.embed(bare))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (lambda count: [1, 2], "for each piece"),
        (lambda count: ["a"] * count, "two different"),
        (lambda count: [1.0] + [np.nan] * (count - 1), "two different"),
        (lambda count: list(range(count)), "as floats"),
    ],
)
def test_labels_that_cannot_be_learned_are_refused(words, helsinki, labels, message):
    encoder = Encoder.fit([helsinki], replace(QUICK, steps=1, radius_m=20))
    with pytest.raises(InputError, match=message):
        Gate.fit(encoder, [helsinki], [pl.Series(labels(len(helsinki.pieces)))])
