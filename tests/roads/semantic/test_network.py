import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from waylore._core import ragged
from waylore.roads.semantic.encoder import epoch_batches, seeded, subgraph
from waylore.roads.semantic.network import HetSemNet, SaRNSAGE
from waylore.roads.semantic.objectives import (
    LOSSES,
    ContextLoss,
    connected_pairs,
    unconnected_pairs,
)

SEEDS = st.integers(0, 10**6)


def random_net(seed):
    """A net in which some roads have no neighbours or no context, and its adjacency."""
    random = np.random.default_rng(seed)
    roads = random.integers(1, 50)
    adjacent = np.triu(random.random((roads, roads)) < 0.06, 1)
    adjacent |= adjacent.T
    offsets = ragged.offsets_from(random.integers(0, 4, roads))
    arrays = (
        random.standard_normal((roads, 2), np.float32),
        ragged.offsets_from(adjacent.sum(axis=1)),
        adjacent.nonzero()[1].copy(),
        random.standard_normal((5, 6), np.float32),
        offsets,
        random.integers(0, 5, offsets[-1]),
        random.random(offsets[-1], np.float32),
        random.integers(0, 20, roads),
        random.standard_normal((roads, 1), np.float32),
    )
    return HetSemNet(*map(torch.from_numpy, arrays)), torch.from_numpy(adjacent)


def as_in_the_paper(network, net, adjacent):
    """Three means for each road, concatenated and updated, in dense matrices."""
    weights = (net.link_road == torch.arange(len(adjacent))[:, None]) * net.link_decay
    weights, texts = weights / (1 + weights.sum(1, keepdim=True)), net.texts[net.link_text]
    roads, state = adjacent / adjacent.sum(1, keepdim=True).clamp(min=1), net.inputs
    for depth, layer in enumerate(network.layers):
        parts = [state, roads @ state, weights @ layer.message(texts).relu(), weights @ texts]
        maps = layer.from_self, layer.from_roads, layer.from_context, layer.from_raw
        update = torch.cat(parts, 1) @ torch.cat([part.weight for part in maps], 1).T
        state = layer.norm(update + layer.from_self.bias).relu() + (state if depth else 0)
    return state


@given(SEEDS)
def test_outputs_and_gradients_are_those_of_the_plain_formula(seed):
    net, adjacent = random_net(seed)
    with seeded(seed):
        network = SaRNSAGE(3, 6, 8, 2)
    results = [
        (output, *torch.autograd.grad(output.square().mean(), list(network.parameters())))
        for output in (network(net), as_in_the_paper(network, net, adjacent))
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@given(SEEDS)
def test_a_closed_gate_is_the_same_as_no_context(seed):
    net, _ = random_net(seed)
    bare = net._replace(
        link_offsets=net.link_offsets * 0,
        link_text=net.link_text[:0],
        link_decay=net.link_decay[:0],
    )
    network = SaRNSAGE(3, 6, 8, 2)
    torch.testing.assert_close(network(net, torch.zeros(len(net.link_text))), network(bare))


@given(SEEDS)
def test_positive_pairs_are_connected_and_negative_ones_are_not(seed):
    net, adjacent = random_net(seed)
    with seeded(seed):
        (roads, partners), (others, apart) = connected_pairs(net), unconnected_pairs(net)
    assert adjacent[roads, partners].all()
    assert len(roads) == adjacent.any(1).sum()
    assert torch.equal(apart == 0, (adjacent | torch.eye(len(adjacent), dtype=bool))[:, others])


@given(SEEDS)
def test_a_batch_keeps_its_roads_context_and_the_connections_among_them(seed):
    net, adjacent = random_net(seed)
    roads = np.arange(0, len(adjacent), 2)
    part = subgraph(net, roads)
    pairs = torch.stack([torch.repeat_interleave(part.road_offsets.diff()), part.neighbours], 1)
    assert torch.equal(pairs, adjacent[roads][:, roads].nonzero())
    assert torch.equal(part.texts[part.link_text], net.texts[net.link_text[net.link_road % 2 == 0]])


def test_the_context_loss_hides_whole_streets_and_asks_for_them():
    (net, _), seen = random_net(0), []
    criterion = ContextLoss(3, 3).requires_grad_(False)
    criterion.reconstruct.weight[:], criterion.reconstruct.bias[:] = torch.eye(3), 0
    with seeded(0):
        loss = criterion(lambda shown: seen.append(shown) or shown.inputs, net)
    hidden = (seen[0].attributes == 0).all(1)
    assert 0 < hidden.sum() < len(hidden) / 2
    assert not set(net.street[hidden].tolist()) & set(net.street[~hidden].tolist())
    torch.testing.assert_close(loss, (net.inputs - seen[0].inputs).square().mean())


@pytest.mark.parametrize("objective", LOSSES)
def test_a_step_runs_on_the_device_of_the_weights(objective):
    """The meta device stands in for a GPU: it too refuses to be mixed with main memory."""
    network, criterion = SaRNSAGE(3, 6, 8, 2).to("meta"), LOSSES[objective](3, 8).to("meta")
    criterion(network, random_net(0)[0]).backward()
    assert all(weight.grad.is_meta for weight in network.parameters())


def test_an_epoch_has_every_road_once():
    random = np.random.default_rng(0)
    parts = epoch_batches(random.integers(0, 70, 5000), random)
    assert len(parts) == 3
    assert sorted(np.concatenate(parts)) == list(range(5000))
