"""The JSON manifest of a model's folder, which vouches for itself and every other file in it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from waylore._io.files import PathLike, as_path, file_digest
from waylore._io.scratch import sweep
from waylore.errors import ModelError, WayloreError

MANIFEST = "manifest.json"


def write_manifest(folder: Path, format_version: int, facts: dict[str, Any]) -> None:
    """Record these facts, and the digest of each file that the folder now holds."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest = {
        "format_version": format_version,
        "waylore_version": version("waylore"),
        **facts,
        "files": {path.relative_to(folder).as_posix(): file_digest(path) for path in files},
    }
    manifest["checksum"] = _checksum(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


@contextmanager
def reading_manifest(path: PathLike, format_version: int) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield a checked folder and its manifest. A fact that the block cannot use is damage."""
    folder = as_path(path, "model")
    if not folder.exists():
        sweep(folder.resolve().parent)  # a killed run may have been about to put it there
    if not (folder / MANIFEST).is_file():
        raise ModelError(f"{path} is not a model: it is not a folder with a {MANIFEST}.")
    content = (folder / MANIFEST).read_bytes()
    try:
        manifest = json.loads(content)
        _check(folder, manifest, format_version)
        yield folder, manifest
    except WayloreError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(folder / MANIFEST) from error
    finally:
        if (folder / MANIFEST).read_bytes() != content:
            raise ModelError(f"Another run replaced {folder} while it was being read. Try again.")


def _check(folder: Path, manifest: dict[str, Any], format_version: int) -> None:
    stated = manifest.pop("checksum", None)
    sound = stated == _checksum(manifest)
    if (sound or stated is None) and manifest["format_version"] > format_version:
        raise ModelError(
            f"{folder} has format {manifest['format_version']}, and this Waylore reads up to "
            f"{format_version}. Upgrade Waylore."
        )
    if not sound:
        raise _damaged(folder / MANIFEST)
    for name, digest in manifest["files"].items():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            raise _damaged(folder / name)


def _checksum(manifest: dict[str, Any]) -> str:
    """Of the content alone, which a change of line ends or indentation leaves as it is."""
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _damaged(path: Path) -> ModelError:
    return ModelError(f"{path} is missing or damaged, or was edited. Restore it, or fit again.")
