"""Unpacks zip and gzip files into a temporary folder, within the limit on expansion."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

from waylore._io import limits
from waylore._io.files import temporary_file
from waylore.errors import InputError
from waylore.trips.readers.frames import read_errors

ZIPPED = (".zip", ".kmz")
PACKED = (".gz", ".bz2")
_WORKBOOKS = (".xlsx", ".xlsm")


@contextmanager
def unpacked_folder(path: Path, file: str, is_wanted: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield a folder of the wanted members, with those that are packed again unpacked too."""
    with temporary_file(path.stem or "unpacked") as folder:
        folder.mkdir()
        unpacker = _Unpacker(path.stat().st_size, file, is_wanted)
        try:
            with read_errors(file, zipfile.BadZipFile, RuntimeError):
                if path.suffix.lower() in ZIPPED:
                    unpacker.unzip(path, folder, 1)
                else:
                    with path.open("rb") as content:
                        unpacker.write(content, folder / path.name, 1)
            yield folder
        except InputError as error:
            raise type(error)(str(error).replace(str(folder), file)) from error


class _Unpacker:
    """Counts every level of packing against the size of the outermost file."""

    def __init__(self, size: int, file: str, is_wanted: Callable[[Path], bool]) -> None:
        self._size, self._file, self._is_wanted = size, file, is_wanted
        self._bytes = self._files = 0

    def unzip(self, path: Path, folder: Path, depth: int) -> None:
        limits.NESTING.check(depth, self._file)
        with zipfile.ZipFile(path) as archive:
            members = [m for m in limits.zip_members(archive, self._file) if not m.is_dir()]
            self._files += len(members)
            limits.FILES.check(self._files, self._file)
            targets = {member: folder / _inside(member.filename) for member in members}
            wanted = [m for m in members if len(members) == 1 or self._is_wanted(targets[m])]
            declared = sum(member.file_size for member in wanted)
            limits.check_expansion(self._bytes + declared, self._size, self._file)
            for member in wanted:
                with archive.open(member) as content:
                    self.write(cast(BinaryIO, content), targets[member], depth)

    def write(self, content: BinaryIO, target: Path, depth: int) -> None:
        if target.suffix.lower() in PACKED:
            content = limits.unpacked(content, target.suffix, self._file)
            target = target.with_suffix("")
        target.parent.mkdir(parents=True, exist_ok=True)
        while target.exists():  # a zip file may hold one name twice
            target = target.with_stem(f"{target.stem}+")
        with target.open("wb") as written:
            while data := content.read(limits.MB):
                self._spend(len(data))
                written.write(data)
        if target.suffix.lower() in _WORKBOOKS and zipfile.is_zipfile(target):
            with zipfile.ZipFile(target) as book:
                self._spend(sum(member.file_size for member in book.infolist()))
        elif target.suffix.lower() in ZIPPED:
            inner = target.rename(target.with_name(f".{target.name}"))
            self.unzip(inner, target, depth + 1)
            inner.unlink()

    def _spend(self, count: int) -> None:
        self._bytes += count
        limits.check_expansion(self._bytes, self._size, self._file)


def _inside(name: str) -> Path:
    """A member's path without the parts that would lead out of the folder."""
    parts = PurePosixPath(name.replace("\\", "/")).parts
    return Path(*[part.replace(":", "_") for part in parts if part.strip("/. ")] or ["_"])
