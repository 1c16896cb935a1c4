from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

from tests import maps
from waylore._core.geometry import Box
from waylore.city import ROAD_CLASSES
from waylore.errors import InputError, ModelError
from waylore.roads.graph import road_graph
from waylore.roads.labels import is_street
from waylore.roads.semantic import Encoder, Settings, evaluate_encoder, inputs
from waylore.roads.semantic.encoder import seeded, train
from waylore.roads.semantic.objectives import ContextLoss

QUICK = Settings(steps=10, width=16)


def test_real_texts_and_training_bring_connected_roads_together(helsinki):
    def closeness(steps):
        """How often a road is nearer a neighbour than a road at random."""
        settings = Settings(steps=steps, width=32, objective="paper")
        rows = Encoder.fit([helsinki], settings).embed(helsinki)
        road, neighbour = road_graph(helsinki).edges
        other = np.random.default_rng(0).permutation(neighbour)
        near, far = (np.linalg.norm(rows[road] - rows[to], axis=1) for to in (neighbour, other))
        return (near < far).mean()

    assert closeness(60) > max(closeness(1), 0.9)


def test_a_hidden_street_is_predicted_from_its_pois(words, read):
    """Streets that touch no other, where only the kind of POI tells the limit."""
    town, limits = maps.Map(), np.random.default_rng(0).choice([30, 70], 120)
    for row, limit in enumerate(limits):
        town.road([(0, 400 * row), (100, 400 * row)], maxspeed=str(limit))
        town.node((50, 400 * row + 10), amenity="school" if limit == 30 else "fuel")
    city = read(town)
    encoder = Encoder.fit([city], replace(QUICK, steps=1))
    net, column = encoder.net(city), encoder.scales.columns.index("limit")
    with seeded(0):
        criterion = ContextLoss(net.inputs.shape[1], QUICK.width)
        both = torch.nn.ModuleList([encoder.network.requires_grad_(), criterion])
        train(both, (criterion(encoder.network, net) for _ in range(80)), 80, 1e-2, "Training")
    hidden = net._replace(attributes=0 * net.attributes, surroundings=0 * net.surroundings)
    guess = criterion.reconstruct(encoder.network(hidden))[:, column]
    assert torch.equal(guess > guess.mean(), net.attributes[:, column] > 0)


def test_a_cleared_limit_leaves_no_trace_in_the_embeddings(words, helsinki):
    pieces = helsinki.pieces.with_columns(maxspeed_kmh=pl.lit(None, pl.Float32))
    cleared = replace(helsinki, pieces=pieces)
    network = helsinki.network._replace(speed_mps=np.ones_like(helsinki.network.speed_mps))
    untagged = replace(cleared, network=network, pieces=pieces.with_columns(maxspeed=None))
    first, second = (Encoder.fit([city], QUICK).embed(city) for city in (cleared, untagged))
    np.testing.assert_array_equal(first, second)


def test_a_seed_repeats_a_run_and_leaves_torch_as_it_was(words, town):
    state = torch.get_rng_state()
    first, again, other = (Encoder.fit([town], QUICK, seed).embed(town) for seed in (1, 1, 2))
    assert first.shape == (len(town.pieces), 16)
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_the_class_tag_is_not_an_input(words, helsinki):
    encoder, streets = Encoder.fit([helsinki], QUICK), np.repeat(is_street(helsinki), 2)
    network = helsinki.network._replace(
        road_class=np.where(streets, ROAD_CLASSES.index("unknown"), helsinki.network.road_class),
        speed_mps=np.ones_like(helsinki.network.speed_mps),
    )
    pieces = helsinki.pieces.with_columns(highway=pl.lit("road"), link=False, oneway=False)
    untagged = replace(helsinki, network=network, pieces=pieces)
    np.testing.assert_array_equal(encoder.embed(helsinki), encoder.embed(untagged))


def test_far_from_the_edge_a_crop_changes_nothing(words, helsinki, read):
    town = maps.Map()
    random = np.random.default_rng(0)
    for east in range(0, 12_000, 100):
        for north in range(0, 400, 100):
            limit = str(random.choice([30, 50, 70]))
            town.road([(east, north), (east + 100, north)], name=f"Row {north}", maxspeed=limit)
            town.road([(east, north), (east, north + 100)])
            town.node((east + 30, north + 40), amenity=str(random.choice(["cafe", "bank", "bar"])))
    whole = read(town)
    crop = read(town, around=Box(*maps.degrees(3000, -100), *maps.degrees(13_000, 600)))
    encoder = Encoder.fit([helsinki], replace(QUICK, samples=4))

    def far_east(city):
        graph = road_graph(city)
        lon, _ = graph.frame.to_degrees(graph.east_m, graph.north_m)
        pieces = np.flatnonzero(lon > maps.degrees(8020, 0)[0])
        return encoder.embed(city)[pieces[np.argsort(city.network.segment_id[2 * pieces])]]

    assert len(crop) < len(whole) * 0.9
    np.testing.assert_allclose(far_east(whole), far_east(crop), atol=1e-4)


def test_a_city_without_pois_needs_no_text_model(words, town, monkeypatch):
    encoder, bare = Encoder.fit([town], QUICK), replace(town, pois=town.pois.clear())
    with_pois = encoder.embed(town)
    monkeypatch.delattr(inputs, "embed_texts")
    assert np.isfinite(encoder.embed(bare)).all()
    assert not np.allclose(encoder.embed(bare), with_pois)
    unaware = Encoder.fit([bare], QUICK)
    np.testing.assert_array_equal(unaware.embed(town), unaware.embed(bare))


@pytest.mark.parametrize("highway", ["residential", "service"])
def test_one_road_is_enough(words, read, town, highway):
    lane = maps.Map()
    lane.road([(0, 0), (100, 0)], highway=highway)
    city = read(lane)
    for cities in ([city], [town, city]):
        assert np.isfinite(Encoder.fit(cities, QUICK).embed(city)).all()


@pytest.mark.parametrize("settings", [{"samples": 0}, {"samples": 8}, {"objective": "paper"}])
def test_a_saved_encoder_gives_the_same_rows(words, town, helsinki, tmp_path, settings):
    encoder = Encoder.fit([town], replace(QUICK, **settings))
    encoder.save(tmp_path / "model")
    loaded = Encoder.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.embed(helsinki), encoder.embed(helsinki))
    (tmp_path / "model/weights.safetensors").write_bytes(b"cut short")
    with pytest.raises(ModelError, match="damaged"):
        Encoder.load(tmp_path / "model")


def test_a_changed_text_model_is_refused(words, town, monkeypatch):
    encoder = Encoder.fit([town], QUICK)
    monkeypatch.setattr(inputs, "embed_texts", lambda texts, _: words(texts, "retrained"))
    with pytest.raises(ModelError, match="has changed"):
        encoder.embed(town)


@pytest.mark.parametrize(
    "wrong",
    [
        {"radius_m": 5000},
        {"decay_m": float("nan")},
        {"samples": -1},
        {"width": 64.0},
        {"objective": "pairs"},
    ],
)
def test_settings_out_of_range_are_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        Settings(**wrong)


def test_evaluation_gives_a_row_for_each_model_split_city_and_k(words, read, town):
    city = read(maps.grid(22, 22, 200, main_every=4, pois=True))
    rows = pl.DataFrame(evaluate_encoder(city, {"town": town}, QUICK, samples=[1, 32]))
    assert rows.select("model", "samples", "split", "city").rows() == [
        ("sarnsage", 32, "random", None),
        ("gated", 32, "random", None),
        ("sarnsage", 32, "blocks", None),
        ("sarnsage", 32, "transfer", "town"),
        ("gated", 32, "blocks", None),
        ("gated", 32, "transfer", "town"),
        ("sarnsage", 1, "random", None),
        ("sarnsage", 1, "blocks", None),
    ]
    assert rows["pieces"][0] == pytest.approx(len(city.pieces) / 10, abs=1)
    assert rows.filter(pl.col("city").is_null())["macro_f1"].min() > 0.9


def test_a_map_too_small_to_split_is_refused(words, read):
    with pytest.raises(InputError, match="larger extract"):
        evaluate_encoder(read(maps.grid(2, 2)), settings=QUICK)
