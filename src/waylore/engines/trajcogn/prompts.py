"""Examples laid out as prompts and packed into batches. All text is tokenised once, up front."""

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
from waylore.engines.trajcogn.backbone import Backbone, PackedLayout
from waylore.engines.trajcogn.config import Hyperparameters
from waylore.engines.trajcogn.examples import TripExamples
from waylore.engines.trajcogn.hardware import device
from waylore.engines.trajcogn.network import PointBatch, PromptBatch, TextBatch

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_TIMES = [f"on {day} at {hour} o'clock" for day in _WEEKDAYS for hour in range(24)]
HEADS = [f"The trajectory happened {time}," for time in (*_TIMES, "at an unknown time")]
"""The first phrase of a prompt, by hour of the week."""
PASSES_THROUGH = " passes through"
_BATCH_TOKENS = 2_000
"""When predicting: enough for full-speed matrix products, and few enough to stay in cache."""


class PromptPart(IntEnum):
    """The parts of a prompt, in their usual order. The first five are text."""

    HEAD = 0
    ORIGIN = 1
    DESTINATION = 2
    THROUGH = 3
    SUFFIX = 4
    POINTS = 5
    TASK = 6


class PromptFormat(NamedTuple):
    """The order of a prompt's parts, and where the hidden states are read."""

    parts: tuple[PromptPart, ...]
    predicted: tuple[PromptPart, ...] = ()
    """States are read before each token of these parts; if there are none, at the last token."""


OPENING = (PromptPart.HEAD, PromptPart.ORIGIN, PromptPart.DESTINATION)
TRAJECTORY = (PromptPart.THROUGH, PromptPart.POINTS)
QUESTION = PromptFormat((*OPENING, *TRAJECTORY, PromptPart.SUFFIX, PromptPart.TASK))


class PromptDataset:
    """Tokenised examples, from which any rows can be taken as a batch."""

    def __init__(
        self, examples: TripExamples, params: Hyperparameters, backbone: Backbone, suffix: str
    ) -> None:
        self.examples, self._device = examples, device()
        self._offsets = ragged.offsets_from(examples.points.counts)
        self._segment_offsets = ragged.offsets_from(examples.points.segment_counts)

        def same(text: str) -> pl.Series:
            return pl.repeat(text, len(self), eager=True)

        heads = pl.Series(HEADS).gather(examples.week_hour)
        pois = (examples.origin, examples.destination) if params.has("pois") else (same(""),) * 2
        through = same(PASSES_THROUGH if params.whole_text else "")
        texts = pl.concat([heads, *pois, through, same(suffix)])
        ranks = texts.rank("dense").to_numpy().astype(np.int64)
        self._phrases = ranks.reshape(PromptPart.POINTS, -1) - 1  # [text parts, examples]
        words = backbone.tokenize(texts.unique().sort().to_list())
        lengths = np.array([len(phrase) for phrase in words])
        self.words = np.fromiter(chain.from_iterable(words), np.int64)
        # A phrase is a list of tokens, and a token is a list of word pieces.
        if params.whole_text:
            self.words, self._tokens = np.unique(self.words, return_inverse=True)
            token_counts, word_counts = lengths, np.ones_like(self.words)
        else:
            token_counts, word_counts = lengths > 0, lengths[lengths > 0]
            self._tokens = np.arange(len(word_counts))
        self._token_offsets = ragged.offsets_from(token_counts)
        self._word_offsets = ragged.offsets_from(word_counts)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def sorted_batches(self) -> list[Ints]:
        """All rows, in batches whose prompts share prefixes as far as possible."""
        order = np.lexsort(self._phrases[::-1])
        lengths = np.diff(self._token_offsets)[self._phrases].sum(axis=0) + np.diff(self._offsets)
        bounds = ragged.batches(ragged.offsets_from(lengths[order]), _BATCH_TOKENS)
        return [order[first:end] for first, end in bounds]

    def batch(self, rows: Ints, formats: Sequence[PromptFormat]) -> PromptBatch:
        """These examples, once in each format."""
        spans = [ragged.take(self._token_offsets, phrases[rows]) for phrases in self._phrases]
        used = np.unique(np.concatenate([self._tokens[items] for _, items in spans]))
        point_offsets, points = ragged.take(self._offsets, rows)
        # Each part's lengths, and its tokens' indices among the batch's text, points and tasks.
        parts = [(np.diff(at), np.searchsorted(used, self._tokens[items])) for at, items in spans]
        parts.append((np.diff(point_offsets), len(used) + np.arange(len(points))))
        parts.append((np.ones_like(rows), len(used) + len(points) + np.arange(len(rows))))
        table, row, column = _lay_out(parts, formats)
        grid, home = pack(table)
        read, queries = np.unique(grid[row, column], return_inverse=True)
        following = np.pad(table, ((0, 0), (0, 1)), constant_values=-1)[row, column + 1]
        next_text = following[(following >= 0) & (following < len(used))]
        *_, places, features, targets = self.examples
        return PromptBatch(
            self._text(used),
            self._points(rows, point_offsets, points),
            PackedLayout(*self._tensors(grid, home, read)),
            *self._tensors(point_offsets[1:] - 1, features[rows], places[rows], targets[rows]),
            *self._tensors(table.ravel()[home], queries, next_text),
        )

    def _text(self, tokens: Ints) -> TextBatch:
        offsets, items = ragged.take(self._word_offsets, tokens)
        counts = np.diff(offsets)
        # The sum of n embeddings divided by the root of n has about the norm of one embedding.
        weights = np.repeat(1 / np.sqrt(counts, dtype=np.float32), counts)
        return TextBatch(*self._tensors(self.words[items], weights, offsets[:-1]))

    def _points(self, rows: Ints, offsets: Ints, points: Ints) -> PointBatch:
        every, trip = self.examples.points, ragged.owners(offsets)
        rank, week_hour = np.arange(len(trip)) - offsets[trip], self.examples.week_hour[rows][trip]
        weekday, hour = week_hour // 24, np.where(week_hour < 168, week_hour % 24, 24)
        segment_offsets, items = ragged.take(self._segment_offsets, points)
        segments = every.segments[items].astype(np.int64), every.weights[items], segment_offsets
        return PointBatch(*self._tensors(every.channels[points], rank, weekday, hour, *segments))

    def _tensors(self, *arrays: Array) -> list[Tensor]:
        return [torch.from_numpy(array).to(self._device) for array in arrays]


def _lay_out(
    parts: Sequence[tuple[Ints, Ints]], formats: Sequence[PromptFormat]
) -> tuple[Ints, Ints, Ints]:
    """A row of tokens for each prompt, padded with -1; and the rows and columns to read."""
    size, width = len(parts[0][0]), sum(counts.max() for counts, _ in parts)
    table = np.full((len(formats), size, width), -1)
    read = np.zeros(table.shape, bool)
    for number, (order, predicted) in enumerate(formats):
        start = np.zeros(size, np.int64)
        for part in order:
            counts, tokens = parts[part]
            offsets, column = ragged.spans(start, counts)
            table[number, ragged.owners(offsets), column] = tokens
            read[number, ragged.owners(offsets), column - 1] |= part in predicted
            start = start + counts
        read[number, np.arange(size), start - 1] |= not predicted
    table = table.reshape(-1, width)
    row, column = np.nonzero(read.reshape(-1, width))
    return table[:, : (table >= 0).sum(axis=1).max()], row, column


def pack(table: Ints) -> tuple[Ints, Ints]:
    """`PackedLayout.grid` and `home` for padded rows: one packed token for each distinct prefix."""
    order = np.lexsort(table.T[::-1])
    rows = table[order]
    new = rows >= 0
    new[1:] &= np.logical_or.accumulate(rows[1:] != rows[:-1], axis=1)
    grid = np.empty_like(table)
    grid[order] = np.maximum.accumulate(np.where(new, new.cumsum().reshape(new.shape) - 1, 0))
    row, column = np.nonzero(new)
    return grid, order[row] * table.shape[1] + column
