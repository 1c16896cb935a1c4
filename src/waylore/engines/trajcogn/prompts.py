"""Examples laid out as prompts, and packed into batches. All text is tokenised once, up front."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor

from waylore._core import ragged
from waylore._core.arrays import Array, Ints
from waylore.engines.trajcogn.backbone import Backbone
from waylore.engines.trajcogn.embedder import PointBatch
from waylore.engines.trajcogn.examples import Examples
from waylore.engines.trajcogn.hardware import device
from waylore.engines.trajcogn.network import Batch, TextBatch
from waylore.engines.trajcogn.packing import Layout
from waylore.engines.trajcogn.presets import Config
from waylore.engines.trajcogn.wording import HEADS, PASSES_THROUGH

_BATCH_TOKENS = 2_000
"""When predicting: enough for full-speed matrix products, and few enough to stay in cache."""


class Part(IntEnum):
    """The parts of a prompt, in their usual order. The first five are text."""

    HEAD = 0
    ORIGIN = 1
    DESTINATION = 2
    THROUGH = 3
    SUFFIX = 4
    POINTS = 5
    TASK = 6


class Form(NamedTuple):
    """An order of parts, and where the hidden states are read."""

    parts: tuple[Part, ...]
    foresee: tuple[Part, ...] = ()
    """Before each token of these parts; or, if there are none, at the very end."""


OPENING = (Part.HEAD, Part.ORIGIN, Part.DESTINATION)
TRAJECTORY = (Part.THROUGH, Part.POINTS)
QUESTION = Form((*OPENING, *TRAJECTORY, Part.SUFFIX, Part.TASK))


class Prompts:
    """Some examples, ready to be served in any order."""

    def __init__(self, examples: Examples, config: Config, backbone: Backbone, suffix: str) -> None:
        self.examples, self.device = examples, device()
        self.offsets = ragged.offsets_from(examples.points.counts)
        self.segment_offsets = ragged.offsets_from(examples.points.segment_counts)

        def same(text: str) -> pl.Series:
            return pl.repeat(text, len(self), eager=True)

        pois = (examples.origin, examples.destination) if config.has("pois") else (same(""),) * 2
        through = same(PASSES_THROUGH if config.whole_text else "")
        texts = pl.concat(
            [pl.Series(HEADS).gather(examples.week_hour), *pois, through, same(suffix)]
        )
        self.phrases = texts.rank("dense").to_numpy().astype(np.int64).reshape(Part.POINTS, -1) - 1
        words = backbone.tokens(texts.unique().sort().to_list())
        lengths = np.array([len(phrase) for phrase in words])
        self.words = np.fromiter(chain.from_iterable(words), np.int64)
        # Phrases are made of tokens, and tokens of words.
        if config.whole_text:
            self.words, self.tokens = np.unique(self.words, return_inverse=True)
            token_counts, word_counts = lengths, np.ones_like(self.words)
        else:
            token_counts, word_counts = lengths > 0, lengths[lengths > 0]
            self.tokens = np.arange(len(word_counts))
        self.token_offsets = ragged.offsets_from(token_counts)
        self.word_offsets = ragged.offsets_from(word_counts)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def in_runs(self) -> list[Ints]:
        """All rows, in batches whose prompts begin as much alike as can be."""
        order = np.lexsort(self.phrases[::-1])
        lengths = np.diff(self.token_offsets)[self.phrases].sum(axis=0) + np.diff(self.offsets)
        runs = ragged.batches(ragged.offsets_from(lengths[order]), _BATCH_TOKENS)
        return [order[first:end] for first, end in runs]

    def batch(self, rows: Ints, forms: Sequence[Form]) -> Batch:
        """These examples, once in each form."""
        spans = [ragged.take(self.token_offsets, phrases[rows]) for phrases in self.phrases]
        used = np.unique(np.concatenate([self.tokens[items] for _, items in spans]))
        point_offsets, points = ragged.take(self.offsets, rows)
        # Each part's tokens, by their numbers among the batch's text, points and task tokens.
        parts = [(np.diff(at), np.searchsorted(used, self.tokens[items])) for at, items in spans]
        parts.append((np.diff(point_offsets), len(used) + np.arange(len(points))))
        parts.append((np.ones_like(rows), len(used) + len(points) + np.arange(len(rows))))
        table, row, column = _lay_out(parts, forms)
        grid, home = _pack(table)
        read, asked = np.unique(grid[row, column], return_inverse=True)
        following = np.pad(table, ((0, 0), (0, 1)), constant_values=-1)[row, column + 1]
        _, _, _, _, places, facts, answers = self.examples
        return Batch(
            self._text(used),
            self._points(rows, point_offsets, points),
            Layout(*self._tensors(grid, home, read)),
            *self._tensors(point_offsets[1:] - 1, facts[rows], places[rows], answers[rows]),
            *self._tensors(table.ravel()[home]),
            *self._tensors(asked, following[(following >= 0) & (following < len(used))]),
        )

    def _text(self, tokens: Ints) -> TextBatch:
        offsets, items = ragged.take(self.word_offsets, tokens)
        counts = np.diff(offsets)
        # A sum of words over the root of their number is about as long as one word.
        weights = np.repeat(1 / np.sqrt(counts, dtype=np.float32), counts)
        return TextBatch(*self._tensors(self.words[items], weights, offsets[:-1]))

    def _points(self, rows: Ints, offsets: Ints, points: Ints) -> PointBatch:
        held, trip = self.examples.points, ragged.owners(offsets)
        week_hour = self.examples.week_hour[rows][trip]
        segment_offsets, items = ragged.take(self.segment_offsets, points)
        return PointBatch(
            *self._tensors(
                held.channels[points],
                np.arange(len(points)) - offsets[trip],
                week_hour // 24,
                np.where(week_hour < 168, week_hour % 24, 24),
                held.segments[items].astype(np.int64),
                held.weights[items],
                segment_offsets,
            )
        )

    def _tensors(self, *arrays: Array) -> list[Tensor]:
        return [torch.from_numpy(array).to(self.device) for array in arrays]


def _lay_out(parts: Sequence[tuple[Ints, Ints]], forms: Sequence[Form]) -> tuple[Ints, Ints, Ints]:
    """A row of tokens for each prompt, filled up with -1; and the rows and columns to read."""
    size, width = len(parts[0][0]), sum(counts.max() for counts, _ in parts)
    table, wanted = (
        np.full((len(forms), size, width), -1),
        np.zeros((len(forms), size, width), bool),
    )
    for number, form in enumerate(forms):
        start = np.zeros(size, np.int64)
        for part in form.parts:
            counts, tokens = parts[part]
            offsets, column = ragged.spans(start, counts)
            table[number, ragged.owners(offsets), column] = tokens
            wanted[number, ragged.owners(offsets), column - 1] |= part in form.foresee
            start = start + counts
        wanted[number, np.arange(size), start - 1] |= not form.foresee
    table = table.reshape(-1, width)
    row, column = np.nonzero(wanted.reshape(-1, width))
    return table[:, : (table >= 0).sum(axis=1).max()], row, column


def _pack(table: Ints) -> tuple[Ints, Ints]:
    """`Layout.grid` and `home`. A token that ends the same beginning in many rows counts once."""
    order = np.lexsort(table.T[::-1])
    rows = table[order]
    new = rows >= 0
    new[1:] &= np.logical_or.accumulate(rows[1:] != rows[:-1], axis=1)
    grid = np.empty_like(table)
    grid[order] = np.maximum.accumulate(np.where(new, new.cumsum().reshape(new.shape) - 1, 0))
    row, column = np.nonzero(new)
    return grid, order[row] * table.shape[1] + column
