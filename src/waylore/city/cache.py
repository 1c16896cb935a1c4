"""Prepared maps on disk. The cache only saves time: no fault in it changes or stops a run."""

import hashlib
import io
import json
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

from waylore._core.arrays import Array
from waylore._core.geometry import Box
from waylore._core.progress import log
from waylore._io.cache import cache_folder, recall, remember
from waylore._io.files import file_digest, whole_file
from waylore.city.area import Area
from waylore.city.model import Network
from waylore.city.prepared import SURROUNDINGS, Prepared
from waylore.errors import OutputError

VERSION = 5
"""Raise it with any change to what a map is turned into."""

MAX_BYTES = 2 << 30
MAX_FILES = 400
MAX_AREAS = 4
"""For one map and profile."""
REMEMBER_DIGEST_FROM_BYTES = 32 << 20


def digest(path: Path) -> str:
    """The SHA-256 of a file. A large one is not read again while it is untouched."""
    status = path.stat()
    if status.st_size < REMEMBER_DIGEST_FROM_BYTES:
        return file_digest(path)
    state = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = _folder() / f"{_short_hash(str(path.resolve()), state)}.digest"
    if known := recall(note):
        return known.decode()
    found = file_digest(path)
    remember(note, found.encode())
    return found


def key_of(*inputs: str) -> str:
    """A name for whatever is prepared from these digests and settings."""
    return _short_hash(VERSION, *inputs)


def load(key: str, area: Area) -> Prepared | None:
    """An entry that covers the area, if there is a sound one."""
    for entry in _newest_first(f"{key}-*.zip"):
        # The archive's checksums find damage, but zipfile reports it in a dozen different ways.
        with suppress(Exception), zipfile.ZipFile(entry) as archive:
            if Area(_array(archive, "area")).covers(area):
                prepared = _unpack(archive)
                with suppress(OSError):
                    entry.touch()
                return prepared
    return None


def store(key: str, area: Area, prepared: Prepared) -> None:
    """Keep a prepared area, and make room by removing what was used longest ago."""
    entry = _folder() / f"{key}-{_short_hash(area.edges.tolist())}.zip"
    try:
        with whole_file(entry) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            _pack(archive, area, prepared)
        _trim(key, entry)
    except (OSError, OutputError) as error:
        log.info("The prepared map is not cached, so the next run prepares it again. %s", error)


def _folder() -> Path:
    return cache_folder() / "maps"


def _short_hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


def _pack(archive: zipfile.ZipFile, area: Area, prepared: Prepared) -> None:
    arrays = {"area": area.edges, "box": np.array(prepared.box or ())}
    arrays["from_osm"] = np.array(prepared.from_osm)
    for name, array in (arrays | prepared.network._asdict()).items():
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            np.save(member, array, allow_pickle=False)
    for name, table in prepared.tables.items():
        archive.writestr(f"{name}.arrow", table.write_ipc(None, compression="lz4").getvalue())


def _unpack(archive: zipfile.ZipFile) -> Prepared:
    box = _array(archive, "box").tolist()
    return Prepared(
        Network(*(_array(archive, name) for name in Network._fields)),
        {name: pl.read_ipc(archive.read(f"{name}.arrow")) for name in ("pieces", *SURROUNDINGS)},
        Box(*box) if box else None,
        bool(_array(archive, "from_osm")),
    )


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    return np.asarray(np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False))


def _newest_first(pattern: str) -> dict[Path, int]:
    """The cache's own files that match a pattern, with their sizes."""
    found = {}
    with suppress(OSError):
        for path in _folder().glob(pattern):
            with suppress(OSError):  # another run may have just removed it
                found[path] = path.stat()
    return {
        path: found[path].st_size for path in sorted(found, key=lambda p: -found[p].st_mtime_ns)
    }


def _trim(key: str, newest: Path) -> None:
    name = "[0-9a-f]" * len(key)
    stale = [path for path in _newest_first(f"{key}-*.zip") if path != newest][MAX_AREAS - 1 :]
    stale += list(_newest_first(f"{name}.digest"))[MAX_FILES:]
    total = 0
    for number, (path, size) in enumerate(_newest_first(f"{name}-{name}.zip").items()):
        total += 0 if path in stale else size
        if path != newest and (total > MAX_BYTES or number >= MAX_FILES):
            stale.append(path)
    for path in stale:
        with suppress(OSError):
            path.unlink()
