"""What lies beyond a road's neighbours: the streets that cross it, its district and its POIs.

Two layers of a graph network see two junctions away. These means reach a kilometre or so, and are
computed once for a city, so that training does not pay for them at each step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from waylore._core.arrays import Floats
from waylore.city import City
from waylore.roads.semantic.inputs import ALONG, MAX_DEVIATIONS, SMOOTHING_STEPS, reciprocal
from waylore.roads.semantic.network import HetSemNet, link_shares, row_sums
from waylore.roads.streets import StreetNetwork, street_network

_TEXT_AXES = 16
_WALK_STEPS = (40, 160)
"""A random walk's steps for a quarter, and its further steps for a district."""
_CROSSING_STEPS = 20


class Surroundings(NamedTuple):
    """What is fitted on the training cities. The field names are keys in saved models."""

    text_axes: Floats
    """[text width, axes]: the principal axes of the context's vectors."""
    surroundings_mean: Floats
    surroundings_scale: Floats

    @classmethod
    def fit(
        cls, cities: Sequence[City], nets: Sequence[HetSemNet], columns: list[str]
    ) -> tuple["Surroundings", list[HetSemNet]]:
        """Also gives the nets with their surroundings, which are slow to measure twice."""
        axes = _text_axes(nets)
        raw = [_measure(*pair, columns, axes, None) for pair in zip(cities, nets, strict=True)]
        every = np.concatenate(raw)
        mean, deviation = (f(every, axis=0, dtype=float).astype("f4") for f in (np.mean, np.std))
        fitted = cls(axes, mean, reciprocal(deviation))
        return fitted, [fitted._attached(*pair) for pair in zip(nets, raw, strict=True)]

    def added(
        self, city: City, net: HetSemNet, columns: list[str], admitted: Tensor | None = None
    ) -> HetSemNet:
        """A whole city's net with its surroundings, from only the `admitted` context if given."""
        return self._attached(net, _measure(city, net, columns, self.text_axes, admitted))

    def with_own_context(self, net: HetSemNet, admitted: Tensor) -> HetSemNet:
        """With each road's own context mean taken anew, so that a gate gets its gradient."""
        context = _context(net, self.text_axes, admitted)
        walks = len(_WALK_STEPS)
        per_walk = (len(self.surroundings_mean) - len(SMOOTHING_STEPS)) // (1 + walks)
        end = len(self.surroundings_mean) - walks * per_walk
        own, surroundings = slice(end - context.shape[1], end), net.surroundings.clone()
        mean, scale = map(torch.tensor, (self.surroundings_mean[own], self.surroundings_scale[own]))
        surroundings[:, own] = ((context - mean) * scale).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        return net._replace(surroundings=surroundings)

    def _attached(self, net: HetSemNet, raw: Floats) -> HetSemNet:
        raw -= self.surroundings_mean
        raw *= self.surroundings_scale
        return net._replace(
            surroundings=torch.from_numpy(raw).clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        )


def _text_axes(nets: Sequence[HetSemNet]) -> Floats:
    """Each text weighs as much as its shares of all the roads' context."""
    moments = np.zeros((nets[0].texts.shape[1],) * 2)
    for net in nets:
        weight = np.bincount(net.link_text.numpy(), link_shares(net).numpy(), len(net.texts))
        moments += net.texts.numpy().T * weight @ net.texts.numpy()
    values, axes = np.linalg.eigh(moments)
    used = values > 1e-6 * values[-1]
    return np.ascontiguousarray((axes * used)[:, -_TEXT_AXES:], np.float32)


def _measure(
    city: City, net: HetSemNet, columns: list[str], axes: Floats, admitted: Tensor | None
) -> Floats:
    streets = street_network(city)
    along = [
        n for n, name in enumerate(columns) if name.startswith(f"{ALONG}{SMOOTHING_STEPS[0]}_")
    ]
    form, context = net.attributes[:, along].numpy(), _context(net, axes, admitted).numpy()
    parts = [_crossing(streets, form), _driveways(streets), context]
    values, walk = np.hstack([form, context]), _walk_matrix(streets)
    for steps in _WALK_STEPS:
        for _ in range(steps):
            values = walk @ values
            values += 1e-20  # or POIs fade into subnormal numbers, which are many times slower
        parts.append(values)
    return np.hstack(parts, dtype=np.float32)


def _context(net: HetSemNet, axes: Floats, admitted: Tensor | None) -> Tensor:
    """The mean of each road's context on the axes, and the logarithm of how much it has."""
    shares, table = link_shares(net, admitted), net.texts @ torch.from_numpy(axes)
    table = torch.cat([table, torch.ones(len(table), 1)], 1)
    pooled = row_sums(table, net.link_text, net.link_offsets, shares)
    return torch.cat([pooled[:, :-1], -(1 - pooled[:, -1:]).clamp(min=1e-6).log()], 1)


def _crossing(streets: StreetNetwork, form: Floats) -> Floats:
    """The mean form of the streets that meet a road's own, near the road."""
    road, other = streets.graph.edges
    meets = streets.kept[other] & (streets.stroke[road] != streets.stroke[other])
    met = csr_array(
        (np.ones(meets.sum(), np.float32), (road[meets], other[meets])), shape=streets.step.shape
    )
    sums = streets.spread(np.column_stack([met @ form, met.sum(axis=1)]), _CROSSING_STEPS)
    return np.asarray(sums[:, :-1] / (sums[:, -1:] + 0.1))


def _driveways(streets: StreetNetwork) -> Floats:
    """The logarithm of the service roads and paths that leave the street, per 100 m."""
    graph, (road, other) = streets.graph, streets.graph.edges
    counts = np.bincount(road[~streets.kept[other]], minlength=graph.size)
    both = np.column_stack([counts, graph.length_m / 100]).astype(np.float32)
    sums = (streets.spread(both, steps) for steps in SMOOTHING_STEPS)
    return np.column_stack([np.log(0.05 + one[:, 0] / one[:, 1]) for one in sums])


def _walk_matrix(streets: StreetNetwork) -> csr_array:
    """One step of a random walk that lingers on long pieces, and never leaves the streets."""
    road, other = streets.graph.edges
    allowed = streets.kept[other] | ~streets.kept[road]
    weights = csr_array(
        (np.ones(allowed.sum()), (road[allowed], other[allowed])), shape=streets.step.shape
    )
    weights += diags_array(0.3 + streets.graph.length_m / 100)
    return (diags_array(1 / weights.sum(axis=1)) @ weights).astype(np.float32).tocsr()
