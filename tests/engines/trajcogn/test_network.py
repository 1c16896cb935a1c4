"""The network's invariants, with real pretrained weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedModel

import waylore as wl
from waylore.engines.trajcogn import pretraining
from waylore.engines.trajcogn.backbone import _LLAMA_FAMILIES, load_backbone
from waylore.engines.trajcogn.config import PRESETS, Hyperparameters
from waylore.engines.trajcogn.examples import SpatialContext, poi_phrases, trip_examples
from waylore.engines.trajcogn.layers import Standardiser
from waylore.engines.trajcogn.network import NetworkSizes, build_network
from waylore.engines.trajcogn.prompts import HEADS, QUESTION, PromptDataset, pack
from waylore.engines.trajcogn.training import StoppingRule, Trainer, TrainingObjective
from waylore.tasks import Dataset

FAST = PRESETS["fast"]
PAPER = replace(PRESETS["paper"], layers=2)
SMOL = replace(PAPER, backbone="HuggingFaceTB/SmolLM2-135M-Instruct")
SUFFIX = " the destination is"
ROWS = np.arange(4)


@pytest.fixture(autouse=True)
def _float32(monkeypatch):
    monkeypatch.setattr("waylore.engines.trajcogn.network.precision", lambda: torch.float32)


@pytest.fixture(scope="module")
def data(simulation, helsinki):
    short = np.argsort(simulation.trips.fix_counts, kind="stable")[100:108]
    return Dataset(wl.match(simulation.trips.take(short), helsinki))


def build(params, data, outputs=1):
    backbone, space = load_backbone(params), SpatialContext.of(data, True)
    examples = trip_examples(data, space, params.points)
    sizes = NetworkSizes.of(examples, len(space.known), outputs, len(space.known) + 1)
    network = build_network(params, backbone, sizes, {}, examples)
    return network, PromptDataset(examples, params, backbone, SUFFIX)


def perturb(network):
    """As if trained: LoRA, the tables and the head start at zero."""
    torch.manual_seed(1)
    for weight in network.trainable():
        weight.detach().add_(0.02 * torch.randn_like(weight))


@pytest.mark.parametrize("params", [PAPER, SMOL], ids=["GPT-2", "SmolLM2"])
@torch.no_grad()
def test_packed_prompts_give_what_the_written_out_prompt_gives(params, data):
    (network, prompts), plain = build(params, data), load_backbone(params)
    batch, examples = prompts.batch(ROWS, [QUESTION]), prompts.examples
    points = network.embedder(batch.points).split(examples.points.counts[ROWS].tolist())
    words, length = plain.model.get_input_embeddings().weight, 0
    for row, found in enumerate(network(batch).hidden):
        text = HEADS[examples.week_hour[row]] + examples.origin[row] + examples.destination[row]
        assert "o'clock, starts near: " in text
        opening, suffix = plain.tokenize([text + " passes through", SUFFIX])
        prompt = torch.cat([words[opening], points[row], words[suffix], network.task_token[None]])
        expected = plain.model(inputs_embeds=prompt[None]).last_hidden_state[0, -1]
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)
        length += len(prompt)
    assert network.encoder.packed
    assert len(batch.source) <= length - 3 * 4  # "The trajectory happened on" is there once


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=6))
def test_packing_keeps_each_distinct_prefix_once(prompts):
    table = np.array([prompt + [-1] * (5 - len(prompt)) for prompt in prompts])
    grid, home = pack(table)
    prefixes = {tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}
    assert len(home) == len(prefixes)
    for row, prompt in enumerate(prompts):
        for column in range(len(prompt)):
            owner, place = divmod(home[grid[row, column]], 5)
            assert table[owner, : place + 1].tolist() == prompt[: column + 1]


@pytest.mark.parametrize("params", [FAST, PAPER], ids=["fast", "paper"])
@torch.no_grad()
def test_a_prediction_does_not_depend_on_its_batch(params, data):
    network, prompts = build(params, data)
    perturb(network)
    together = network(prompts.batch(ROWS[::-1], [QUESTION])).hidden.flip(0)
    alone = torch.cat([network(prompts.batch(ROWS[[n]], [QUESTION])).hidden for n in ROWS])
    torch.testing.assert_close(together, alone, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(alone[0], alone[1], atol=1e-2)


@pytest.mark.parametrize("params", [FAST, PAPER], ids=["fast", "paper"])
@torch.no_grad()
def test_pretraining_cannot_see_its_targets(params, data):
    network, prompts = build(params, data)
    perturb(network)
    one = prompts.examples.take(np.arange(1))
    count = one.points.counts[0]

    def states(examples):
        batch = PromptDataset(examples, params, backbone, "").batch(
            np.arange(1), pretraining.FORMATS
        )
        hidden = network(batch).hidden
        assert len(hidden) == count + len(batch.next_text)
        return hidden[:count], hidden[count:]

    def same(first, second):
        return [torch.allclose(a, b, atol=1e-3) for a, b in zip(first, second, strict=False)]

    backbone = load_backbone(params)
    points, text = states(one)
    channels, segments = one.points.channels.copy(), one.points.segments.copy()
    channels[3] += 1
    segments[one.points.segment_counts[:3].sum() :] = 0
    moved = one._replace(points=one.points._replace(channels=channels, segments=segments))
    # The state that predicts point 3 is unchanged, and the next one has read it.
    assert same(points, states(moved)[0])[:5] == [True] * 4 + [False]

    renamed = states(one._replace(origin=one.origin.str.replace(": ", ": Zoo, ")))
    lead = len(backbone.tokenize([" starts near:"])[0]) if params.whole_text else 0
    assert same(text, renamed[1])[: lead + 2] == [True] * (lead + 1) + [False]
    assert not any(same(points, renamed[0]))


def test_a_point_does_not_depend_on_later_fixes(data):
    trips, space = data.trips.take(np.arange(1)), SpatialContext.of(Dataset(data.trips), True)
    lon, time = trips.lon.copy(), trips.time.copy()
    lon[4:] += 0.01
    time[4:] += 100
    before, after = (
        trip_examples(Dataset(some), space, 120).points.channels
        for some in (trips, replace(trips, lon=lon, time=time))
    )
    np.testing.assert_array_equal(before[:4], after[:4])
    assert not np.allclose(before[4], after[4], equal_nan=True)


@pytest.mark.parametrize("params", [FAST, PAPER], ids=["fast", "paper"])
def test_the_pretraining_loss_pairs_each_state_with_what_follows_it(params, data):
    network, prompts = build(params, data, len(pretraining.TARGET_CHANNELS))
    batch = prompts.batch(ROWS[:2], pretraining.FORMATS)
    grid, home, read = batch.layout
    place = home[read[batch.queries]]
    points, text = len(batch.points.rank), len(batch.text.starts)
    following = batch.source[grid.ravel()[place + 1]]
    assert following[:points].tolist() == list(range(text, text + points))
    assert following[points:].tolist() == batch.next_text.tolist()
    pretraining.pretraining_loss(network, batch, params).backward()
    assert network.head.labels.grad.abs().sum() > 0


def test_it_overfits_by_lora_and_the_task_token_while_the_backbone_stays_frozen(data):
    params = Hyperparameters(without=("summary",))
    network, prompts = build(params, data)
    batch, targets = prompts.batch(ROWS, [QUESTION]), torch.tensor([1.0, -1.0, 0.5, 0.0])
    before = {name: weight.clone() for name, weight in network.named_parameters()}

    def loss(_=None):
        return (network.head(*network(batch))[0][:, 0] - targets).square().mean()

    objective = TrainingObjective(network.trainable(), 4, loss, 4, loss)
    list(Trainer(objective, params, 0).train(StoppingRule(0, 0, steps=70)))
    assert loss() < 0.01
    changed = {name for name, now in network.named_parameters() if not now.equal(before[name])}
    lora = {name for name in before if "lora_" in name}
    assert {name for name in changed if name.startswith("encoder.")} == lora != set()
    assert {"task_token", "embedder.projector.virtual", "embedder.segment.weight"} <= changed

    unmerged = network(batch).hidden
    network.encoder.merge_lora()
    torch.testing.assert_close(network(batch).hidden, unmerged, atol=1e-3, rtol=0)


def test_bfloat16_agrees_with_float32_and_can_be_trained(data):
    network, prompts = build(FAST, data)
    perturb(network)
    batch = prompts.batch(ROWS, [QUESTION])
    exact = network(batch).hidden
    network.encoder.cast_frozen(torch.bfloat16)
    rounded = network(batch).hidden
    assert 0 < ((rounded - exact).norm() / exact.norm()).item() < 0.02
    rounded[:, 0].sum().backward()
    assert all(weight.dtype == torch.float32 for weight in network.trainable())
    assert network.task_token.grad.abs().sum() > 0


def test_scales_hold_for_columns_with_regular_gaps_and_for_outliers():
    values = torch.randn(600_000, 2, generator=torch.Generator().manual_seed(0))
    values[::6, 0], values[::400, 1] = torch.nan, 1e6
    standard = Standardiser(2)
    standard.fit(values)
    torch.testing.assert_close(standard.gain, torch.ones(2), atol=0.05, rtol=0)


def tiny(kind, folder, **shape):
    shape = AutoConfig.for_model(kind, vocab_size=50257, num_hidden_layers=2, **shape)
    AutoModel.from_config(shape).save_pretrained(folder)
    AutoTokenizer.from_pretrained(FAST.backbone).save_pretrained(folder)
    return replace(PAPER, backbone=str(folder))


@pytest.mark.parametrize("family", ["gpt2", *_LLAMA_FAMILIES, "gpt_neox", "gemma2"])
@torch.no_grad()
def test_packing_and_pruning_change_no_hidden_state(family, data, tmp_path, monkeypatch):
    shape = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 32}
    if family not in ("gpt2", "gpt_neox"):
        shape |= {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
    params = tiny(family, tmp_path, **shape)
    packed, prompts = build(params, data)
    monkeypatch.setattr(PreTrainedModel, "is_backend_compatible", lambda _: False)
    padded, _ = build(params, data)
    assert packed.encoder.packed
    assert not padded.encoder.packed
    perturb(packed)
    perturb(padded)
    assert packed.own_state().keys() == padded.own_state().keys()
    for formats in ([QUESTION], pretraining.FORMATS):
        batch = prompts.batch(ROWS, formats)
        torch.testing.assert_close(packed(batch).hidden, padded(batch).hidden, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_family_with_attention_of_its_own_runs_on_padded_prompts(data, tmp_path):
    network, prompts = build(tiny("bloom", tmp_path, hidden_size=32, n_head=4), data)
    assert not network.encoder.packed
    together = network(prompts.batch(ROWS, [QUESTION])).hidden
    torch.testing.assert_close(together[2:3], network(prompts.batch(ROWS[2:3], [QUESTION])).hidden)


def test_a_model_that_is_not_causal_is_refused(data, tmp_path):
    params = tiny("deberta", tmp_path, hidden_size=32, num_attention_heads=4, intermediate_size=32)
    with pytest.raises(wl.InputError, match="not a causal language model"):
        build(params, data)


def test_the_nearest_pois_are_named_in_order_with_the_first_ones_address(helsinki):
    pois = helsinki.pois.drop_nulls(["name", "address"]).unique("lon", keep="none").sort("lon")
    poi = pois.row(len(pois) // 2, named=True)
    lon, lat = np.array([poi["lon"], poi["lon"] + 1]), np.full(2, poi["lat"])
    here, far = poi_phrases(helsinki, "ends", lon, lat)
    assert here.startswith(f" ends near: {poi['address']} {poi['name']}, ")
    assert here.count(",") >= 3
    assert far == ""
