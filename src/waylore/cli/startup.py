"""Savings in start-up time that only a command, which owns its process, may make."""

import sys
from importlib import import_module

_UNUSED = ("sklearn", "pandas")


def import_lightgbm_alone() -> None:
    """LightGBM spends over a second importing these, if installed, for wrappers that go unused."""
    hidden = [name for name in _UNUSED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None fails an import
    try:
        import_module("lightgbm")
    finally:
        for name in hidden:
            del sys.modules[name]
