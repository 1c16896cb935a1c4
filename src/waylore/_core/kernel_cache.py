"""Numba's cache of machine code, with checksums: a flipped byte in it would otherwise be run."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

from waylore._io.cache import recall, with_checksum


def cache_on_disk(dispatcher: Any) -> None:
    """As numba's `cache=True`, but a damaged, full or read-only cache only costs time."""
    with suppress(RuntimeError):  # numba finds no folder that it can write to
        dispatcher._cache = _Cache(dispatcher.py_func)


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stem, stamp = f"{self._impl.filename_base}.sealed", self._impl.locator.get_source_stamp()
        self._cache_file = _Files(self.cache_path, stem, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import the whole of its compiler, and scipy.linalg: a quarter of a
        # short command's time. Finished code needs only the allocator.
        rtsys.initialize(context)
        with suppress(OSError):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, code: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, code)


class _Files(IndexDataCacheFile):  # type: ignore[misc]
    """Numba's own readers stop before the checksum at the end of a file."""

    def save(self, key: Any, code: Any) -> None:
        # Two runs can give one file name to the code for different types, so it says which it is.
        super().save(key, (key, self._source_stamp, code))

    def load(self, key: Any) -> Any:
        found = super().load(key)
        return found[2] if found and found[:2] == (key, self._source_stamp) else None

    def _load_index(self) -> Any:
        return super()._load_index() if recall(Path(self._index_path)) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if recall(Path(self._data_path(name))) else None

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[io.BytesIO]:
        yield (content := io.BytesIO())
        with super()._open_for_write(path) as file:
            file.write(with_checksum(content.getvalue()))
