"""The paper's baselines, and SaRNSAGE itself, from torch-geometric's layers.

Each takes a HetSemNet to embeddings, so Waylore's own batches, loss and MLP serve for all.
"""

import torch
from torch import nn
from torch_geometric.nn import GAT, GCN, GraphSAGE, HANConv, SimpleConv

from waylore.roads.semantic.network import link_shares, row_sums

HOMOGENEOUS = {"GCN": (GCN, {}), "GAT": (GAT, {"heads": 4}), "GraphSAGE": (GraphSAGE, {})}
EDGE_TYPES = [("road", "is", "road"), ("road", "meets", "road"), ("context", "near", "road")]


def road_edges(net):
    return torch.stack([net.neighbours, torch.repeat_interleave(net.road_offsets.diff())])


def context_edges(net):
    return torch.stack([net.link_text, net.link_road])


def sa_mean(net):
    """A road's attributes beside the mean of its context's vectors."""
    pooled = row_sums(net.texts, net.link_text, net.link_offsets, link_shares(net))
    return torch.cat([net.attributes, pooled], 1)


class Homogeneous(nn.Module):
    """A network on the roads alone, which start from `sa_mean`."""

    def __init__(self, name, attributes, text_width, width, layers):
        super().__init__()
        kind, options = HOMOGENEOUS[name]
        self.network = kind(attributes + text_width, width, layers, **options)

    def forward(self, net):
        return self.network(sa_mean(net), road_edges(net))


class SaHAN(nn.Module):
    """Attention within and between edge types. Loops let a road keep its own attributes."""

    def __init__(self, attributes, text_width, width, layers):
        super().__init__()
        self.layers = nn.ModuleList(
            HANConv(
                {"road": width if depth else attributes, "context": text_width},
                width,
                (["road", "context"], EDGE_TYPES),
                heads=4,
            )
            for depth in range(layers)
        )

    def forward(self, net):
        loops = torch.arange(len(net.attributes)).expand(2, -1)
        edges = dict(zip(EDGE_TYPES, [loops, road_edges(net), context_edges(net)], strict=True))
        state = net.attributes
        for layer in self.layers:
            state = layer({"road": state, "context": net.texts}, edges)["road"]
        return state


class PlainSaRNSAGE(nn.Module):
    """Waylore's network and weights as the paper puts it: three means, concatenated and updated."""

    def __init__(self, network):
        super().__init__()
        self.layers, self.mean, self.weighted = network.layers, SimpleConv("mean"), SimpleConv()

    def forward(self, net):
        roads, links, shares = road_edges(net), context_edges(net), link_shares(net)
        size = len(net.texts), len(net.attributes)
        raw, state = self.weighted((net.texts, None), links, shares, size), net.attributes
        for depth, layer in enumerate(self.layers):
            context = self.weighted((layer.message(net.texts).relu(), None), links, shares, size)
            joined = torch.cat([state, self.mean(state, roads), context, raw], 1)
            maps = layer.from_self, layer.from_roads, layer.from_context, layer.from_raw
            weight = torch.cat([part.weight for part in maps], 1)
            update = layer.norm(nn.functional.linear(joined, weight, layer.from_self.bias)).relu()
            state = state + update if depth else update
        return state
