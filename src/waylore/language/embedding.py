"""Text embeddings from a frozen model. Each distinct text is encoded once and cached on disk."""

import hashlib
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from waylore._core.arrays import Floats
from waylore._core.display import log, progress
from waylore._io.cache import cache_folder, verified, with_checksum
from waylore.errors import missing_extra
from waylore.language.pretrained import load_pretrained, weight_options

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

TEXT_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
"""Multilingual, since a map names its places in the language of the country."""

_TEXTS_PER_COMMIT = 512
"""The most that an interrupted run has to encode again."""
_NOT_CORRUPTION = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")


def embed_texts(texts: Sequence[str], model: str = TEXT_MODEL) -> Floats:
    """A float32 unit vector for each text, so that a dot product is the cosine similarity.

    `model` is a sentence-transformers model: its name on the Hugging Face hub, or a folder. It is
    loaded only if some text is not in the cache.
    """
    if not texts:
        return embed_texts([""], model)[:0]
    store = _VectorCache(cache_folder() / "texts" / f"{_fingerprint(model)}.sqlite")
    known = store.get(texts)
    # Texts of similar length share a batch, which then needs little padding.
    missing = sorted(set(texts) - known.keys(), key=lambda text: (len(text), text))
    if missing:
        encode = partial(_load(model, _fingerprint(model)).encode, normalize_embeddings=True)
        with progress("Encoding texts", len(missing)) as advance:
            for start in range(0, len(missing), _TEXTS_PER_COMMIT):
                batch = missing[start : start + _TEXTS_PER_COMMIT]
                vectors = np.asarray(encode(batch, show_progress_bar=False), np.float32)
                encoded = dict(zip(batch, map(bytes, vectors), strict=True))
                known |= encoded
                store.put(encoded)
                advance(len(batch))
    flat = np.frombuffer(bytearray().join(known[text] for text in texts), np.float32)
    return flat.reshape(len(texts), -1)


class _VectorCache:
    """A model's vectors in SQLite. Each holds a checksum and its text's hash, to detect damage."""

    def __init__(self, path: Path) -> None:
        self._path, self._usable = path, True

    def get(self, texts: Sequence[str]) -> dict[str, bytes]:
        found = {}

        def look_up(table: sqlite3.Connection) -> None:
            for text in dict.fromkeys(texts):
                for (stored,) in table.execute("SELECT vector FROM texts WHERE text = ?", [text]):
                    content = verified(stored) if isinstance(stored, bytes) else None
                    if content and content.startswith(prefix := _text_hash(text)):
                        found[text] = content.removeprefix(prefix)

        self._transaction(look_up)
        return found

    def put(self, vectors: dict[str, bytes]) -> None:
        rows = [
            (text, with_checksum(_text_hash(text) + vector)) for text, vector in vectors.items()
        ]
        self._transaction(lambda table: table.executemany("REPLACE INTO texts VALUES (?, ?)", rows))

    def _transaction(self, work: Callable[[sqlite3.Connection], object]) -> None:
        """Run `work`. A corrupt database is replaced, and an unusable one is skipped from now."""
        for last in (False, True) if self._usable else ():
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with closing(sqlite3.connect(self._path, timeout=60)) as table, table:
                    table.execute(
                        "CREATE TABLE IF NOT EXISTS texts (text TEXT PRIMARY KEY, vector BLOB)"
                    )
                    work(table)
                return
            except (OSError, sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
                if last or getattr(error, "sqlite_errorname", "").startswith(_NOT_CORRUPTION):
                    log.warning(
                        "Cannot use %s (%s), so texts are encoded again.", self._path, error
                    )
                    self._usable = False
                    return
                with suppress(OSError):
                    self._path.unlink()


def _text_hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:8]


def _fingerprint(model: str) -> str:
    """A digest of a model's name and, if it is a folder, of when its files last changed."""
    folder = Path(model).expanduser()
    files = sorted(folder.resolve().rglob("*")) if folder.is_dir() else []
    stamps = [(str(file), file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(stamps or model).encode()).hexdigest()[:16]


@lru_cache(maxsize=1)
def _load(model: str, fingerprint: str) -> "SentenceTransformer":
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise missing_extra("neural", "Text embeddings need") from error
    return load_pretrained(
        model,
        TEXT_MODEL,
        lambda name, source: SentenceTransformer(
            name, model_kwargs=weight_options(source), **source
        ),
    )
