"""Protocol Buffers messages, decoded thousands at a time into columns."""

import numpy as np

from waylore._core.arrays import Array, Ints
from waylore._core.jit import kernel, lean_kernel

_FIELD = np.dtype([("message", "i4"), ("number", "i4"), ("start", "i8"), ("end", "i8")])


class DamageError(Exception):
    """Bytes that do not follow their format."""


class Messages:
    """The fields of many messages of one type. A field is named by its number in the schema."""

    def __init__(self, data: bytes, spans: Ints | None = None) -> None:
        """`spans` holds each message's start and end in `data`; by default there is just one."""
        spans = np.array([[0, len(data)]], np.int64) if spans is None else spans
        self._data, self._bytes, self._count = data, np.frombuffer(data, np.uint8), len(spans)
        fields = np.empty(0, _FIELD)
        found = 8 * self._count  # a guess
        while found > len(fields):
            fields = np.empty(found, _FIELD)
            found = _find_fields(self._bytes, spans, fields)
        if found < 0:
            raise DamageError("a field runs past the end of its message")
        self._fields = fields[:found]

    def __len__(self) -> int:
        return self._count

    def spans(self, field: int) -> Ints:
        """The start and end of each occurrence of a field."""
        return _spans(self._fields, field)

    def blobs(self, field: int) -> list[bytes]:
        """Each occurrence of a string or bytes field."""
        return [self._data[start:end] for start, end in self.spans(field).tolist()]

    def messages(self, field: int) -> "Messages":
        """The messages nested in these under a field."""
        return Messages(self._data, self.spans(field))

    def lists(self, field: int, *, deltas: bool = False) -> tuple[Ints, Ints]:
        """A repeated integer field, as offsets by message and values.

        With `deltas`, each stored value is the zigzag-coded difference from the one before.
        """
        offsets, values, whole = _lists(self._bytes, self._fields, field, self._count, deltas)
        if not whole:
            raise DamageError("a number runs past the end of its field")
        return offsets, values

    def integers(self, field: int, default: int = 0, *, zigzag: bool = False) -> Ints:
        """A single integer field of each message."""
        return _singles(self._bytes, self._fields, field, self._count, default, zigzag)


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
def _signed(zigzag: int) -> int:
    return ((zigzag >> 1) & 0x7FFF_FFFF_FFFF_FFFF) ^ -(zigzag & 1)


@lean_kernel
def _find_fields(data: Array, spans: Ints, fields: Array) -> int:
    """Count the fields, or give -1, and note as many of them as there is room for."""
    found = 0
    for message in range(len(spans)):
        at, end = spans[message, 0], spans[message, 1]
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
            if found < len(fields):
                field = fields[found]
                field.message, field.number, field.start, field.end = message, key >> 3, start, at
            found += 1
    return found


@kernel
def _spans(fields: Array, number: int) -> Ints:
    spans, found = np.empty((len(fields), 2), np.int64), 0
    for field in fields:
        if field.number == number:
            spans[found, 0], spans[found, 1] = field.start, field.end
            found += 1
    return spans[:found]


@kernel
def _singles(
    data: Array, fields: Array, number: int, count: int, default: int, zigzag: bool
) -> Ints:
    values = np.empty(count, np.int64)
    for message in range(count):
        values[message] = default
    for field in fields:
        if field.number == number:
            value = _varint(data, field.start, field.end)[0]
            values[field.message] = _signed(value) if zigzag else value
    return values


@kernel
def _lists(
    data: Array, fields: Array, number: int, count: int, deltas: bool
) -> tuple[Ints, Ints, bool]:
    """Offsets, values, and whether all were whole."""
    room = 0
    for field in fields:
        room += field.end - field.start if field.number == number else 0
    offsets, values = np.empty(count + 1, np.int64), np.empty(room, np.int64)
    found, index, whole = 0, 0, True
    for message in range(count):
        offsets[message], total = found, 0
        while index < len(fields) and fields[index].message == message:
            field, index = fields[index], index + 1
            at, end = field.start, field.end
            while at < end and field.number == number:
                value, at = _varint(data, at, end)
                total = total + _signed(value) if deltas else value
                values[found], found = total, found + 1
            whole &= at <= end
    offsets[count] = found
    return offsets, values[:found], whole
