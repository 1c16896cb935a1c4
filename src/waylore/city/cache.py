"""The disk cache of prepared maps. A cache failure never changes a result or stops a run."""

import hashlib
import io
import json
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

from waylore._core.arrays import Array
from waylore._core.display import log
from waylore._core.geometry import Box
from waylore._io.cache import cache_folder, evict, newest_first, read_entry, write_entry
from waylore._io.files import file_digest, whole_file
from waylore.city.area import Area
from waylore.city.model import Network
from waylore.city.preparation import SURROUNDINGS, PreparedMap
from waylore.errors import OutputError

VERSION = 11
"""Increase it with any change to the content of a prepared map."""

MAX_BYTES = 2 << 30
MAX_FILES = 400
MAX_AREAS = 4
"""The most entries for one map and profile."""
REMEMBER_DIGEST_FROM_BYTES = 32 << 20


def digest(path: Path) -> str:
    """The SHA-256 of a file. That of a large file is cached until the file is modified."""
    status = path.stat()
    if status.st_size < REMEMBER_DIGEST_FROM_BYTES:
        return file_digest(path)
    state = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    entry = _folder() / f"{_short_hash(str(path.resolve()), state)}.digest"
    if known := read_entry(entry):
        return known.decode()
    found = file_digest(path)
    write_entry(entry, found.encode())
    return found


def key_of(*inputs: str) -> str:
    """The cache key for the map that is prepared from these digests and settings."""
    return _short_hash(VERSION, *inputs)


def load(key: str, area: Area) -> PreparedMap | None:
    """An undamaged entry that covers the area, if there is one."""
    for entry in newest_first(_folder(), f"{key}-*.zip"):
        # The archive's checksums find damage, but zipfile reports it in a dozen different ways.
        with suppress(Exception), zipfile.ZipFile(entry) as archive:
            if Area(_array(archive, "area")).covers(area):
                prepared = _unpack(archive)
                with suppress(OSError):
                    entry.touch()
                return prepared
    return None


def has_any(key: str) -> bool:
    """Whether any area of this map has been prepared."""
    return bool(list(newest_first(_folder(), f"{key}-*.zip")))


def store(key: str, area: Area, prepared: PreparedMap) -> None:
    """Cache a prepared area, and evict the least recently used entries."""
    entry = _folder() / f"{key}-{_short_hash(area.edges.tolist())}.zip"
    try:
        with whole_file(entry) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            _pack(archive, area, prepared)
    except (OSError, OutputError) as error:
        log.info("The prepared map is not cached, so the next run prepares it again. %s", error)
        return
    any_hash = "[0-9a-f]" * len(key)  # leaves files that are not the cache's own
    evict(_folder(), f"{key}-*.zip", max_files=MAX_AREAS, keep=entry)
    evict(_folder(), f"{any_hash}.digest", max_files=MAX_FILES)
    evict(
        _folder(),
        f"{any_hash}-{any_hash}.zip",
        max_bytes=MAX_BYTES,
        max_files=MAX_FILES,
        keep=entry,
    )


def _folder() -> Path:
    return cache_folder() / "maps"


def _short_hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


def _pack(archive: zipfile.ZipFile, area: Area, prepared: PreparedMap) -> None:
    arrays = {"area": area.edges, "box": np.array(prepared.box or ())}
    arrays["from_osm"] = np.array(prepared.from_osm)
    for name, array in (arrays | prepared.network._asdict()).items():
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            np.save(member, array, allow_pickle=False)
    for name, table in prepared.tables.items():
        archive.writestr(f"{name}.arrow", table.write_ipc(None, compression="lz4").getvalue())


def _unpack(archive: zipfile.ZipFile) -> PreparedMap:
    box = _array(archive, "box").tolist()
    return PreparedMap(
        Network(*(_array(archive, name) for name in Network._fields)),
        {name: pl.read_ipc(archive.read(f"{name}.arrow")) for name in ("pieces", *SURROUNDINGS)},
        Box(*box) if box else None,
        bool(_array(archive, "from_osm")),
    )


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    return np.asarray(np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False))
