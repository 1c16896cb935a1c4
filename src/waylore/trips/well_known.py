"""Shapes from WKT or WKB. GEOS follows nested collections until the process crashes."""

import struct
from contextlib import suppress

import numpy as np
import polars as pl
import shapely

from waylore._core.arrays import Array
from waylore._io import limits

_BRACKETS = bytes.maketrans(b'()[]{}"', b"[]     ")
_POINT, _LINE, _POLYGON, _ARC = 1, 2, 3, 8
_HAS_Z, _HAS_M, _HAS_SRID = 1 << 31, 1 << 30, 1 << 29
_HEADER_BYTES = 9


def from_wkt(cells: pl.Series, source: object) -> Array:
    """A shape for each cell, mended where it can be and otherwise None."""
    for text in cells.filter(cells.str.count_matches("(", literal=True) > limits.NESTING.most):
        limits.check_json_nesting(text.encode().translate(_BRACKETS), source)
    return np.asarray(shapely.from_wkt(np.array(cells.to_list(), object), on_invalid="fix"))


def from_wkb(cells: pl.Series, source: object, on_invalid: str) -> Array:
    """The same from bytes, or their hexadecimal digits."""
    raw = cells.cast(pl.Binary)
    for data in raw.filter(raw.bin.size() > _HEADER_BYTES * limits.NESTING.most):
        limits.NESTING.check(_depth(data), source)
    return np.asarray(shapely.from_wkb(np.array(cells.to_list(), object), on_invalid=on_invalid))


def _depth(data: bytes) -> int:
    """How deep a shape's parts go, as far as it can be read or until they pass the limit."""
    left, at, deepest, order = [1], 0, 0, "<I"
    with suppress(struct.error, IndexError):
        if data[0] > 1:
            data = _from_digits(data)
        while left and deepest <= limits.NESTING.most:
            if not left[-1]:
                left.pop()
                continue
            left[-1] -= 1
            deepest = max(deepest, len(left))
            order = {0: ">I", 1: "<I"}.get(data[at], order)
            at, parts = _step(data, at + 1, order)
            left.append(parts)
    return deepest


def _from_digits(data: bytes) -> bytes:
    digits = data[: len(data) - len(data.lstrip(b"0123456789abcdefABCDEF"))]
    return bytes.fromhex(digits[: len(digits) // 2 * 2].decode()) or data


def _step(data: bytes, at: int, order: str) -> tuple[int, int]:
    """Where a shape's own bytes end, and how many parts follow them."""
    code = struct.unpack_from(order, data, at)[0]
    thousands, kind = divmod(code & 0xFFFF, 1000)
    has_z, has_m = code & _HAS_Z or thousands in (1, 3), code & _HAS_M or thousands in (2, 3)
    vertex_bytes = 8 * (2 + bool(has_z) + bool(has_m))
    at += 8 if code & _HAS_SRID else 4
    if kind == _POINT:
        return at + vertex_bytes, 0
    count, at = struct.unpack_from(order, data, at)[0], at + 4
    if kind in (_LINE, _ARC):
        return at + count * vertex_bytes, 0
    if kind == _POLYGON:
        for _ in range(count):
            at += 4 + struct.unpack_from(order, data, at)[0] * vertex_bytes
        return at, 0
    return at, count
