"""Protocol Buffers messages, decoded thousands at a time into columns."""

from typing import NamedTuple

import numpy as np

from waylore import ragged
from waylore.arrays import Array, Ints
from waylore.compiled import lean_kernel


class DamageError(Exception):
    """Bytes that do not follow their format."""


class Spans(NamedTuple):
    """Stretches of a buffer."""

    start: Ints
    end: Ints


class Messages:
    """The fields of many messages of one type. A field is named by its number in the schema."""

    def __init__(self, data: bytes, spans: Spans | None = None) -> None:
        start, end = spans or (np.zeros(1, np.int64), np.full(1, len(data)))
        self._data = data
        self._count = len(start)
        table = np.empty((4, 0), np.int64)
        found = 8 * self._count  # a guess
        while found > table.shape[1]:
            table = np.empty((4, found), np.int64)
            found = _find_fields(np.frombuffer(data, np.uint8), start, end, table)
        if found < 0:
            raise DamageError("a field runs past the end of its message")
        self._owner, self._field, self._start, self._end = table[:, :found]

    def __len__(self) -> int:
        return self._count

    def spans(self, field: int) -> Spans:
        """Where each occurrence of a field lies in the buffer."""
        chosen = self._field == field
        return Spans(self._start[chosen], self._end[chosen])

    def blobs(self, field: int) -> list[bytes]:
        """Each occurrence of a string or bytes field."""
        return [self._data[start:end] for start, end in zip(*self.spans(field), strict=True)]

    def messages(self, field: int) -> "Messages":
        """The messages nested in these under a field."""
        return Messages(self._data, self.spans(field))

    def lists(self, field: int, *, deltas: bool = False) -> tuple[Ints, Ints]:
        """A repeated integer field, as offsets by message and values.

        With `deltas`, each stored value is the zigzag-coded difference from the one before.
        """
        start, end = self.spans(field)
        values = np.empty(int((end - start).sum()), np.int64)
        counts = np.zeros(len(self), np.int64)
        owner = self._owner[self._field == field]
        data = np.frombuffer(self._data, np.uint8)
        found = _read_integers(data, start, end, owner, deltas, values, counts)
        if found < 0:
            raise DamageError("a number runs past the end of its field")
        return ragged.offsets_from(counts), values[:found]

    def integers(self, field: int, default: int = 0, *, zigzag: bool = False) -> Ints:
        """A single integer field of each message."""
        offsets, values = self.lists(field, deltas=zigzag)
        found = np.full(len(self), default, np.int64)
        given = offsets[1:] > offsets[:-1]
        found[given] = values[offsets[:-1][given]]
        return found


@lean_kernel
def _varint(data: Array, at: int, end: int) -> tuple[int, int]:
    """A base-128 number and the position after it, which is past `end` if it is cut short."""
    value, shift = 0, 0
    while at < end and shift < 64:
        byte = np.int64(data[at])
        value |= (byte & 127) << shift  # type: ignore[assignment]
        at += 1
        if byte < 128:
            return value, at
        shift += 7
    return 0, end + 1


@lean_kernel
def _find_fields(data: Array, starts: Ints, ends: Ints, table: Ints) -> int:
    """Count the fields, or give -1. Note each one's message, number, start and end if it fits."""
    found = 0
    for message in range(len(starts)):
        at, end = starts[message], ends[message]
        while at < end:
            key, start = _varint(data, at, end)
            wire_type = key & 7
            if wire_type == 0:
                at = _varint(data, start, end)[1]
            elif wire_type == 2:
                size, start = _varint(data, start, end)
                at = start + size if 0 <= size <= end else end + 1
            elif wire_type == 1 or wire_type == 5:
                at = start + (8 if wire_type == 1 else 4)
            else:
                return -1
            if at > end:
                return -1
            if found < table.shape[1]:
                table[0, found], table[1, found] = message, key >> 3
                table[2, found], table[3, found] = start, at
            found += 1
    return found


@lean_kernel
def _read_integers(
    data: Array, starts: Ints, ends: Ints, owner: Ints, deltas: bool, values: Ints, counts: Ints
) -> int:
    """Fill `values` from the spans and `counts` by message; the total, or -1."""
    found = 0
    total = 0
    for span in range(len(starts)):
        at, end, before = starts[span], ends[span], found
        if counts[owner[span]] == 0:
            total = 0
        while at < end:
            value, at = _varint(data, at, end)
            if deltas:
                total += ((value >> 1) & 0x7FFF_FFFF_FFFF_FFFF) ^ -(value & 1)
                value = total
            values[found] = value
            found += 1
        if at > end:
            return -1
        counts[owner[span]] += found - before
    return found
