"""The finished partitions of a run, in a hidden folder beside its output until that is written.

Each is kept under a digest of all that it depends on, so only the same work is ever resumed.
"""

import functools
import hashlib
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import polars as pl

from waylore._core.arrays import Array
from waylore._io.files import PathLike, as_path
from waylore.city import City
from waylore.errors import OutputError
from waylore.tasks import Dataset
from waylore.trips import Trips

Span: TypeAlias = tuple[int, int]
Tables: TypeAlias = dict[str, pl.DataFrame]
Run: TypeAlias = Callable[[Dataset, int], Tables]
"""From a partition, and the position in the input of its first trip. A cluster gets a pickle."""


@dataclass(frozen=True)
class Journal:
    """An archive for each partition, named by a digest of all that went into it."""

    folder: Path
    keys: list[str]

    def holds(self, key: str) -> bool:
        """Whether a partition is there and sound."""
        # The archive's checksums find damage, but zipfile reports it in a dozen different ways.
        with suppress(Exception), zipfile.ZipFile(self._path(key)) as archive:
            names = archive.comment.decode().split()
            return bool(names) and archive.namelist() == names and archive.testzip() is None
        return False

    def add(self, key: str, tables: Tables) -> None:
        """Keep a partition. It need not wait for the disk: `holds` finds one that is not whole."""
        try:
            with zipfile.ZipFile(self._path(key), "w") as archive:
                archive.comment = " ".join(tables).encode()
                for name, table in tables.items():
                    archive.writestr(name, table.write_ipc(None).getvalue())
        except OSError as error:
            self._path(key).unlink(missing_ok=True)
            raise OutputError(
                f"Cannot write in {self.folder}: {error.strerror}. Make room; the same run "
                "then carries on from here."
            ) from error

    def frames(self, name: str) -> Iterator[pl.DataFrame]:
        """One table of each partition, in order."""
        for key in self.keys:
            with zipfile.ZipFile(self._path(key)) as archive:
                yield pl.read_ipc(archive.read(name))

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.zip"


def journal_folder(output: PathLike) -> Path:
    """Where the finished partitions of this output wait."""
    target = as_path(output, "output").resolve()
    return target.with_name(f".{target.name}.unfinished")


@contextmanager
def open_journal(output: PathLike, keys: list[str]) -> Iterator[Journal]:
    """Yield what earlier runs finished of these partitions. It goes once the block succeeds."""
    from filelock import FileLock, Timeout

    folder, wanted = journal_folder(output), set(keys)
    with ExitStack() as stack:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock", timeout=0))
        except Timeout:
            raise OutputError(f"Another run is writing {output}; wait for it to end.") from None
        except OSError as error:
            raise OutputError(f"Cannot write {output}: {error.strerror}.") from error
        for stale in [path for path in folder.glob("*.zip") if path.stem not in wanted]:
            stale.unlink()
        finished = False
        try:
            yield Journal(folder, keys)
            finished = True
        finally:
            if finished or not any(folder.glob("*.zip")):
                shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def code_digest() -> str:
    """Of Waylore's source, which may change between two installs of one version number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix)
    return _digest(file.read_text(encoding="utf-8") for file in files)


def city_digest(city: City | None) -> str:
    """Of a map as it was cropped."""
    if city is None:
        return ""
    return _digest([city.fingerprint, city.profile, *city.network, city.pois])


def trips_digest(trips: Trips) -> str:
    """Of all that a task may see of some trips, and all that is handed back."""
    columns = trips.offsets, trips.lon, trips.lat, trips.time, trips.departure
    parts: list[str | Array | pl.DataFrame] = [repr([trips.timezone, trips.simulated]), trips.table]
    parts += columns
    parts += [] if trips.zones is None else [trips.zones.to_frame()]
    for name in sorted(trips.fix_values):
        parts += name, trips.fix_values[name]
    return _digest(parts)


def _digest(parts: Iterable[str | Array | pl.DataFrame]) -> str:
    whole = hashlib.sha256()
    for part in parts:
        if isinstance(part, pl.DataFrame):
            part = repr(part.schema) + part.write_csv()
        content = part.encode() if isinstance(part, str) else np.ascontiguousarray(part).data
        whole.update(hashlib.sha256(content).digest())
    return whole.hexdigest()
