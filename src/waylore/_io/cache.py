"""The cache folder: its checksummed entries, and their eviction by size and age.

The cache only saves time. An entry that is damaged counts as missing, and a cache that is full or
read-only raises no error here.
"""

import hashlib
import math
import os
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

from waylore._io.files import whole_file
from waylore.errors import OutputError

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """Where maps, replies and vectors are kept: `WAYLORE_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("WAYLORE_CACHE") or platformdirs.user_cache_dir("waylore"))


def write_entry(path: Path, content: bytes) -> bool:
    """Write an entry with its checksum. Returns False if there is no room or no permission."""
    try:
        with whole_file(path) as staged:
            staged.write_bytes(with_checksum(content))
    except OutputError:
        return False
    return True


def read_entry(path: Path) -> bytes | None:
    """Read an entry that `write_entry` wrote. Returns None if it is missing or damaged."""
    try:
        return verified(path.read_bytes())
    except OSError:
        return None


def with_checksum(content: bytes) -> bytes:
    """The content, followed by its SHA-256."""
    return content + hashlib.sha256(content).digest()


def verified(stored: bytes) -> bytes | None:
    """The content that was given to `with_checksum`, or None if any byte has changed."""
    content = stored[:-_CHECKSUM_BYTES]
    return content if hashlib.sha256(content).digest() == stored[-_CHECKSUM_BYTES:] else None


def newest_first(folder: Path, pattern: str) -> dict[Path, os.stat_result]:
    """The entries that match a glob pattern, the most recently written or touched first."""
    found = {}
    with suppress(OSError):
        for path in folder.glob(pattern):
            with suppress(OSError):  # another run may have just removed it
                found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda entry: -entry[1].st_mtime_ns))


def evict(
    folder: Path,
    pattern: str,
    *,
    max_bytes: float = math.inf,
    max_files: float = math.inf,
    max_age_s: float = math.inf,
    min_age_s: float = -math.inf,
    keep: Path | None = None,
) -> None:
    """Remove the least recently used entries that match a glob pattern, down to the limits.

    `keep` and entries younger than `min_age_s` count towards the limits but are never removed.
    """
    entries = newest_first(folder, pattern)
    total_bytes = 0
    for count, path in enumerate(sorted(entries, key=lambda path: path != keep), 1):
        total_bytes += entries[path].st_size
        age_s = time.time() - entries[path].st_mtime
        is_over = total_bytes > max_bytes or count > max_files or age_s > max_age_s
        if is_over and age_s > min_age_s and path != keep:
            with suppress(OSError):
                path.unlink()
