"""The engines by name, and the options that each is given."""

import copy
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from waylore._core.options import listed, option_fields
from waylore.engines.base import Config, Engine, Estimator
from waylore.engines.classic import ENGINE as CLASSIC
from waylore.engines.trajcogn import ENGINE as TRAJCOGN
from waylore.engines.trajmllm import ENGINE as TRAJMLLM
from waylore.errors import InputError
from waylore.tasks import TASKS, Task

AUTO = "auto"
ENGINES = {engine.name: engine for engine in (CLASSIC, TRAJCOGN, TRAJMLLM)}
_BUILT_IN = (AUTO, *ENGINES)


def register_engine(engine: Engine) -> None:
    """Make an engine known by its name to `fit`, `evaluate`, `analyze`, `load` and the commands."""
    if engine.name in _BUILT_IN:
        raise InputError(f"{engine.name} is a built-in engine; choose another name.")
    if not re.fullmatch(r"\w[\w-]*", engine.name):  # it names a folder in saved models
        raise InputError(f"An engine's name has letters, digits, - and _; not {engine.name!r}.")
    ENGINES[engine.name] = engine


def find_engine(name: str) -> Engine:
    """The engine of this name. For `auto`, the one that it always fits."""
    if name == AUTO:
        return next(engine for engine in ENGINES.values() if engine.joins_auto)
    if name not in ENGINES:
        raise InputError(f"There is no engine {name!r}. Choose from {AUTO}, {', '.join(ENGINES)}.")
    return ENGINES[name]


def engine_for(task: Task[Any, Any], name: str) -> Engine:
    """The engine of this name, if it answers this task and is installed."""
    engine = find_engine(name)
    able = [other.name for other in ENGINES.values() if other.answers(task)]
    if name == AUTO:
        engine = next((ENGINES[one] for one in able if ENGINES[one].joins_auto), engine)
    if not engine.answers(task):
        tasks = ", ".join([one for one in engine.estimators if one in TASKS] or engine.estimators)
        advice = f'For {task.name}, pass `engine="{able[0]}"`.' if able else ""
        raise InputError(f"The {engine.name} engine answers only {tasks}. {advice}".strip())
    engine.check_installed()
    return engine


def engine_of(estimator: object, task: Task[Any, Any], name: str | None = None) -> Engine:
    """An engine for a user's own estimator: a class, or an object with its parameters set."""
    kind = estimator if isinstance(estimator, type) else type(estimator)
    if not issubclass(kind, Estimator):
        raise InputError(
            f"`engine=` takes a name, a model or a waylore.Estimator; not {kind.__name__}."
        )

    if estimator is kind and not inspect.ismethod(kind.fit):
        raise InputError(f"`fit` is no class method, so pass an object: {kind.__name__}().")

    class Prototype(kind):  # type: ignore[misc, valid-type]
        @classmethod
        def fit(cls, training: Any, config: Any, /) -> Any:
            return copy.deepcopy(estimator).fit(training, config)  # type: ignore[attr-defined]

    if name in ENGINES or name == AUTO:
        raise InputError(f"{name} is the name of an engine; give your estimator another.")
    estimators = {task.kind: kind if estimator is kind else Prototype}
    return Engine(name or kind.__name__, estimators, runs_in_partitions=False)


def options_of(engine: Engine, call: str) -> dict[str, Any]:
    """The fields of an engine's config that "fit", "evaluate", "analyze" or "predict" takes."""
    every = option_fields(engine.config)
    return {name: field for name, field in every.items() if call in field.metadata["calls"]}


def make_configs(
    engines: Sequence[Engine], options: Mapping[str, Any], call: str
) -> dict[str, Config]:
    """Each engine's config by its name. An option that none of them takes is refused."""
    chosen: dict[str, dict[str, Any]] = {engine.name: {} for engine in engines}
    for name, value in options.items():
        fields = {one.name: options_of(one, call).get(name) for one in engines}
        takers = {engine: field for engine, field in fields.items() if field is not None}
        if not takers:
            _refuse(name, value, call)
        elif (first := next(iter(takers.values()))).metadata["repeatable"]:
            for engine, values in _shared_out(name, listed(value), takers).items():
                chosen[engine][name] = values
        elif value is not None or first.default is not None:
            for engine in takers:
                chosen[engine][name] = value
    return {engine.name: engine.config(**chosen[engine.name]) for engine in engines}


def _refuse(name: str, value: object, call: str) -> None:
    owners = [one for one in ENGINES.values() if name in option_fields(one.config)]
    if not owners:
        known = dict.fromkeys(name for one in ENGINES.values() for name in options_of(one, call))
        raise TypeError(f"There is no option {name!r}. Choose from {', '.join(known)}.")
    if value is None or value == () or value == []:
        return
    if takers := [one.name for one in owners if name in options_of(one, call)]:
        raise InputError(f"`{name}=` is for the {' or '.join(takers)} engine only.")
    calls = option_fields(owners[0].config)[name].metadata["calls"]
    raise InputError(f"`{name}=` applies only to {', '.join(calls)}.")


def _shared_out(name: str, values: list[Any], fields: dict[str, Any]) -> dict[str, list[Any]]:
    """Where engines have an option of the same name, each gets the values that it knows."""
    choices = {engine: field.metadata["choices"] for engine, field in fields.items()}
    if not all(choices.values()):
        return dict.fromkeys(fields, values)
    values = [str(value).lower() for value in values]
    known = dict.fromkeys(choice for some in choices.values() for choice in some)
    if unknown := [value for value in values if value not in known]:
        raise InputError(f"`{name}=` takes {', '.join(known)}; not {unknown[0]!r}.")
    return {engine: [one for one in values if one in some] for engine, some in choices.items()}
