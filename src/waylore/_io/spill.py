"""Columns that spill to disk when they grow large, and are then memory-mapped.

Their files have no names, so no other run can open them and none is left after a kill.
"""

import io
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, TypeVar
from weakref import WeakSet

import numpy as np
from numpy.typing import DTypeLike

from waylore._core import ragged
from waylore._core.arrays import Array, Ints
from waylore._io.cache import cache_folder
from waylore.errors import OutputError

T = TypeVar("T")

MAX_IN_MEMORY = 4_000_000
"""A column of more items goes to disk."""
CHUNK_ITEMS = 1_000_000

_maps: WeakSet[mmap.mmap] = WeakSet()


class Column:
    """An array that is written in pieces. A full disk raises here, not as a later SIGBUS."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._file: IO[bytes] = io.BytesIO()
        self._length = 0

    @classmethod
    def of(cls, pieces: Iterable[Array], dtype: DTypeLike) -> Array:
        """The pieces, concatenated."""
        column = cls(dtype)
        for piece in pieces:
            column.append(piece)
        return column.array()

    def append(self, values: Array) -> None:
        self.put(self._length, values)

    def put(self, start: int, values: Array) -> None:
        self._length = max(self._length, start + len(values))
        try:
            if self._length > MAX_IN_MEMORY and isinstance(held := self._file, io.BytesIO):
                # The system's temporary folder is often in memory itself.
                cache_folder().mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
                self._file.write(held.getbuffer())
            self._file.seek(start * self._dtype.itemsize)
            self._file.write(np.ascontiguousarray(values, self._dtype).data)
            self._file.flush()
        except OSError as error:
            raise OutputError(
                f"Input this large is held on disk, in {cache_folder()}, at up to 64 bytes a fix: "
                f"{error.strerror}. Make room there, or set WAYLORE_CACHE to another folder."
            ) from error

    def array(self) -> Array:
        """All that was written, to read or change in place. Drop it before writing more."""
        if isinstance(self._file, io.BytesIO):
            return np.frombuffer(self._file.getbuffer(), self._dtype)
        _maps.add(mapped := mmap.mmap(self._file.fileno(), 0))
        return np.frombuffer(mapped, self._dtype)

    def __del__(self) -> None:
        if not isinstance(self._file, io.BytesIO):
            self._file.close()  # a map keeps the file for as long as it is used


def releasing(steps: Iterable[T]) -> Iterator[T]:
    """Iterate, releasing the resident pages of all memory maps after each step."""
    for step in steps:
        yield step
        for mapped in list(_maps) if hasattr(mmap, "MADV_DONTNEED") else ():
            mapped.madvise(mmap.MADV_DONTNEED)


def chunks(length: int) -> Iterator[slice]:
    """Slices of a column that each fit in memory. Their pages are released as by `releasing`."""
    return releasing(slice(start, start + CHUNK_ITEMS) for start in range(0, length, CHUNK_ITEMS))


def concatenate(columns: list[Array]) -> Array:
    """Concatenate columns of one type."""
    pieces = (column[rows] for column in columns for rows in chunks(len(column)))
    return Column.of(pieces, columns[0].dtype)


def take(column: Array, ascending: Ints) -> Array:
    """A column's values at ascending indexes."""
    if len(column) <= MAX_IN_MEMORY:
        return column[ascending]
    ends = (np.searchsorted(ascending, (rows.start, rows.stop)) for rows in chunks(len(column)))
    return np.concatenate([column[ascending[first:last]] for first, last in ends])


def bincount(keys: Ints, count: int) -> Ints:
    """`np.bincount` for a column that may be on disk."""
    counts = np.zeros(count, np.int64)
    for rows in chunks(len(keys)):
        np.add.at(counts, keys[rows], 1)
    return counts


def sort_by(keys: Ints, offsets: Ints, columns: list[Array]) -> list[Array]:
    """Sort the columns by the keys, stably and perhaps in place.

    Key k is to fill `offsets[k]:offsets[k + 1]`. This is an external distribution sort: rows go
    to buckets of whole keys, which are sorted in memory, so disk access is sequential.
    """
    overlapping = (keys[rows.start : rows.stop + 1] for rows in chunks(len(keys)))
    if not any((some[1:] < some[:-1]).any() for some in overlapping):
        return columns
    buckets = ragged.batches(offsets, MAX_IN_MEMORY)
    if len(buckets) > 1:
        firsts = np.array([first for first, _ in buckets])
        *columns, keys = _distribute(keys, firsts, offsets[firsts], [*columns, keys])
    for first, last in releasing(buckets):
        rows = slice(offsets[first], offsets[last])
        order = _stable_order(keys[rows])
        for column in columns:
            column[rows] = column[rows][order]
    return columns


def _distribute(keys: Ints, firsts: Ints, ends: Ints, columns: list[Array]) -> list[Array]:
    """The columns grouped by bucket, given each bucket's first key and first row."""
    grouped = [Column(column.dtype) for column in columns]
    for rows in chunks(len(keys)):
        bucket = np.searchsorted(firsts, keys[rows], side="right") - 1
        order, counts = _stable_order(bucket), np.bincount(bucket, minlength=len(firsts))
        offsets = ragged.offsets_from(counts)
        for source, target in zip(columns, grouped, strict=True):
            values = source[rows][order]
            for one in np.flatnonzero(counts):
                target.put(int(ends[one]), values[offsets[one] : offsets[one + 1]])
        ends = ends + counts
    return [column.array() for column in grouped]


def _stable_order(keys: Ints) -> Ints:
    # Sorting plain numbers is several times quicker than a stable argsort.
    order = keys.astype(np.int64)
    order <<= 32
    order |= np.arange(len(order), dtype=np.uint32)
    order.sort()
    order &= 0xFFFFFFFF
    return order
