"""The blocks of an .osm.pbf file, as columns.

osmium makes a Python object for each node and cannot filter by place, so a country would take
minutes. The field numbers here are those of the format's fileformat.proto and osmformat.proto.
"""

import zlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Ints
from waylore.city.protobuf import DamageError, Messages

NODE, WAY, RELATION = 0, 1, 2

_MAX_HEADER_BYTES = 64 << 10
_MAX_BLOCK_BYTES = 32 << 20


class Place(NamedTuple):
    """Where a block lies in its file."""

    start: int
    size: int


class Tags(NamedTuple):
    """The tags of a block's elements of one type; keys and values index its strings."""

    owner: Ints
    key: Ints
    value: Ints


class Members(NamedTuple):
    """What a block's relations are made of; roles index its strings."""

    offsets: Ints
    ref: Ints
    type: Ints
    role: Ints


def find_blocks(path: Path) -> list[Place]:
    """The data blocks of a file, after a check that it is whole and of a kind that can be read."""
    places, length = [], path.stat().st_size
    if not length:
        raise DamageError("it is empty")
    with path.open("rb") as file:
        while file.tell() < length:
            header_size = int.from_bytes(file.read(4), "big")
            if not 0 < header_size <= _MAX_HEADER_BYTES:
                raise DamageError("it is not in the PBF format")
            if file.tell() + header_size > length:
                raise DamageError("it is cut short")
            header = Messages(file.read(header_size))
            place = Place(file.tell(), int(header.integers(3)[0]))
            if not 0 < place.size <= min(length - place.start, _MAX_BLOCK_BYTES):
                raise DamageError("it is cut short")
            if header.blobs(1) == [b"OSMData"]:
                places.append(place)
            elif header.blobs(1) == [b"OSMHeader"]:
                _check_features(Messages(_read(path, place)))
            else:
                raise DamageError("it has a block of an unknown type")
            file.seek(place.start + place.size)
    return places


def _check_features(header: Messages) -> None:
    for feature in set(header.blobs(4)) - {b"OsmSchema-V0.6", b"DenseNodes"}:
        raise DamageError(f"it needs the feature {feature.decode(errors='replace')!r}")


def _read(path: Path, place: Place) -> bytes:
    with path.open("rb") as file:
        file.seek(place.start)
        blob = Messages(file.read(place.size))
    if raw := blob.blobs(1):
        return raw[0]
    if not (packed := blob.blobs(3)):
        raise DamageError("it is compressed with something other than zlib")
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(packed[0], _MAX_BLOCK_BYTES)
    except zlib.error as error:
        raise DamageError("a block does not decompress") from error
    if not inflater.eof:
        raise DamageError("a block does not decompress")
    return data


class Block:
    """A few thousand nodes, ways or relations. Each column is decoded only when it is asked for."""

    def __init__(self, path: Path, place: Place) -> None:
        self._data = _read(path, place)
        self._block = Messages(self._data)
        self._groups = self._block.messages(2)

    def __len__(self) -> int:
        """Its bytes, unpacked."""
        return len(self._data)

    def has(self, kind: int) -> bool:
        """Whether there are ways, or relations."""
        return len(self._groups.spans(2 + kind)) > 0

    @cached_property
    def _plain_nodes(self) -> Messages:
        return self._groups.messages(1)

    @cached_property
    def _dense_nodes(self) -> Messages:
        return self._groups.messages(2)

    @cached_property
    def _ways(self) -> Messages:
        return self._groups.messages(3)

    @cached_property
    def _relations(self) -> Messages:
        return self._groups.messages(4)

    def ids(self, kind: int) -> Ints:
        if kind == NODE:
            return self._node_column(1)
        return (self._ways if kind == WAY else self._relations).integers(1)

    def _node_column(self, field: int) -> Ints:
        dense = self._dense_nodes.lists(field, deltas=True)[1]
        if not len(self._plain_nodes):
            return dense
        return np.concatenate([dense, self._plain_nodes.integers(field, zigzag=True)])

    @cached_property
    def locations(self) -> tuple[Ints, Ints, Ints]:
        """The nodes' ids, longitudes and latitudes, in units of 100 nanodegrees."""
        ids, lon, lat = self.ids(NODE), self._node_column(9), self._node_column(8)
        if self.has(WAY) and len(self._ways.spans(9)):
            # Files with locations on ways may leave untagged nodes out.
            ids = np.append(ids, self.way_nodes[1])
            lon = np.append(lon, self._ways.lists(10, deltas=True)[1])
            lat = np.append(lat, self._ways.lists(9, deltas=True)[1])
        if not len(ids) == len(lon) == len(lat):
            raise DamageError("nodes lack coordinates")
        return ids, self._in_units(lon, 20), self._in_units(lat, 19)

    def _in_units(self, stored: Ints, offset_field: int) -> Ints:
        granularity, offset = self._block.integers(17, 100), self._block.integers(offset_field)
        if granularity[0] == 100 and offset[0] == 0:
            return stored
        return (offset + granularity * stored) // 100  # from nanodegrees

    @cached_property
    def way_nodes(self) -> tuple[Ints, Ints]:
        """Offsets by way, and node ids."""
        return self._ways.lists(8, deltas=True)

    def members(self) -> Members:
        offsets, ref = self._relations.lists(9, deltas=True)
        members = Members(offsets, ref, self._relations.lists(10)[1], self._relations.lists(8)[1])
        if not len(ref) == len(members.type) == len(members.role):
            raise DamageError("a relation's members lack types or roles")
        return members

    def tags(self, kind: int) -> Tags:
        if kind != NODE:
            return _paired_tags(self._ways if kind == WAY else self._relations)
        node_offsets = self._dense_nodes.lists(1)[0]
        offsets, items = self._dense_nodes.lists(10)
        parts = [
            _dense_tags(items[offsets[i] : offsets[i + 1]], node_offsets[i], node_offsets[i + 1])
            for i in range(len(self._dense_nodes))
        ]
        plain = _paired_tags(self._plain_nodes)
        parts.append(plain._replace(owner=plain.owner + node_offsets[-1]))
        return Tags(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    @cached_property
    def _strings(self) -> Ints:
        return self._block.messages(1).spans(1)

    def strings(self, indexes: Ints, convert: Callable[[str], object] = str) -> Array:
        """Entries of the block's table of strings, as objects. Each is converted only once."""
        spans = self._strings
        if len(indexes) and not 0 <= indexes.min() <= indexes.max() < len(spans):
            raise DamageError("a tag points outside its table of strings")
        used = np.flatnonzero(np.bincount(indexes))
        texts = (self._data[start:end] for start, end in spans[used].tolist())
        table = np.empty(len(spans), object)
        table[used] = [convert(text.decode(errors="replace")) for text in texts]
        return table[indexes]


def _paired_tags(elements: Messages) -> Tags:
    (offsets, keys), (value_offsets, values) = elements.lists(2), elements.lists(3)
    if not np.array_equal(offsets, value_offsets):
        raise DamageError("a tag has no value")
    return Tags(ragged.owners(offsets), keys, values)


def _dense_tags(items: Ints, first_node: int, end_node: int) -> Tags:
    """Tags from a run of key, value, key, value, with a zero after each node's."""
    # An empty value may be written as zero too. It is told from an end by coming straight after a
    # key: as the first zero after an odd number of strings.
    zeros = np.flatnonzero(items == 0)
    is_end = np.zeros(len(items), bool)
    is_end[zeros[np.diff(zeros, prepend=-1) % 2 == 1]] = True
    strings = np.flatnonzero(~is_end)
    owner = first_node + np.cumsum(is_end)[strings[::2]]
    if len(strings) % 2 or (owner >= end_node).any():
        raise DamageError("a tag has no node or no value")
    return Tags(owner, items[strings[::2]], items[strings[1::2]])
