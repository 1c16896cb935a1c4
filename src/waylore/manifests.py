"""The JSON manifest of a model's folder, which vouches for every other file in it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from waylore.errors import ModelError
from waylore.storage import PathLike, as_path, file_digest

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
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


@contextmanager
def reading_manifest(path: PathLike, format_version: int) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield a checked folder and its manifest. A fact that the block cannot use is damage."""
    folder = as_path(path, "model")
    if not (folder / MANIFEST).is_file():
        raise ModelError(f"{path} is not a model: it is not a folder with a {MANIFEST}.")
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if manifest["format_version"] > format_version:
            raise ModelError(
                f"{folder} has format {manifest['format_version']}, and this Waylore reads up to "
                f"{format_version}. Upgrade Waylore."
            )
        for name, digest in manifest["files"].items():
            if not (folder / name).is_file() or file_digest(folder / name) != digest:
                raise ModelError(
                    f"{folder / name} is missing or damaged. Restore it, or fit again."
                )
        yield folder, manifest
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{folder / MANIFEST} is damaged ({error}).") from error
