"""A model as a folder: a JSON manifest, and a subfolder for each engine."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from safetensors.numpy import load_file, save

from waylore._core.display import log
from waylore._core.geometry import Box
from waylore._io.files import PathLike, reading_manifest, whole_folder, write_manifest
from waylore.analysis.model import Member, Model
from waylore.analysis.place import Place
from waylore.engines import ASKING_ENGINE, Estimator, find_predictor
from waylore.engines.common.state import KnownSegments
from waylore.errors import ModelError
from waylore.tasks import TASK_NAMES, Task, find_task

if TYPE_CHECKING:
    from waylore.analysis.consultant import Consultant
    from waylore.engines.trajmllm.questioner import Questioner
    from waylore.tasks.own import OwnTask

FORMAT_VERSION = 1
_SEGMENTS = "segments.safetensors"
_TASK, _ROUNDS, _GROUND = "task.toml", "rounds.json", "ground"
_PLACE = ("box", "profile", "timezone")
_RECORD = ("seed", "inputs", "map_fingerprint", "simulated", "trips", "scores")


def save_model(model: Model, path: PathLike) -> None:
    """Write a model, whole or not at all."""
    with whole_folder(path, "a model") as folder:
        write_model(model, folder)


def write_model(model: Model, folder: Path) -> None:
    """Write a model into a new folder."""
    folder.mkdir(parents=True, exist_ok=True)
    settings, consultant = {}, model.consultant
    for engine, answerer, _ in model.members:
        (folder / engine).mkdir()
        if model.record and consultant is not None:
            settings[engine] = _write_consultant(consultant, folder)
        elif model.record and isinstance(answerer, Estimator):
            answerer.save(folder / engine)
            settings[engine] = answerer.settings()
        else:
            raise ModelError("A model that was never fitted has nothing to save.")
    place = model.place
    if place is not None:
        (folder / _SEGMENTS).write_bytes(save({"segment_id": place.known.ids}))
    facts = {
        "task": model.task.name,
        "engine": model.engine,
        "weights": {member.engine: member.weight for member in model.members},
        "settings": settings,
        **model.record,
        "place": None if place is None else {key: getattr(place, key) for key in _PLACE},
    }
    write_manifest(folder, FORMAT_VERSION, facts)
    if consultant is not None:  # after the manifest, which would refuse these files once edited
        consultant.questioner.save(folder / ASKING_ENGINE)


def load_model(path: PathLike) -> Model:
    """Read a model's folder, checking its files against the manifest first."""
    with reading_manifest(path, FORMAT_VERSION) as (folder, manifest):
        task = find_task(manifest["task"] if manifest["task"] in TASK_NAMES else folder / _TASK)
        weights, asking = dict(manifest["weights"]), manifest["settings"].get(ASKING_ENGINE)
        record, place = {key: manifest[key] for key in _RECORD}, None
        if manifest["place"]:
            known = KnownSegments(load_file(folder / _SEGMENTS)["segment_id"])
            box, profile, timezone = (manifest["place"][key] for key in _PLACE)
            place = Place(Box(*box), known, profile, timezone)
        if asking is not None:
            member = Member(ASKING_ENGINE, _read_consultant(task, folder, asking))
            return Model(task, (member,), place, record)
        members = (
            Member(engine, find_predictor(engine, task.name).load(folder / engine), weight)
            for engine, weight in weights.items()
        )
        return Model(task, tuple(members), place, record)


def _write_consultant(consultant: "Consultant", folder: Path) -> dict[str, Any]:
    """The server is left out: a model's folder must not decide where anyone's trips are sent."""
    questioner, ground = consultant.questioner, consultant.ground
    rounds = json.dumps(consultant.rounds, indent=1, ensure_ascii=False)
    (folder / _ROUNDS).write_text(rounds, encoding="utf-8")
    if questioner.task.name not in TASK_NAMES:
        (folder / _TASK).write_text(cast("OwnTask", questioner.task).text, encoding="utf-8")
    if ground is not None and ground.record:
        write_model(ground, folder / _GROUND)
    return {
        "llm": consultant.channel.settings.llm,
        "ground": ground and ("fitted" if ground.record else "priors"),
        "cascade": consultant.cascade,
        "wording": _digest(questioner),
    }


def _read_consultant(task: Task[Any, Any], folder: Path, settings: dict[str, Any]) -> "Consultant":
    from waylore.analysis.asking import initial_consultant
    from waylore.engines.trajmllm.questioner import Questioner

    questioner, ground = Questioner.load(task, folder / ASKING_ENGINE), None
    if _digest(questioner) != settings["wording"]:
        log.info("%s has been edited; its recorded scores are from before.", folder)
    if settings["ground"]:
        fitted = settings["ground"] == "fitted"
        ground = load_model(folder / _GROUND) if fitted else Model.unfitted(task)
    return replace(
        initial_consultant(task),
        questioner=questioner,
        ground=ground,
        cascade=settings["cascade"],
        rounds=json.loads((folder / _ROUNDS).read_text(encoding="utf-8")),
    )


def _digest(questioner: "Questioner") -> str:
    return hashlib.sha256(repr([questioner.prompt, questioner.facts()]).encode()).hexdigest()
