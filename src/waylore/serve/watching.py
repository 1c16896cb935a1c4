"""Notices changes in a folder, and reads the folder of recent trips.

Folders are polled, since network disks and containers' mounts give no events.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from waylore._core.geometry import Box, looks_swapped
from waylore.errors import InputError
from waylore.serve.logs import reason_for, server_log
from waylore.trips import Trips, read_trips
from waylore.trips.formats import track_files
from waylore.trips.options import ReadOptions

_MOST_SETTLING_S = 5.0
"""A folder that never stops changing is read after this long."""
_MOST_BYTES, _MOST_FILES, _MOST_FIXES = 100_000_000, 10_000, 1_000_000
"""The newest are kept, so that a new file takes effect within a minute however full the folder."""
_RECENT_S = 14 * 86_400
"""Files this much older than the newest are left out. Their weight would be under 1%."""


class FileState(NamedTuple):
    """What shows that a file has changed. A copy may keep the size and the time of the content."""

    size: int
    modified_s: float
    inode_changed_ns: int


class FolderWatch:
    """The state of a folder's files, but for the hidden ones."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = self._last = self._scan()
        self._changing_since: float | None = None

    def has_changed(self) -> bool:
        """Whether it differs from `files`, and is the same as at the call before."""
        before, self._last = self._last, self._scan()
        if self._last == self.files:
            self._changing_since = None
            return False
        self._changing_since = self._changing_since or time.monotonic()
        if self._last != before and time.monotonic() < self._changing_since + _MOST_SETTLING_S:
            return False
        self.files, self._changing_since = self._last, None
        return True

    def _scan(self) -> dict[str, FileState]:
        found = {}
        for root, folders, names in os.walk(self.folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for path in (f"{root}{os.sep}{name}" for name in names if not name.startswith(".")):
                with suppress(OSError):
                    facts = os.stat(path)  # noqa: PTH116 (a Path for each file is slow)
                    found[path] = FileState(facts.st_size, facts.st_mtime, facts.st_ctime_ns)
        return found


def check_reading(reading: Mapping[str, Any]) -> None:
    """Refuse keywords with which no recent file could be read."""
    defaults = read_trips.__kwdefaults__ or {}
    if unknown := sorted(reading.keys() - defaults):
        raise InputError(f"The server has no option `{unknown[0]}=`.")
    ReadOptions.of(**{**defaults, **reading})


class RecentFolder:
    """A folder of finished trips. A file that cannot be read is left out until it changes."""

    def __init__(self, folder: Path, reading: Mapping[str, Any], map_box: Box) -> None:
        self.watch, self._reading, self._map_box = FolderWatch(folder.absolute()), reading, map_box
        self.refused: dict[str, FileState] = {}
        self._sound: dict[str, FileState] = {}

    def read(self) -> Trips | None:
        """Its files together, since a trip may go on from one to the next."""
        tracks = set(map(str, track_files(self.watch.folder)))
        files = {path: one for path, one in self.watch.files.items() if one.size and path in tracks}
        self.refused = {path: one for path, one in self.refused.items() if files.get(path) == one}
        paths = self._newest(files)
        try:
            trips = self._read(paths)
        except Exception:
            self._refuse_unreadable([one for one in paths if self._sound.get(one) != files[one]])
            paths = [path for path in paths if path not in self.refused]
            trips = self._read(paths)
        self._sound = {path: files[path] for path in paths}
        return trips

    def _newest(self, files: Mapping[str, FileState]) -> list[str]:
        newest_s = min(max((one.modified_s for one in files.values()), default=0), time.time())
        paths: list[str] = []
        room = _MOST_BYTES
        for path in sorted(files.keys() - self.refused, key=lambda at: (-files[at].modified_s, at)):
            size, modified_s, _ = files[path]
            if modified_s < newest_s - _RECENT_S or len(paths) == _MOST_FILES:
                break
            if size > _MOST_BYTES:
                self._refuse(path, f"A recent file may hold {_MOST_BYTES // 10**6} MB.")
            elif (room := room - size) >= 0:
                paths.append(path)
        return paths

    def _refuse_unreadable(self, paths: list[str]) -> None:
        """By halves, since many small files are read far faster together."""
        try:
            self._read(paths)
        except Exception as error:
            if len(paths) == 1:
                self._refuse(paths[0], reason_for(error))
            else:
                self._refuse_unreadable(paths[: len(paths) // 2])
                self._refuse_unreadable(paths[len(paths) // 2 :])

    def _refuse(self, path: str, reason: str) -> None:
        self.refused[path] = self.watch.files[path]
        server_log.warning("Left out %s. %s", path, reason)

    def _read(self, paths: list[str]) -> Trips | None:
        if not paths:
            return None
        trips = read_trips(paths, **self._reading)
        if looks_swapped(trips.lon, trips.lat, self._map_box):
            raise InputError("Its longitude and latitude look swapped: check those two columns.")
        if len(trips.lon) <= _MOST_FIXES:
            return trips
        newest = np.argsort(-trips.departure, kind="stable")
        return trips.take(np.sort(newest[trips.fix_counts[newest].cumsum() <= _MOST_FIXES]))
