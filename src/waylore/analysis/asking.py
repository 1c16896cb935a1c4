"""A caller's options for trajmllm, and the models that they make."""

import math
from collections.abc import Callable
from dataclasses import fields, replace
from numbers import Real
from typing import Any

from waylore._io.files import as_path
from waylore.analysis.consultant import Channel, Consultant
from waylore.analysis.model import Member, Model
from waylore.analysis.options import Asking, listed
from waylore.engines import ASKING_ENGINE, check_engine
from waylore.engines.trajmllm.prompt import read_part
from waylore.engines.trajmllm.questioner import Questioner
from waylore.errors import InputError
from waylore.language import ChatSettings
from waylore.tasks import Task

_GROUNDED_TASKS = ("travel-time", "anomaly")
_CHAT_OPTIONS = {field.name for field in fields(ChatSettings)} - {"llm"}


def channels(options: Asking) -> list[Channel]:
    """One for each `llm`, and at least one. They share `max_cost` equally."""
    names: list[str | None] = [*dict.fromkeys(listed(options.get("llm")))] or [None]
    files = listed(options.get("import_replies"))
    if files and len(names) > 1:
        raise InputError("--import-replies holds the replies of one model; give one --llm or none.")
    shared: dict[str, Any] = {key: value for key, value in options.items() if key in _CHAT_OPTIONS}
    if (limit_usd := options.get("max_cost")) is not None:
        shared["max_cost_usd"] = limit_usd / len(names)
    return [Channel(ChatSettings(name, **shared), files) for name in names]


def one_channel(options: Asking) -> Channel:
    """For everything but `evaluate`."""
    first, *others = channels(options)
    if others:
        raise InputError("Only evaluate takes more than one --llm.")
    return first


def initial_consultant(task: Task[Any, Any]) -> Consultant:
    """With the shipped prompt and the default settings."""
    check_engine(ASKING_ENGINE, task.name)
    return Consultant(Questioner.initial(task), Channel(ChatSettings()))


def adjusted(consultant: Consultant, options: Asking, classic: Callable[[], Model]) -> Consultant:
    """With whatever the options change but the channel. `classic` makes the ground if need be."""
    questioner = consultant.questioner
    task, prompt = questioner.task, questioner.prompt
    changes: dict[str, Any] = {
        "theta_m": options.get("theta"),
        "max_pictures": options.get("max_pictures"),
        "without": tuple(sorted({part.lower() for part in listed(options.get("without"))})) or None,
    }
    settings = replace(questioner.settings, **{k: v for k, v in changes.items() if v is not None})
    if (local := options.get("local_knowledge")) is not None:
        prompt = replace(prompt, local=read_part(as_path(local, "local knowledge")))

    ground, cascade = options.get("ground"), options.get("cascade", consultant.cascade)
    if cascade is not None and task.name != "anomaly":
        raise InputError("--cascade applies to anomaly only.")
    if cascade is not None and not (isinstance(cascade, Real) and 0 <= cascade < math.inf):
        raise InputError(f"--cascade is a score from 0 up, where 1 is odd; not {cascade!r}.")
    if ground is not None and task.name not in _GROUNDED_TASKS:
        raise InputError(f"--ground applies to {' and '.join(_GROUNDED_TASKS)} only.")
    if ground is None:
        ground = consultant.ground or (None if cascade is None else "classic")
    return replace(
        consultant,
        questioner=replace(questioner, prompt=prompt, settings=settings),
        ground=None if ground is None else _ground(task, ground, classic),
        cascade=cascade,
    )


def _ground(task: Task[Any, Any], ground: object, classic: Callable[[], Model]) -> Model:
    from waylore.analysis.model_files import load_model

    if ground == "classic":
        return classic()
    model = ground if isinstance(ground, Model) else load_model(as_path(ground, "ground"))
    if model.task.name != task.name or model.consultant is not None:
        raise InputError(f"--ground takes classic, or a model for {task.name} by another engine.")
    return model


def as_model(consultant: Consultant, record: dict[str, Any] | None = None) -> Model:
    """A prompt holds anywhere, so the model belongs to a place only if its ground does."""
    place = None if consultant.ground is None else consultant.ground.place
    members = (Member(ASKING_ENGINE, consultant),)
    return Model(consultant.questioner.task, members, place, record or {})


def ready_model(
    consultant: Consultant, options: Asking, record: dict[str, Any] | None = None
) -> Model:
    """A model to predict with. With no history at hand, `classic` grounds it from priors."""
    task = consultant.questioner.task
    consultant = adjusted(consultant, options, lambda: Model.unfitted(task))
    return as_model(replace(consultant, channel=one_channel(options)), record)
