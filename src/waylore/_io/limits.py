"""Limits on the size and nesting of input. docs/limits.md states each limit."""

import bz2
import codecs
import gzip
import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from waylore.errors import InputError


class InputLimit(NamedTuple):
    """A maximum, its unit, and the advice to give when it is exceeded."""

    most: int
    of: str
    advice: str = "Check that it is the right file, and complete."

    def __str__(self) -> str:
        return f"the limit of {self.most:,} {self.of}"

    def check(self, amount: float, source: object) -> None:
        if amount > self.most:
            raise self.error(source)

    def error(self, source: object) -> InputError:
        return InputError(f"{source} is past {self}. {self.advice}")


MB = 1_000_000

FILES = InputLimit(1_000_000, "files", "Join them into fewer, or name a part of them.")
LINE = InputLimit(64 * MB, "characters in a line, cell or XML tag")
COLUMNS = InputLimit(5_000, "columns", "Save only those that are needed.")
NESTING = InputLimit(100, "levels of nesting")
WHOLE_FILE = InputLimit(2_000, "MB for a file that is read whole", "Use Parquet, or several files.")
SMALL_FILE = InputLimit(1, "MB for a task or a taxonomy")
TRIP_FIXES = InputLimit(10_000_000, "fixes in one trip", "Cut it into shorter ones.")
STRAIGHT_ROADS = InputLimit(
    1_000_000, "km of straight lines over 10 km long", "Check that its lines are roads."
)
STRAIGHT_M = 10_000
REPLY = InputLimit(16, "MB in a server's reply")
EXPANSION = InputLimit(
    500, "times its own size when unpacked", "If it is genuine, save it as plain CSV or XML."
)
FREE_EXPANSION_BYTES = 128 * MB
"""Any file may unpack to this much, however small it is."""
NUMBER_BYTES = 8
"""What a packed number, or an empty cell, takes in memory."""

_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def check_size(path: Path, limit: InputLimit = WHOLE_FILE) -> Path:
    """The path of a file that is small enough to be read whole."""
    limit.check(path.stat().st_size / MB, path)
    return path


def check_expansion(unpacked_bytes: float, packed_bytes: int, source: object) -> None:
    """Refuse a decompression bomb."""
    if unpacked_bytes > FREE_EXPANSION_BYTES:
        EXPANSION.check(unpacked_bytes / max(packed_bytes, 1), source)


def check_json_nesting(content: bytes, source: object) -> None:
    """Refuse JSON whose brackets go too deep, before a parser follows them."""
    import numpy as np

    plain = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(plain.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    # A byte is enough: to overflow, the depth must first pass the limit.
    depths = np.cumsum(opens.astype(np.int8) * 2 - 1, dtype=np.int8)
    NESTING.check(depths.max(initial=0), source)


def lines(text: TextIO, source: object) -> Iterator[str]:
    """The lines of a text, refusing a line past the limit before all of it is read."""
    while line := text.readline(LINE.most + 1):
        LINE.check(len(line), source)
        yield line


def unpacked(file: BinaryIO, suffix: str, source: object) -> BinaryIO:
    """The content of an open file, decompressed if its suffix is .gz or .bz2."""
    unpack = _UNPACKERS.get(suffix.lower())
    return io.BufferedReader(_CheckedStream(unpack(file), file, source)) if unpack else file


def whole(stream: BinaryIO, source: object) -> bytes:
    """All of a stream that is small enough to be read whole."""
    pieces: list[bytes] = []
    while data := stream.read(MB):
        pieces.append(data)
        WHOLE_FILE.check(len(pieces), source)
    return b"".join(pieces)


@contextmanager
def open_text(path: Path, source: object, encoding: str) -> Iterator[tuple[TextIO, BinaryIO]]:
    """A file's unpacked text, less a byte-order mark in UTF-8, and the file that it comes from."""
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with path.open("rb") as raw:
        try:
            yield io.TextIOWrapper(unpacked(raw, path.suffix, source), encoding=codec), raw
        except UnicodeError as error:
            raise InputError(
                f"{source} is not {encoding.upper()} text. Name its encoding with `encoding=`, "
                "such as cp1252 for Excel's 'CSV' in Western Europe or utf-16 for its 'Unicode "
                "Text', or save it as 'CSV UTF-8'."
            ) from error


def zip_members(archive: zipfile.ZipFile, source: object) -> list[zipfile.ZipInfo]:
    """The members. Python holds only stored and deflated ones to the size that they declare."""
    for member in (members := archive.infolist()):
        if member.flag_bits & 1 or member.compress_type not in _ZIP_METHODS:
            raise InputError(f"{source} has a password or an unusual compression. Unpack it first.")
    return members


class _CheckedStream(io.RawIOBase):
    """A decompressing stream that checks its expansion as it is read."""

    def __init__(self, content: BinaryIO, file: BinaryIO, source: object) -> None:
        self._content, self._file, self._source = content, file, source
        self._bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._content.read(len(buffer))
        buffer[: len(data)] = data
        self._bytes_read += len(data)
        check_expansion(self._bytes_read, self._file.tell(), self._source)
        return len(data)
