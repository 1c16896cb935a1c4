"""The encoder: a token's features, place and embeddings, through an MLP and an LSTM.

In shapes, B counts sequences and N tokens; D is the width. The attribute names of these modules
are the names of the weights in saved models.
"""

from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from waylore._core import ragged
from waylore._core.arrays import Array, Ints
from waylore.engines.trajcogn.compact.inputs import Batch, mixed
from waylore.engines.trajcogn.config import CompactParams
from waylore.engines.trajcogn.hardware import device, precision
from waylore.engines.trajcogn.layers import FOURIER_FEATURES, fourier_features

LOCAL_WEIGHTS = ("encoder.place.weight", "encoder.ends.weight")
"""With the table, the weights that mean nothing in another city."""
_ROW_MULTIPLE, _LENGTH_MULTIPLE, _BATCH_MULTIPLE = 512, 4, 8
"""oneDNN compiles a kernel for each shape, so training pads to a few shapes."""
_ANYWHERE_SHARE = 0.05
"""Of training sequences, which get no places or embeddings, as if from another city."""


class Sizes(NamedTuple):
    """The sizes that depend on the data. The field names are keys in saved models."""

    keys: int
    features: int
    context: int


def tensor(values: Array) -> Tensor:
    """On the device. Complex numbers get a last axis of two, and all floats become float32."""
    found = torch.from_numpy(np.ascontiguousarray(values))
    found = torch.view_as_real(found) if found.is_complex() else found
    return (found.float() if found.is_floating_point() else found).to(device())


def uniform(*parts: Array | int) -> Array:
    """Random numbers from 0 to 1 that depend only on these integers and on torch's seed.

    So an example is treated alike whichever process, or shard of a batch, it falls to.
    """
    return (mixed(int(torch.randint(2**62, ())), *parts) >> np.uint64(40)).astype(
        np.float32
    ) / 2**24


def reduced_precision(module: nn.Module) -> torch.autocast:
    """bfloat16 in training only: its rounding would make an answer depend on its batch.

    A GPU keeps float32, in which a network of this size is not what limits it.
    """
    is_on = module.training and device().type == "cpu" and precision() == torch.bfloat16
    return torch.autocast("cpu", torch.bfloat16, is_on)


def _padded(values: Tensor, module: nn.Module) -> Tensor:
    if not module.training:
        return values
    multiple = min(_ROW_MULTIPLE, 1 << max(len(values).bit_length() - 3, 0))
    return nn.functional.pad(values, (0, 0, 0, -len(values) % multiple))


class Head(nn.Module):
    """A two-layer MLP whose outputs start at zero."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(inputs, width), nn.Linear(width, outputs)
        nn.init.zeros_(self.second.weight)
        nn.init.zeros_(self.second.bias)

    def forward(self, *inputs: Tensor) -> Tensor:
        """[N, any] each, to [N, outputs] in float32."""
        joined = torch.cat([part.to(inputs[0].dtype) for part in inputs], 1)
        with reduced_precision(self):
            outputs: Tensor = self.second(nn.functional.silu(self.first(_padded(joined, self))))
        return outputs[: len(joined)].float()


class Recurrent(nn.Module):
    """An LSTM, from [B, L, D] to the same."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTM(width, width, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.cell(tokens)[0]  # type: ignore[no-any-return]


def in_buckets(core: nn.Module, tokens: Tensor, counts: Ints) -> Tensor:
    """Run a causal module on each sequence of [N, D], padded among those of a like length."""
    if len(counts) == 1 and not core.training:
        return cast(Tensor, core(tokens[None])[0])
    starts, bucket = ragged.offsets_from(counts)[:-1], np.ceil(np.log2(np.maximum(counts, 8)))
    home, grids, size = np.zeros(len(counts), np.int64), [], 0
    for number in np.unique(bucket):
        rows = np.flatnonzero(bucket == number)
        length = -(-counts[rows].max() // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
        home[rows] = size + length * np.arange(len(rows))
        rows = (
            np.resize(rows, -(-len(rows) // _BATCH_MULTIPLE) * _BATCH_MULTIPLE)
            if len(rows) > 4
            else rows
        )
        grids.append(starts[rows, None] + np.minimum(np.arange(length), counts[rows, None] - 1))
        size += grids[-1].size
    padded = tokens.index_select(0, tensor(np.concatenate([grid.ravel() for grid in grids])))
    parts = zip(torch.split(padded, [grid.size for grid in grids]), grids, strict=True)
    states = [core(part.view(*grid.shape, -1)).flatten(0, 1) for part, grid in parts]
    read = np.zeros(len(tokens), np.int64)
    read[: counts.sum()] = ragged.spans(home, counts)[1]
    return torch.cat(states).index_select(0, tensor(read))


def sums(values: Tensor, counts: Ints) -> Tensor:
    """[N, ...] to [B, ...] in float32."""
    owner = tensor(np.repeat(np.arange(len(counts)), counts))
    totals = torch.zeros(len(counts), *values.shape[1:], device=values.device)
    return totals.index_add(0, owner, values.float())


class SequenceEncoder(nn.Module):
    """A state for each token, from that token, those before it and its sequence's context."""

    def __init__(self, params: CompactParams, sizes: Sizes) -> None:
        super().__init__()
        self.params, self.sizes, width, narrow = params, sizes, params.width, params.table_width
        self.table = nn.Parameter(torch.zeros(sizes.keys, narrow))
        self.token = nn.Linear(sizes.features + narrow, width)
        self.context = nn.Linear(sizes.context + narrow, width)
        self.place = nn.Linear(FOURIER_FEATURES, width, bias=False)
        self.ends = nn.Linear(2 * FOURIER_FEATURES, width, bias=False)
        nn.init.zeros_(self.place.weight)
        nn.init.zeros_(self.ends.weight)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.core: nn.Module = Recurrent(width)

    def forward(self, batch: Batch) -> Tensor:
        """[N, D]."""
        batch, gain = (
            (self._dropped(batch), 1.0) if self.training else (batch, 1 - self.params.dropout)
        )
        owner, size = np.repeat(np.arange(len(batch.counts)), batch.counts), len(batch.place)
        keys = np.concatenate([batch.keys.ravel(), batch.context_keys.ravel()])
        # One look-up, since each has a gradient as large as the table.
        found = nn.functional.embedding(tensor(keys), self.table, 0) * (
            gain * self.params.table_gain
        )
        by_token, by_sequence = torch.split(found, [batch.keys.size, batch.context_keys.size])
        by_token = by_token.view(*batch.keys.shape, -1).sum(1)
        by_sequence = by_sequence.view(*batch.context_keys.shape, -1).sum(1)
        own = _padded(torch.cat([tensor(batch.features), by_token], 1), self)
        place = fourier_features(_padded(tensor(batch.place), self))
        context = self.context(torch.cat([tensor(batch.context), by_sequence], 1))
        context = context + self.ends(fourier_features(tensor(batch.ends)).flatten(1)) / 4  # [B, D]
        owner = np.pad(owner, (0, len(own) - size))
        with reduced_precision(self):
            tokens = self.token(own) + self.place(place)
            tokens = tokens + context.index_select(0, tensor(owner)).to(tokens.dtype)
            tokens = tokens + self.mlp(tokens)
            states: Tensor = tokens + 2 * in_buckets(self.core, tokens, batch.counts).to(
                tokens.dtype
            )
        return states[:size]

    def _dropped(self, batch: Batch) -> Batch:
        """Without some embeddings, which would otherwise memorise single trips."""
        local = uniform(batch.rows) >= _ANYWHERE_SHARE
        _, number = ragged.spans(batch.rows << 20, batch.counts)
        kept = uniform(number[:, None], np.arange(batch.keys.shape[1])) >= self.params.dropout
        here = np.repeat(local, batch.counts)
        columns = np.maximum(
            np.arange(batch.context_keys.shape[1]), 1
        )  # a driver's two go together
        named = uniform(batch.rows[:, None], columns) >= self.params.dropout
        return batch._replace(
            keys=batch.keys * (kept & here[:, None]),
            place=np.where(here, batch.place, np.nan),
            ends=np.where(local[:, None], batch.ends, np.nan),
            context_keys=batch.context_keys * (named & local[:, None]),
        )
