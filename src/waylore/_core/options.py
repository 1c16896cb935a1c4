"""Options as fields of a dataclass, from which the command line makes its flags."""

from collections.abc import Sequence
from dataclasses import field, fields
from numbers import Integral
from typing import Any

from waylore.errors import InputError


def option(
    default: Any,
    help: str,
    *,
    metavar: str | None = None,
    choices: Sequence[str] = (),
    minimum: int | None = None,
    repeatable: bool = False,
) -> Any:
    """A dataclass field that `check_options` checks. A repeatable one ends up as a tuple."""
    rules = {"choices": tuple(choices), "minimum": minimum, "repeatable": repeatable}
    return field(default=default, metadata={"help": help, "metavar": metavar, **rules})


def check_options(options: Any) -> None:
    """Hold a frozen dataclass to the rules of its `option` fields; call it in `__post_init__`."""
    for each in fields(options):
        name, rules, value = each.name, each.metadata, getattr(options, each.name)
        if rules.get("repeatable"):
            object.__setattr__(options, name, tuple(listed(value)))
        for one in listed(value) if rules.get("choices") else ():
            if one not in rules["choices"]:
                raise InputError(f"`{name}=` takes {', '.join(rules['choices'])}; not {one!r}.")
        if rules.get("minimum") is not None:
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
