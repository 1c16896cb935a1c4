"""Flags from dataclasses."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import Field, is_dataclass
from typing import Annotated, Any, NamedTuple, get_args

from typer import Option, Typer

from waylore._core.flag_names import with_flags
from waylore.errors import InputError

_ONCE = {
    "--by": "Put commas between the groups.",
    **dict.fromkeys(("--when", "--before", "--after"), 'Join its parts, as in "mon-fri 16-19".'),
    **dict.fromkeys(("--street", "--target", "--zones"), "Run the command for each."),
}
"""Flags that people repeat to add a value, where typer would keep only the last."""


class FlagsOf(NamedTuple):
    """In an annotation: the parameter gets a dict of whichever of these options were given."""

    find: Callable[[], Iterable[tuple[str, Field[Any]]]]
    """Gives fields made by `option`, each with the task or engine that it belongs to."""


def check_repeats(words: Sequence[str]) -> None:
    """Refuse a command that would silently lose a filter or a group."""
    flags = [word.partition("=")[0] for word in words]
    for flag, advice in _ONCE.items():
        if flags.count(flag) > 1:
            raise InputError(f"Give {flag} only once. {advice}")


def expanded(group: Typer, words: Sequence[str] | None) -> Typer:
    """A group whose commands have all their flags: those among `words`, or else all.

    The rest keep only their help, since finding a command's flags may import much of the library.
    """
    group = copy.copy(group)
    group.registered_commands = list(map(copy.copy, group.registered_commands))
    group.registered_groups = list(map(copy.copy, group.registered_groups))
    for info in group.registered_commands:
        assert info.callback is not None
        name = info.name or info.callback.__name__.replace("_", "-")
        wanted = words is None or name in words
        info.name, info.help = name, info.callback.__doc__
        info.callback = _with_groups(info.callback) if wanted else lambda: None
    for member in group.registered_groups:
        assert member.typer_instance is not None
        member.typer_instance = expanded(member.typer_instance, words)
    return group


def _with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take dataclasses and `FlagsOf`, whose fields typer then sees as its options."""
    groups: dict[str, tuple[Callable[..., Any], list[inspect.Parameter]]] = {}
    flat = []
    for name, parameter in inspect.signature(command).parameters.items():
        members, kind = [parameter], parameter.annotation
        if is_dataclass(kind) and isinstance(kind, type):
            members = list(inspect.signature(kind).parameters.values())
            groups[name] = kind, members
        elif isinstance(source := (None, *get_args(kind))[-1], FlagsOf):
            members = _parameters(source.find())
            groups[name] = _given, members
        flat += [member.replace(kind=member.KEYWORD_ONLY) for member in members]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, (build, members) in groups.items():
            given[name] = build(**{member.name: given.pop(member.name) for member in members})
        command(**given)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _parameters(fields: Iterable[tuple[str, Field[Any]]]) -> list[inspect.Parameter]:
    """One flag for each name, with the help of all that share it."""
    owners: dict[str, dict[Field[Any], list[str]]] = {}
    for owner, field in fields:
        owners.setdefault(field.name, {}).setdefault(field, []).append(owner)
    parameters = []
    for name, shared in owners.items():
        field = next(iter(shared))
        text = " ".join(_help(one, names) for one, names in shared.items())
        rules, flag = field.metadata, f"--{name.replace('_', '-')}"
        kinds = set(get_args(field.type)) or {field.type}
        kind: Any = str if str in kinds else next(iter({bool, int, float} & kinds), str)
        if rules["repeatable"] or rules["trips"]:
            kind, text = list[str], f"{text} Repeatable."
        elif field.default is True or (kind is bool and field.default is None):
            flag += f"/--no-{flag[2:]}"
        metavar = rules["metavar"] or "|".join(rules["choices"]) or None
        annotation = Annotated[kind | None, Option(flag, help=text, metavar=metavar)]
        parameters.append(
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
            )
        )
    return parameters


def _help(field: Field[Any], owners: list[str]) -> str:
    text, rules = with_flags(field.metadata["help"]), field.metadata
    if len(owners) == 1 and owners[0]:
        text = f"{owners[0]}: {text}"
    if rules["choices"] and rules["metavar"]:
        text = f"{text.removesuffix('.')}: {', '.join(rules['choices'])}."
    return f"{text} [default: {field.default}]" if field.default else text
