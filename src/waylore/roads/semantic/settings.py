"""The choices that shape an encoder."""

import math
from dataclasses import dataclass

from waylore.errors import InputError
from waylore.language.embedding import TEXT_MODEL

_LIMITS = {
    "radius_m": (10, 1000),
    "decay_m": (1, math.inf),
    "samples": (0, math.inf),
    "width": (8, 1024),
    "layers": (1, 8),
    "steps": (1, math.inf),
}


@dataclass(frozen=True)
class Settings:
    """The defaults were chosen on validation roads in Porto."""

    text_model: str = TEXT_MODEL
    names: bool = False
    """Whether a place's name is encoded with its category, at many times the cost."""
    radius_m: float = 300.0
    decay_m: float = 120.0
    """Context at this distance weighs 1/e of that at the roadside."""
    samples: int = 32
    """K, the most context nodes for one road. With 0 no text model is needed."""
    width: int = 128
    layers: int = 2
    steps: int = 300

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            value, whole = getattr(self, name), not name.endswith("_m")
            if not (isinstance(value, int if whole else int | float) and least <= value <= most):
                kind = "a whole number" if whole else "a number"
                span = f"from {least} to {most}" if most < math.inf else f"of {least} or more"
                raise InputError(f"{name} is {value!r}; it must be {kind} {span}.")
