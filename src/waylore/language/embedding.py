"""Texts to vectors by a frozen model. Each distinct text is encoded once and kept on disk."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache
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

_TEXTS_A_COMMIT = 512
"""What an interrupted run loses at most."""
_NO_DAMAGE = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")


def embed_texts(texts: Sequence[str], model: str = TEXT_MODEL) -> Floats:
    """A float32 row of length 1 for each text, so that a dot product is a cosine.

    `model` is a sentence-transformers model: its name on the Hugging Face hub, or a folder. It is
    loaded only if some text is not in the cache.
    """
    if not texts:
        return embed_texts([""], model)[:0]
    store = _Store(cache_folder() / "texts" / f"{_version(model)}.sqlite")
    known = store.get(texts)
    # Texts of like length share a batch, which then needs little padding.
    missing = sorted(set(texts) - known.keys(), key=lambda text: (len(text), text))
    for batch in _encoded(missing, model):
        known |= batch
        store.put(batch)
    flat = np.frombuffer(bytearray().join(known[text] for text in texts), np.float32)
    return flat.reshape(len(texts), -1)


def _encoded(texts: list[str], model: str) -> Iterator[dict[str, bytes]]:
    if not texts:
        return
    encoder = _load(model, _version(model))
    with progress("Encoding texts", len(texts)) as advance:
        for start in range(0, len(texts), _TEXTS_A_COMMIT):
            batch = texts[start : start + _TEXTS_A_COMMIT]
            vectors = encoder.encode(batch, normalize_embeddings=True, show_progress_bar=False)
            yield dict(zip(batch, map(bytes, np.asarray(vectors, np.float32)), strict=True))
            advance(len(batch))


class _Store:
    """A model's table of vectors. Each is sealed with its text, since SQLite has no checksums."""

    def __init__(self, path: Path) -> None:
        self._path, self._usable = path, True

    def get(self, texts: Sequence[str]) -> dict[str, bytes]:
        found = {}

        def look_up(table: sqlite3.Connection) -> None:
            for text in dict.fromkeys(texts):
                for (stored,) in table.execute("SELECT vector FROM texts WHERE text = ?", [text]):
                    content = verified(stored) if isinstance(stored, bytes) else None
                    if content and content.startswith(label := _label(text)):
                        found[text] = content.removeprefix(label)

        self._use(look_up)
        return found

    def put(self, vectors: dict[str, bytes]) -> None:
        rows = [(text, with_checksum(_label(text) + vector)) for text, vector in vectors.items()]
        self._use(lambda table: table.executemany("REPLACE INTO texts VALUES (?, ?)", rows))

    def _use(self, work: Callable[[sqlite3.Connection], object]) -> None:
        """A damaged table is begun again, and one that cannot be used is done without."""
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
                if last or getattr(error, "sqlite_errorname", "").startswith(_NO_DAMAGE):
                    log.warning("Cannot use %s (%s), so texts are encoded anew.", self._path, error)
                    self._usable = False
                    return
                with suppress(OSError):
                    self._path.unlink()


def _label(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:8]


def _version(model: str) -> str:
    """A digest of a model's name and, if it is a folder, of when its files last changed."""
    folder = Path(model).expanduser()
    files = sorted(folder.resolve().rglob("*")) if folder.is_dir() else []
    stamps = [(str(file), file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(stamps or model).encode()).hexdigest()[:16]


@lru_cache(maxsize=1)
def _load(model: str, version: str) -> "SentenceTransformer":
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
