"""A model as a folder: a JSON manifest, and a subfolder for each engine."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file, save

from waylore.analysis.model import Member, Model
from waylore.analysis.place import Place
from waylore.engines import Predictor, find_predictor
from waylore.engines.state import KnownSegments
from waylore.errors import ModelError
from waylore.geometry import Box
from waylore.storage import PathLike, as_path, file_digest, whole_folder
from waylore.tasks import find_task

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_SEGMENTS = "segments.safetensors"
_PLACE = ("box", "profile", "timezone")
_RECORD = ("seed", "inputs", "map_fingerprint", "simulated", "trips", "scores")


def save_model(model: Model, path: PathLike) -> None:
    """Write a model, whole or not at all."""
    with whole_folder(path, "a model") as folder:
        write_model(model, folder)


def write_model(model: Model, folder: Path) -> None:
    """Write a model into a new folder."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = {}
    for engine, predictor, _ in model.members:
        if not model.record or not isinstance(predictor, Predictor):
            raise ModelError("A model that was never fitted has nothing to save.")
        (folder / engine).mkdir()
        predictor.save(folder / engine)
        settings[engine] = predictor.settings()
    place = model.place
    if place is not None:
        (folder / _SEGMENTS).write_bytes(save({"segment_id": place.known.ids}))
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest = {
        "format_version": FORMAT_VERSION,
        "waylore_version": version("waylore"),
        "task": model.task.name,
        "engine": model.engine,
        "weights": {member.engine: member.weight for member in model.members},
        "settings": settings,
        **model.record,
        "place": None if place is None else {key: getattr(place, key) for key in _PLACE},
        "files": {path.relative_to(folder).as_posix(): file_digest(path) for path in files},
    }
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def load_model(path: PathLike) -> Model:
    """Read a model's folder, checking every file against the manifest first."""
    folder = as_path(path, "model")
    if not (folder / _MANIFEST).is_file():
        raise ModelError(f"{path} is not a model: it is not a folder with a {_MANIFEST}.")
    try:
        manifest = json.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
        _check(folder, manifest)
        task, weights = find_task(manifest["task"]), dict(manifest["weights"])
        record, place = {key: manifest[key] for key in _RECORD}, None
        if manifest["place"]:
            known = KnownSegments(load_file(folder / _SEGMENTS)["segment_id"])
            box, profile, timezone = (manifest["place"][key] for key in _PLACE)
            place = Place(Box(*box), known, profile, timezone)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{folder / _MANIFEST} is damaged ({error}).") from error
    members = (
        Member(engine, find_predictor(engine, task.name).load(folder / engine), weight)
        for engine, weight in weights.items()
    )
    return Model(task, tuple(members), place, record)


def _check(folder: Path, manifest: dict[str, Any]) -> None:
    if manifest["format_version"] > FORMAT_VERSION:
        raise ModelError(
            f"{folder} has format {manifest['format_version']}, and this Waylore reads up to "
            f"{FORMAT_VERSION}. Upgrade Waylore."
        )
    for name, digest in manifest["files"].items():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            raise ModelError(f"{folder / name} is missing or damaged. Restore it, or fit again.")
