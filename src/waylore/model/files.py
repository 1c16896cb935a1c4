"""A model as a folder: a JSON manifest, and a subfolder for each engine.

Format 2 adds `seen.safetensors`, the `training` facts and travel time's further forms to format 1,
and puts the labels into the hashes of the input.
"""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from waylore._core.arrays import Ints
from waylore._core.display import log
from waylore._core.geometry import Box
from waylore._core.processes import refuse_if_forked
from waylore._io.files import PathLike
from waylore._io.manifest import reading_manifest, write_manifest
from waylore.engines.base import Config, Engine, Estimator
from waylore.engines.chat import ChatEstimator
from waylore.engines.common.state import MODEL_FORMAT, KnownSegments
from waylore.engines.registry import AUTO, ENGINES, engine_for
from waylore.errors import InputError, ModelError
from waylore.model.coverage import Coverage
from waylore.model.grounding import Grounded, wrap
from waylore.model.pipeline import Member, Pipeline
from waylore.tasks import TASKS, Task, find_task

FORMAT_VERSION = MODEL_FORMAT
ROUNDS = "rounds.json"
_SEGMENTS, _SEEN, _TASK, _GROUND = "segments.safetensors", "seen.safetensors", "task.toml", "ground"
_COVERAGE = ("box", "profile", "timezone")
_RECORD = ("seed", "inputs", "map_fingerprint", "simulated", "training", "trips", "scores")


def write_pipeline(pipeline: Pipeline, folder: Path) -> None:
    """Write a model into a new folder."""
    if not pipeline.record:
        raise ModelError("A model that was never fitted has nothing to save.")
    folder.mkdir(parents=True, exist_ok=True)
    task, coverage, chat = pipeline.task, pipeline.coverage, pipeline.chat
    settings = {}
    for engine, estimator, _ in pipeline.members:
        if ENGINES.get(engine.name) is not engine:
            raise ModelError(f"To save a model by {engine.name}, register it as an engine first.")
        (folder / engine.name).mkdir()
        settings[engine.name] = estimator.settings()
        if chat is None:
            estimator.save(folder / engine.name)
        else:
            settings[engine.name]["wording"] = chat.prompt_digest()
    if isinstance(chat, Grounded) and chat.ground.record:
        write_pipeline(chat.ground, folder / _GROUND)
    texts = {**pipeline.notes, **({} if task.source is None else {_TASK: task.source})}
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    if coverage is not None:
        (folder / _SEGMENTS).write_bytes(save({"segment_id": coverage.known.ids}))
    if pipeline.seen is not None:
        (folder / _SEEN).write_bytes(save({"trip_hash": pipeline.seen}))
    facts = {
        "task": task.name,
        "engine": pipeline.name,
        "weights": {member.engine.name: member.weight for member in pipeline.members},
        "settings": settings,
        **pipeline.record,
        "place": coverage and {key: getattr(coverage, key) for key in _COVERAGE},
    }
    write_manifest(folder, FORMAT_VERSION, facts)
    if chat is not None:  # after the manifest, which would refuse the prompt once it is edited
        chat.save(folder / pipeline.name)


def read_pipeline(path: PathLike) -> Pipeline:
    """Read a model's folder, checking its files against the manifest first."""
    refuse_if_forked()
    with reading_manifest(path, FORMAT_VERSION) as (folder, manifest):
        files, name = manifest["files"], manifest["task"]
        if _TASK not in files and name not in TASKS:
            if name == "roads":
                raise ModelError(
                    f"{folder} is a road model, for the `roads` commands and `waylore.roads`. "
                    "Give a model that was fitted on trips."
                )
            raise ModelError(f"{folder} is a model for the task {name!r}. Register that first.")
        task = find_task(folder / _TASK if _TASK in files else name)
        members = tuple(
            _read_member(task, folder, engine, manifest["settings"][engine])._replace(weight=weight)
            for engine, weight in dict(manifest["weights"]).items()
        )
        coverage = None
        if manifest["place"]:
            known = KnownSegments(load_file(folder / _SEGMENTS)["segment_id"])
            box, profile, timezone = (manifest["place"][key] for key in _COVERAGE)
            coverage = Coverage(Box(*box), known, profile, timezone)
        seen = load_file(folder / _SEEN)["trip_hash"] if _SEEN in files else None
        notes = {ROUNDS: (folder / ROUNDS).read_text(encoding="utf-8")} if ROUNDS in files else {}
        manifest.setdefault("training", {})
        record = {key: manifest[key] for key in _RECORD}
        return Pipeline(task, members, coverage, record, seen, notes)


def seen_at_start(config: Config) -> Ints:
    """The `trip_hashes` of the trips of the model that an engine starts from, if any."""
    if config.starting_model is not None:
        with reading_manifest(config.starting_model, FORMAT_VERSION) as (folder, manifest):
            if _SEEN in manifest["files"]:
                return load_file(folder / _SEEN)["trip_hash"]
    return np.zeros(0, np.int64)


def _read_member(task: Task[Any, Any], folder: Path, name: str, settings: Any) -> Member:
    if name not in ENGINES:
        raise ModelError(f"{folder} is a model by the engine {name!r}. Register that first.")
    engine = engine_for(task, name)
    estimator: Estimator[Any, Any] = engine.estimator(task).load(folder / name)
    if isinstance(estimator, ChatEstimator):
        if estimator.prompt_digest() != settings["wording"]:
            log.info("%s has been edited; its recorded scores are from before.", folder)
        ground = None
        if settings.get("ground") == "fitted":
            ground = read_pipeline(folder / _GROUND)
        elif settings.get("ground"):
            ground = unfitted_pipeline(task, engine_for(task, AUTO))
        estimator = wrap(estimator, name, ground, settings.get("cascade"))
    return Member(engine, estimator)


def unfitted_pipeline(task: Task[Any, Any], engine: Engine) -> Pipeline:
    """A model that needs no files: physical priors, or a shipped prompt."""
    estimator = engine.estimator(task).unfitted()
    if estimator is None:
        raise InputError(
            f"The {engine.name} engine answers {task.name} only with a fitted model: fit one first."
        )
    if not isinstance(estimator, ChatEstimator):
        log.warning("No fitted model: the %s answers come from physical priors alone.", task.name)
    return Pipeline(task, (Member(engine, estimator),))
