"""A model's folder: the manifest that verifies it, and which model may replace it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from waylore._io.files import PathLike, as_path, check_folder, file_digest, sweep, whole_folder
from waylore.errors import ModelError, OutputError, WayloreError

MANIFEST = "manifest.json"


@contextmanager
def whole_model_folder(path: PathLike, task: str) -> Iterator[Path]:
    """As `whole_folder`, but it replaces no model of another task."""
    with whole_folder(path, "a model") as folder:
        _check_task(path, task)
        yield folder
        _check_task(path, task)  # another run may have written there meanwhile


def check_model_folder(path: PathLike, task: str) -> None:
    """Raise now what `whole_model_folder` would, before the model is fitted."""
    check_folder(path, "a model")
    _check_task(path, task)


def _check_task(path: PathLike, task: str) -> None:
    try:
        held = json.loads((as_path(path, "output") / MANIFEST).read_bytes())["task"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return  # a model with a damaged manifest can be fitted again
    if held != task:
        raise OutputError(
            f"{path} holds a model for {held}, which would be lost; name another folder."
        )


def write_manifest(folder: Path, format_version: int, fields: dict[str, Any]) -> None:
    """Write a model's manifest: these fields, each file's digest, and a checksum of it all."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest = {
        "format_version": format_version,
        "waylore_version": version("waylore"),
        **fields,
        "files": {path.relative_to(folder).as_posix(): file_digest(path) for path in files},
    }
    manifest["checksum"] = _checksum(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


@contextmanager
def reading_manifest(path: PathLike, format_version: int) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield a verified model folder and its manifest. A bad field in the block is a ModelError."""
    folder = as_path(path, "model")
    if not folder.exists():
        sweep(folder.resolve().parent)  # a killed run may have been about to put it there
    if not (folder / MANIFEST).is_file():
        raise ModelError(f"{path} is not a model: it is not a folder with a {MANIFEST}.")
    content = (folder / MANIFEST).read_bytes()
    try:
        manifest = json.loads(content)
        _verify_manifest(folder, manifest, format_version)
        yield folder, manifest
    except WayloreError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(folder / MANIFEST) from error
    finally:
        if (folder / MANIFEST).read_bytes() != content:
            raise ModelError(f"Another run replaced {folder} while it was being read. Try again.")


def _verify_manifest(folder: Path, manifest: dict[str, Any], format_version: int) -> None:
    stated = manifest.pop("checksum", None)
    is_intact = stated == _checksum(manifest)
    if (is_intact or stated is None) and manifest["format_version"] > format_version:
        raise ModelError(
            f"{folder} has format {manifest['format_version']}, and this Waylore reads up to "
            f"{format_version}. Upgrade Waylore."
        )
    if not is_intact:
        raise _damaged(folder / MANIFEST)
    for name, digest in manifest["files"].items():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            raise _damaged(folder / name)


def _checksum(manifest: dict[str, Any]) -> str:
    """A checksum of the parsed content, so that line ends and indentation do not matter."""
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _damaged(path: Path) -> ModelError:
    return ModelError(f"{path} is missing or damaged, or was edited. Restore it, or fit again.")
