"""A road model: a classifier and an encoder, either of which may be missing, and its folder."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import polars as pl

from waylore._io.files import PathLike, reading_manifest, whole_folder, write_manifest
from waylore.errors import ModelError
from waylore.roads.embeddings import Embedder
from waylore.roads.maps import Map, as_city

if TYPE_CHECKING:
    from waylore.roads.classes import Classifier

FORMAT_VERSION = 1
_TASK = "roads"
_CLASSIFIER = "classifier"


@dataclass(frozen=True, eq=False, repr=False)
class RoadModel:
    """Answers for any city, seen or not."""

    classifier: "Classifier | None"
    embedder: Embedder | None
    record: dict[str, Any]
    """The `seed`, and the fingerprint, box and size of each of the `maps` that it was fitted on."""

    def classify(self, city: Map) -> pl.DataFrame:
        """A row for each segment of a street: its class, and whether its tag is `suspect`."""
        from waylore.roads.classes.table import class_table

        if self.classifier is None:
            raise ModelError(
                "This model has no classifier: its maps did not have roads of two classes or more."
            )
        return class_table(self.classifier, as_city(city))

    def embed(self, city: Map, *, gated: bool = False, geometry: bool = True) -> pl.DataFrame:
        """A row for each segment: `e0`, `e1` and so on. `gated` uses only the admitted context."""
        return self._embedder().table(as_city(city), gated, geometry)

    def weights(self, city: Map) -> pl.DataFrame:
        """Which POIs and land uses the gate admitted for each road, and how much they weighed."""
        return self._embedder().weights(as_city(city))

    def save(self, path: PathLike) -> None:
        """Write the model's folder, whole or not at all."""
        with whole_folder(path, "a model") as folder:
            if self.classifier:
                self.classifier.save(folder / _CLASSIFIER)
            if self.embedder:
                self.embedder.save(folder)
            facts = {
                "task": _TASK,
                "classifier": self.classifier and list(self.classifier.judges),
                "encoder": self.embedder and self.embedder.settings,
            }
            write_manifest(folder, FORMAT_VERSION, facts | self.record)

    @classmethod
    def load(cls, path: PathLike) -> "RoadModel":
        """Read a model's folder, checking every file against the manifest first."""
        from waylore.roads.classes import Classifier

        with reading_manifest(path, FORMAT_VERSION) as (folder, manifest):
            if manifest["task"] != _TASK:
                raise ModelError(
                    f"{path} is a model for {manifest['task']}, not roads. Run `roads fit`."
                )
            kinds, settings = manifest["classifier"], manifest["encoder"]
            return cls(
                Classifier.load(folder / _CLASSIFIER, kinds) if kinds else None,
                Embedder.load(folder, settings) if settings else None,
                {key: manifest[key] for key in ("seed", "maps")},
            )

    def _embedder(self) -> Embedder:
        if self.embedder is None:
            raise ModelError(
                "This model was fitted without embeddings. Fit it again, with the extra "
                '"neural" installed and without --no-embeddings.'
            )
        return self.embedder

    def __repr__(self) -> str:
        parts = {"classes": self.classifier, "embeddings": self.embedder}
        pieces = sum(source["pieces"] for source in self.record["maps"])
        held = " and ".join(name for name, part in parts.items() if part)
        return f"<RoadModel of {held}, fitted on {pieces:,} pieces of road>"
