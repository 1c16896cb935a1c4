"""The map, models and recent trips that a worker answers with, kept in step with their files."""

import gc
import json
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from waylore._core.memory import release_freed_memory
from waylore._core.threads import JOBS
from waylore._io.files import whole_folder
from waylore._io.manifest import MANIFEST, reading_manifest
from waylore.city import City, Profile, read_city
from waylore.errors import InputError, ModelError, WayloreError
from waylore.model.files import FORMAT_VERSION, read_pipeline
from waylore.model.model import Model
from waylore.serve import metrics
from waylore.serve.logs import reason_for, server_log
from waylore.serve.osrm import Services
from waylore.serve.settings import ServerSettings
from waylore.serve.watching import FolderWatch, RecentFolder, check_reading
from waylore.tasks.travel_time import TASK
from waylore.workflows.planner import Planner

_POLL_S = 0.25
_MOST_REST_S = 10.0
_RELEASE_S = 5.0
PRIORS = "priors"


class ServedModel(NamedTuple):
    """A model, and the start of its manifest's checksum, which is the same on every machine."""

    model: Model
    version: str


class Snapshot(NamedTuple):
    """All that a request uses. It takes one snapshot, so a change never reaches it half way."""

    planner: Planner
    services: Services
    models: Mapping[str, ServedModel]
    """By task."""

    @property
    def recent_trips(self) -> int:
        """Only a trip that is wholly matched counts."""
        return 0 if (recent := self.planner.recent) is None else int(recent.whole.sum())

    @property
    def last_recent_fix_s(self) -> float:
        """In seconds since 1970, or 0."""
        recent = self.planner.recent
        return 0 if recent is None else float(np.fmax.reduce(recent.trips.time, initial=0))


class Catalog:
    """Holds the `current` snapshot, and replaces it once the next is whole and warm."""

    def __init__(self, settings: ServerSettings, shared: Path) -> None:
        self._settings = settings
        self._watches = [FolderWatch(folder) for folder in settings.models]
        self._copies = [shared / f"model-{number}" for number in range(len(settings.models))]
        self._refused: set[int] = set()
        metrics.REFUSED.labels("model").set(0)
        check_reading(settings.reading)
        # A worker that replaces a dead one starts with the models that the others have.
        if all(copy.exists() for copy in self._copies):
            self._start([read_served_model(copy) for copy in self._copies])
            for number in range(len(self._copies)):
                self._take_up_model(number)
        else:
            self._start([read_served_model(folder) for folder in settings.models])
        self._recent = None
        if settings.recent is not None:
            box = self.current.planner.city.box
            self._recent = RecentFolder(settings.recent, settings.reading, box)
            self._take_up_recent(self._recent)
        for number in range(len(self._copies)):
            if not self._copies[number].exists():
                self._keep_copy(number)

    def watch(self) -> None:
        """For ever take up changed files, and release the memory of old ones and of requests."""
        JOBS.set(self._settings.jobs)
        recent_due = release_due = 0.0
        while True:
            time.sleep(_POLL_S)
            if time.monotonic() >= release_due:
                release_freed_memory()
                release_due = time.monotonic() + _RELEASE_S
            for number, folder in enumerate(self._watches):
                if folder.has_changed():
                    self._take_up_model(number)
            began = time.monotonic()
            if self._recent is not None and began >= recent_due:
                if self._recent.watch.has_changed():
                    self._take_up_recent(self._recent)
                # A busy or huge folder must leave most of the worker's time for requests.
                ended = time.monotonic()
                recent_due = ended + min(4 * (ended - began), _MOST_REST_S)

    def _start(self, served: list[ServedModel]) -> None:
        settings, self._tasks = self._settings, [one.model.task.name for one in served]
        for task in self._tasks:
            if self._tasks.count(task) > 1:
                raise InputError(f"Give `model=` once for each task, but two are for {task}.")
        if TASK.name not in self._tasks:
            server_log.warning("No travel-time model: times come from physical priors alone.")
        city = read_city(
            settings.map, profile=settings.profile or _profile(served), pois=settings.pois
        )
        for one in served:
            _check_place(one.model, city)
        self._publish(_warm(city, dict(zip(self._tasks, served, strict=True)), None))

    def _take_up_model(self, number: int) -> None:
        folder, task, now = self._settings.models[number], self._tasks[number], self.current
        try:
            served = read_served_model(folder)
            if served.model.task.name != task:
                raise ModelError(f"It is a model for {served.model.task.name}, not for {task}.")
            if served.version != now.models[task].version:
                _check_place(served.model, now.planner.city)
                models = {name: now.models[name] for name in self._tasks} | {task: served}
                self._publish(_warm(now.planner.city, models, now.planner.recent))
                metrics.MODELS.labels(task, now.models[task].version).set(0)
                server_log.info("Took up %s: %s model %s.", folder, task, served.version)
                self._keep_copy(number)
            self._refused.discard(number)
        except Exception as error:
            self._refused.add(number)
            server_log.warning(
                "Refused %s; model %s stays. %s",
                *(folder, now.models[task].version, reason_for(error)),
            )
        metrics.REFUSED.labels("model").set(len(self._refused))
        del now
        gc.collect()

    def _take_up_recent(self, folder: RecentFolder) -> None:
        now, failed = self.current, False
        try:
            trips = folder.read()
            planner = now.planner.with_recent(trips)
            self._publish(_snapshot(planner, now.models))
            if trips is not None or now.planner.recent is not None:
                server_log.info("Took up %d recent trips.", self.current.recent_trips)
        except Exception as error:
            failed = True
            self._publish(_snapshot(now.planner.with_recent(None), now.models))
            server_log.warning("No recent trips are in use. %s", reason_for(error))
        metrics.set_recent(self.current.recent_trips, self.current.last_recent_fix_s)
        metrics.REFUSED.labels("recent").set(max(len(folder.refused), failed))

    def _publish(self, snapshot: Snapshot) -> None:
        self.current = snapshot
        for task, served in snapshot.models.items():
            metrics.MODELS.labels(task, served.version).set(1)

    def _keep_copy(self, number: int) -> None:
        """Copy a model that works, in case its folder is damaged by the time a worker dies."""
        folder, served = self._settings.models[number], self.current.models[self._tasks[number]]
        with suppress(WayloreError, OSError), whole_folder(self._copies[number], "a model") as copy:
            shutil.copytree(folder, copy, dirs_exist_ok=True, copy_function=shutil.copyfile)
            with reading_manifest(copy, FORMAT_VERSION):
                if _version(copy) != served.version:
                    raise ModelError(f"{folder} has changed again.")


def read_served_model(folder: Path) -> ServedModel:
    """A model and its version. One that would ask a chat model is refused."""
    with reading_manifest(folder, FORMAT_VERSION):  # which fails if the folder changes meanwhile
        version, pipeline = _version(folder), read_pipeline(folder)
    if pipeline.chat is not None or pipeline.has(lambda engine: engine.costs_money):
        raise ModelError(
            f"{folder} is a model by {pipeline.name}, which asks a chat model. It is not served, "
            "so that no request can spend money or reach another host."
        )
    return ServedModel(Model(pipeline), version)


def _version(folder: Path) -> str:
    return str(json.loads((folder / MANIFEST).read_bytes())["checksum"])[:12]


def _profile(served: list[ServedModel]) -> Profile:
    areas = (one.model.pipeline.coverage for one in served)
    return next((area.profile for area in areas if area and len(area.known)), "car")


def _check_place(model: Model, city: City) -> None:
    if (area := model.pipeline.coverage) is not None:
        area.check_profile(city)
        if not area.holds(city.network.lon, city.network.lat).any():
            raise ModelError(
                f"The {model.task.name} model belongs to another place than the map.\n"
                f"  model: {area.box}\n  map: {city.box}"
            )


def _warm(city: City, models: Mapping[str, ServedModel], recent: object) -> Snapshot:
    others = {task: served.model for task, served in models.items()}
    planner = Planner(city, others.pop(TASK.name, None), recent).warm_up(*others.values())
    return _snapshot(planner, {TASK.name: ServedModel(planner.model, PRIORS), **models})


def _snapshot(planner: Planner, models: Mapping[str, ServedModel]) -> Snapshot:
    services = Services(planner)
    services.warm()
    return Snapshot(planner, services, models)
