"""Named tuples of arrays, as the flat names under which a model saves them."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from waylore.arrays import Array

G = TypeVar("G", bound=NamedTuple)


def flatten(groups: Mapping[str, NamedTuple]) -> dict[str, Array]:
    """Each field as `group.field`."""
    return {
        f"{name}.{field}": array
        for name, group in groups.items()
        for field, array in group._asdict().items()
    }


def unflatten(arrays: Mapping[str, Array], name: str, kind: type[G]) -> G:
    """One of the groups given to `flatten`."""
    return kind._make(arrays[f"{name}.{field}"] for field in kind._fields)
