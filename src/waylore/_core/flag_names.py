"""The library's messages in terms of the command's flags."""

import re

_FLAGS = {"city": "map", "columns": "column", "follow_ups": "follow-up"}
"""Python keywords whose flags have other names."""


def with_flags(message: str) -> str:
    """Rewrite `top=` as --top, `datum="bd09"` as --datum bd09, and `cut=False` as --no-cut."""
    return re.sub(r"`([a-z_]+)=([^`]*)`", _as_flag, message)


def _as_flag(found: re.Match[str]) -> str:
    name, value = found.groups()
    flag = _FLAGS.get(name, name.replace("_", "-"))
    if value in ("", "True", "False"):
        return f"--no-{flag}" if value == "False" else f"--{flag}"
    if pair := re.fullmatch(r"""\{["'](\w+)["']: (.*)\}""", value):
        return f"--{flag} {pair[1]}={_unquoted(pair[2])}"
    return f"--{flag} {_unquoted(value)}"


def _unquoted(value: str) -> str:
    """Without quotes, unless a shell needs them."""
    return re.sub(r"""^(["'])([\w./:+-]+)\1$""", r"\2", value)
