"""A model's arrays and JSON facts on disk, and its numbering of segments."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from safetensors.numpy import load_file, save

from waylore._core.arrays import Array, Ints
from waylore.city import City

MODEL_FORMAT = 2
"""The version of a trip model's folder; `model/files.py` says what each holds."""

_Group = TypeVar("_Group", bound=NamedTuple)


def save_state(folder: Path, arrays: dict[str, Array], facts: dict[str, Any]) -> None:
    """Write arrays as safetensors and facts as JSON."""
    packed = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    (folder / "arrays.safetensors").write_bytes(save(packed))
    (folder / "facts.json").write_text(json.dumps(facts, indent=1), encoding="utf-8")


def load_state(folder: Path) -> tuple[dict[str, Array], dict[str, Any]]:
    """Read what `save_state` wrote."""
    facts = json.loads((folder / "facts.json").read_text(encoding="utf-8"))
    return load_file(folder / "arrays.safetensors"), facts


def flatten(
    groups: Mapping[str, NamedTuple], stored_as: Mapping[str, str] = {}
) -> dict[str, Array]:
    """Named tuples of arrays as one dict, keyed `group.field`.

    `stored_as` gives the key of any field that saved models know by another name.
    """
    return {
        f"{name}.{stored_as.get(field, field)}": array
        for name, group in groups.items()
        for field, array in group._asdict().items()
    }


def unflatten(
    arrays: Mapping[str, Array], name: str, kind: type[_Group], stored_as: Mapping[str, str] = {}
) -> _Group:
    """One of the groups given to `flatten`."""
    return kind._make(arrays[f"{name}.{stored_as.get(field, field)}"] for field in kind._fields)


@dataclass(frozen=True, eq=False)
class KnownSegments:
    """The segments seen in training, numbered in a way that holds on any crop of the map."""

    ids: Ints
    """Sorted."""

    @classmethod
    def among(cls, city: City, segments: Ints, min_count: int = 1) -> "KnownSegments":
        """The segments that occur at least `min_count` times."""
        frequent = np.bincount(segments, minlength=len(city)) >= min_count
        return cls(np.sort(city.network.segment_id[frequent]))

    def __len__(self) -> int:
        return len(self.ids)

    def rows(self, city: City) -> Ints:
        """The model's number for each of a city's segments; `len(self)` for an unknown one."""
        return city.derived(self._rows)

    def _rows(self, city: City) -> Ints:
        ids = city.network.segment_id
        rows = np.searchsorted(self.ids, ids)
        return np.where(np.append(self.ids, -1)[rows] == ids, rows, len(self))
