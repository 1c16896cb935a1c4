"""Road embeddings, road classification, and alignment to other taxonomies.

model = roads.fit("porto.osm.pbf")
model.classify("malta.osm.pbf")
model.embed("malta.osm.pbf")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from waylore.roads.alignment import align, evaluate_alignment
    from waylore.roads.alignment.mapping import map_labels
    from waylore.roads.model import RoadModel, classify, embed, evaluate, fit, load

__all__ = [
    "RoadModel",
    "align",
    "classify",
    "embed",
    "evaluate",
    "evaluate_alignment",
    "fit",
    "load",
    "map_labels",
]

_HOMES = {
    "align": "alignment",
    "evaluate_alignment": "alignment",
    "map_labels": "alignment.mapping",
}


def __getattr__(name: str) -> Any:
    """Import on first use: classes need no torch, and embeddings no language model."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'model')}"), name)


def __dir__() -> list[str]:
    return __all__
