"""A decoder that turns the blocks of an .osm.pbf file into columns.

osmium makes a Python object for each element and cannot filter by location, which is slow on a
large extract (see benchmarks/map_reading.py). Field numbers are those of the format's
fileformat.proto and osmformat.proto.
"""

import zlib
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Ints
from waylore._core.jit import kernel, lean_kernel

NODE, WAY, RELATION = 0, 1, 2
_PLAIN_NODES, _DENSE_NODES, _WAYS, _RELATIONS = 1, 2, 3, 4  # the fields of a PrimitiveGroup

_MAX_HEADER_BYTES = 64 << 10
_MAX_BLOCK_BYTES = 32 << 20

_FIELD = np.dtype([("message", "i4"), ("number", "i4"), ("start", "i8"), ("end", "i8")])


class OsmFormatError(Exception):
    """An OpenStreetMap file does not follow its format."""


class BlockSpan(NamedTuple):
    """The position of a block in its file, in bytes."""

    start: int
    size: int


class _BlockTags(NamedTuple):
    """The tags of a block's elements of one type. Keys and values index its string table."""

    owner: Ints
    key: Ints
    value: Ints


class _RelationMembers(NamedTuple):
    """The members of a block's relations. Roles index its string table."""

    offsets: Ints
    ref: Ints
    type: Ints
    role: Ints


class _ProtobufMessages:
    """Many Protocol Buffers messages of one type, with fields named by their schema numbers."""

    def __init__(self, data: bytes, spans: Ints | None = None) -> None:
        """`spans` holds each message's start and end in `data`; by default there is just one."""
        spans = np.array([[0, len(data)]], np.int64) if spans is None else spans
        self._data, self._bytes, self._count = data, np.frombuffer(data, np.uint8), len(spans)
        fields = np.empty(0, _FIELD)
        found = 8 * self._count  # an estimate; the loop repeats if it is too low
        while found > len(fields):
            fields = np.empty(found, _FIELD)
            found = _find_fields(self._bytes, spans, fields)
        if found < 0:
            raise OsmFormatError("a field runs past the end of its message")
        self._fields = fields[:found]

    def __len__(self) -> int:
        return self._count

    def spans(self, field: int) -> Ints:
        """The start and end of each occurrence of a field."""
        chosen = self._fields["number"] == field
        return np.column_stack([self._fields["start"][chosen], self._fields["end"][chosen]])

    def blobs(self, field: int) -> list[bytes]:
        """Each occurrence of a string or bytes field."""
        return [self._data[start:end] for start, end in self.spans(field).tolist()]

    def messages(self, field: int) -> "_ProtobufMessages":
        """The messages nested in these under a field."""
        return _ProtobufMessages(self._data, self.spans(field))

    def lists(self, field: int, *, deltas: bool = False) -> tuple[Ints, Ints]:
        """A repeated integer field, as offsets by message and values.

        With `deltas`, each stored value is the zigzag-coded difference from the one before.
        """
        offsets, values, complete = _decode_lists(
            self._bytes, self._fields, field, self._count, deltas
        )
        if not complete:
            raise OsmFormatError("a number runs past the end of its field")
        return offsets, values

    def integers(self, field: int, default: int = 0, *, zigzag: bool = False) -> Ints:
        """A single integer field of each message."""
        return _decode_integers(self._bytes, self._fields, field, self._count, default, zigzag)


def find_blocks(path: Path) -> list[BlockSpan]:
    """List a file's data blocks, and check that it is complete and its features are supported."""
    places, length = [], path.stat().st_size
    if not length:
        raise OsmFormatError("it is empty")
    with path.open("rb") as file:
        while file.tell() < length:
            header_size = int.from_bytes(file.read(4), "big")
            if not 0 < header_size <= _MAX_HEADER_BYTES:
                raise OsmFormatError("it is not in the PBF format")
            if file.tell() + header_size > length:
                raise OsmFormatError("it is cut short")
            header = _ProtobufMessages(file.read(header_size))
            place = BlockSpan(file.tell(), int(header.integers(3)[0]))
            if not 0 <= place.size <= min(length - place.start, _MAX_BLOCK_BYTES):
                raise OsmFormatError("it is cut short")
            if header.blobs(1) == [b"OSMData"]:
                places.append(place)
            elif header.blobs(1) == [b"OSMHeader"]:
                _check_features(_ProtobufMessages(_read_blob(path, place)))
            # The format tells readers to skip a block of any other type.
            file.seek(place.start + place.size)
    return places


class PrimitiveBlock:
    """A few thousand nodes, ways or relations. Each column is decoded only when it is asked for."""

    def __init__(self, path: Path, place: BlockSpan) -> None:
        self._data = _read_blob(path, place)
        self._block = _ProtobufMessages(self._data)
        self._groups = self._block.messages(2)
        self._elements = cache(self._groups.messages)

    def __len__(self) -> int:
        """The uncompressed size in bytes."""
        return len(self._data)

    def has(self, kind: int) -> bool:
        """Whether the block has elements of this kind, WAY or RELATION."""
        return len(self._groups.spans(_WAYS if kind == WAY else _RELATIONS)) > 0

    def ids(self, kind: int) -> Ints:
        if kind == NODE:
            return self._node_column(1)
        return self._elements(_WAYS if kind == WAY else _RELATIONS).integers(1)

    def _node_column(self, field: int) -> Ints:
        dense = self._elements(_DENSE_NODES).lists(field, deltas=True)[1]
        plain = self._elements(_PLAIN_NODES)
        return np.append(dense, plain.integers(field, zigzag=True)) if len(plain) else dense

    @cached_property
    def locations(self) -> tuple[Ints, Ints, Ints]:
        """The nodes' ids, longitudes and latitudes, in units of 100 nanodegrees."""
        ids, lon, lat = self.ids(NODE), self._node_column(9), self._node_column(8)
        if self.has(WAY) and len((ways := self._elements(_WAYS)).spans(9)):
            # Files with locations on ways may leave untagged nodes out.
            ids = np.append(ids, self.way_nodes[1])
            lon = np.append(lon, ways.lists(10, deltas=True)[1])
            lat = np.append(lat, ways.lists(9, deltas=True)[1])
        if not len(ids) == len(lon) == len(lat):
            raise OsmFormatError("nodes lack coordinates")
        return ids, self._in_units(lon, 20), self._in_units(lat, 19)

    def _in_units(self, stored: Ints, offset_field: int) -> Ints:
        granularity, offset = self._block.integers(17, 100), self._block.integers(offset_field)
        if granularity[0] == 100 and offset[0] == 0:
            return stored
        return (offset + granularity * stored) // 100  # from nanodegrees

    @cached_property
    def way_nodes(self) -> tuple[Ints, Ints]:
        """Offsets by way, and node ids."""
        return self._elements(_WAYS).lists(8, deltas=True)

    def members(self) -> _RelationMembers:
        relations = self._elements(_RELATIONS)
        offsets, ref = relations.lists(9, deltas=True)
        members = _RelationMembers(offsets, ref, relations.lists(10)[1], relations.lists(8)[1])
        if not len(ref) == len(members.type) == len(members.role):
            raise OsmFormatError("a relation's members lack types or roles")
        return members

    def tags(self, kind: int) -> _BlockTags:
        if kind != NODE:
            return _paired_tags(self._elements(_WAYS if kind == WAY else _RELATIONS))
        dense = self._elements(_DENSE_NODES)
        node_offsets = dense.lists(1)[0]
        offsets, items = dense.lists(10)
        parts = [
            _dense_tags(items[offsets[i] : offsets[i + 1]], node_offsets[i], node_offsets[i + 1])
            for i in range(len(dense))
        ]
        plain = _paired_tags(self._elements(_PLAIN_NODES))
        parts.append(plain._replace(owner=plain.owner + node_offsets[-1]))
        return _BlockTags(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    @cached_property
    def _strings(self) -> Ints:
        return self._block.messages(1).spans(1)

    def strings(self, indexes: Ints, convert: Callable[[str], object] = str) -> Array:
        """Entries of the string table, as objects. Each distinct one is converted once."""
        spans = self._strings
        if len(indexes) and not 0 <= indexes.min() <= indexes.max() < len(spans):
            raise OsmFormatError("a tag points outside its table of strings")
        used = np.flatnonzero(np.bincount(indexes))
        texts = (self._data[start:end] for start, end in spans[used].tolist())
        table = np.empty(len(spans), object)
        table[used] = [convert(_text(text)) for text in texts]
        return table[indexes]


def _check_features(header: _ProtobufMessages) -> None:
    for feature in set(header.blobs(4)) - {b"OsmSchema-V0.6", b"DenseNodes"}:
        raise OsmFormatError(f"it needs the feature {_text(feature)!r}")


def _read_blob(path: Path, place: BlockSpan) -> bytes:
    with path.open("rb") as file:
        file.seek(place.start)
        blob = _ProtobufMessages(file.read(place.size))
    if raw := blob.blobs(1):
        return raw[0]
    if not (packed := blob.blobs(3)):
        raise OsmFormatError("it is compressed with something other than zlib")
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(packed[0], _MAX_BLOCK_BYTES)
    except zlib.error as error:
        raise OsmFormatError("a block does not decompress") from error
    if not inflater.eof:
        raise OsmFormatError("a block does not decompress")
    return data


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise OsmFormatError(f"the text {data[:40]!r} is not UTF-8") from error


def _paired_tags(elements: _ProtobufMessages) -> _BlockTags:
    (offsets, keys), (value_offsets, values) = elements.lists(2), elements.lists(3)
    if not np.array_equal(offsets, value_offsets):
        raise OsmFormatError("a tag has no value")
    return _BlockTags(ragged.owners(offsets), keys, values)


def _dense_tags(items: Ints, first_node: int, end_node: int) -> _BlockTags:
    """Decode DenseNodes' tags: alternating keys and values, with a zero after each node."""
    # An empty value may also be written as zero. Unlike a delimiter it directly follows a key,
    # so it is the first zero after an odd number of strings.
    zeros = np.flatnonzero(items == 0)
    is_end = np.zeros(len(items), bool)
    is_end[zeros[np.diff(zeros, prepend=-1) % 2 == 1]] = True
    strings = np.flatnonzero(~is_end)
    owner = first_node + np.cumsum(is_end)[strings[::2]]
    if len(strings) % 2 or (owner >= end_node).any():
        raise OsmFormatError("a tag has no node or no value")
    return _BlockTags(owner, items[strings[::2]], items[strings[1::2]])


@lean_kernel
def _varint(data: Array, at: int, end: int) -> tuple[int, int]:
    """Decode a varint; return it and the next position, which is past `end` if it is truncated."""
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
def _unzigzag(zigzag: int) -> int:
    return ((zigzag >> 1) & 0x7FFF_FFFF_FFFF_FFFF) ^ -(zigzag & 1)


@lean_kernel
def _find_fields(data: Array, spans: Ints, fields: Array) -> int:
    """Count the fields, and record as many as fit in `fields`. Returns -1 if one is malformed."""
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
def _decode_integers(
    data: Array, fields: Array, number: int, count: int, default: int, zigzag: bool
) -> Ints:
    values = np.empty(count, np.int64)
    for message in range(count):
        values[message] = default
    for field in fields:
        if field.number == number:
            value = _varint(data, field.start, field.end)[0]
            values[field.message] = _unzigzag(value) if zigzag else value
    return values


@kernel
def _decode_lists(
    data: Array, fields: Array, number: int, count: int, deltas: bool
) -> tuple[Ints, Ints, bool]:
    """Offsets, values, and whether no value was truncated."""
    capacity = 0
    for field in fields:
        capacity += field.end - field.start if field.number == number else 0
    offsets, values = np.empty(count + 1, np.int64), np.empty(capacity, np.int64)
    found, index, complete = 0, 0, True
    for message in range(count):
        offsets[message], total = found, 0
        while index < len(fields) and fields[index].message == message:
            field, index = fields[index], index + 1
            at, end = field.start, field.end
            while at < end and field.number == number:
                value, at = _varint(data, at, end)
                total = total + _unzigzag(value) if deltas else value
                values[found], found = total, found + 1
            complete &= at <= end
    offsets[count] = found
    return offsets, values[:found], complete
