"""Options as fields of a dataclass, from which the command line makes its flags."""

from collections.abc import Sequence
from dataclasses import field, fields
from numbers import Integral
from typing import Any

from waylore.errors import InputError

TRAINING_CALLS = ("fit", "evaluate", "analyze")
ALL_CALLS = (*TRAINING_CALLS, "predict")


def option(
    default: Any,
    help: str,
    *,
    metavar: str | None = None,
    choices: Sequence[str] = (),
    minimum: int | None = None,
    repeatable: bool = False,
    trips: bool = False,
    calls: Sequence[str] = TRAINING_CALLS,
) -> Any:
    """A dataclass field that `check_options` checks.

    A `repeatable` option ends up as a tuple. A task's option for `trips` takes anything that
    `read_trips` takes, and reaches the task as a `Dataset`. `calls` are those that take an engine's
    option, where "predict" stands for `load` and `unfitted`.
    """
    rules = {"choices": tuple(choices), "minimum": minimum, "repeatable": repeatable}
    usage = {"help": help, "metavar": metavar, "trips": trips, "calls": calls}
    return field(default=default, metadata=rules | usage)


def option_fields(kind: Any) -> dict[str, Any]:
    """The fields of a dataclass that `option` made, by name."""
    return {each.name: each for each in fields(kind) if "help" in each.metadata}


def check_options(options: Any) -> None:
    """Hold a frozen dataclass to the rules of its `option` fields; call it in `__post_init__`."""
    for name, each in option_fields(options).items():
        rules, value = each.metadata, getattr(options, name)
        if rules["repeatable"]:
            object.__setattr__(options, name, tuple(listed(value)))
        for one in listed(value) if rules["choices"] else ():
            if one not in rules["choices"]:
                raise InputError(f"`{name}=` takes {', '.join(rules['choices'])}; not {one!r}.")
        if rules["minimum"] is not None:
            check_count(name, value, rules["minimum"])


def check_count(name: str, value: object, minimum: int) -> None:
    """Refuse anything but None or a whole number from `minimum` up."""
    if value is not None and (not isinstance(value, Integral) or int(value) < minimum):
        raise InputError(f"`{name}=` must be {minimum} or more, not {value!r}.")


def listed(value: object) -> list[Any]:
    """The values of an option that may be given once, several times or not at all."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | set) else [value]
