"""A network's weights as safetensors, and its plain facts as JSON."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from waylore.errors import ModelError

_WEIGHTS = "weights.safetensors"
_FACTS = "facts.json"


def write(folder: Path, weights: dict[str, Tensor], facts: dict[str, Any]) -> None:
    """Write both files into a folder, which is made if need be."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _WEIGHTS).write_bytes(save(weights))
    (folder / _FACTS).write_text(json.dumps(facts, indent=1), encoding="utf-8")


@contextmanager
def reading(folder: Path) -> Iterator[tuple[dict[str, Tensor], dict[str, Any]]]:
    """Yield what `write` wrote. If the block cannot make sense of it, the model is damaged."""
    try:
        facts = json.loads((folder / _FACTS).read_text(encoding="utf-8"))
        yield load((folder / _WEIGHTS).read_bytes()), facts
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise ModelError(f"{folder} is missing or damaged. Restore it, or fit again.") from error
