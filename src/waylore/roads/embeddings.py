"""A road encoder and its gate, as the tables that they give. Importing this needs no torch."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from waylore._io.tables import vector_frame
from waylore.city import City
from waylore.errors import ModelError
from waylore.roads.segment_tables import segment_table

if TYPE_CHECKING:
    from waylore.roads.semantic import Encoder, Gate

_FOLDERS = _ENCODER, _GATE = "encoder", "gate"


@dataclass(frozen=True, eq=False)
class Embedder:
    """Kept as its files until it is used, so that classifying never waits for torch."""

    files: dict[str, bytes]
    settings: dict[str, Any]

    @classmethod
    def fit(cls, cities: list[City], gate: bool, seed: int, **settings: Any) -> "Embedder":
        """Train the encoder without labels; then, if asked, a gate for road class."""
        from waylore.roads.semantic import Encoder, Gate, Settings

        encoder = Encoder.fit(cities, Settings(**settings), seed)
        with TemporaryDirectory() as name:
            encoder.save(Path(name, _ENCODER))
            if gate and encoder.settings.samples:
                Gate.fit(encoder, cities, seed=seed).save(Path(name, _GATE))
            return cls.load(Path(name), asdict(encoder.settings))

    @classmethod
    def load(cls, folder: Path, settings: dict[str, Any]) -> "Embedder":
        paths = (path for part in _FOLDERS for path in (folder / part).rglob("*") if path.is_file())
        return cls(
            {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}, settings
        )

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    @property
    def encoder(self) -> "Encoder":
        return self._networks[0]

    @property
    def gate(self) -> "Gate":
        if (gate := self._networks[1]) is None:
            raise ModelError(
                "This model has no gate, which needs POIs or land use and roads of two classes or "
                "more. Fit it on a map that has them."
            )
        return gate

    def table(self, city: City, gated: bool, geometry: bool) -> pl.DataFrame:
        """A row for each segment, and a column for each dimension."""
        vectors = (self.gate if gated else self.encoder).embed(city)
        columns = vector_frame(vectors)
        return segment_table(city, np.arange(len(vectors)), columns, geometry)

    def weights(self, city: City) -> pl.DataFrame:
        """A row for each piece and each of its context nodes, under the piece's forward segment."""
        weights = self.gate.weights(city)
        piece = weights["piece"].to_numpy()
        return weights.select(
            pl.Series("segment_id", city.network.segment_id[2 * piece]),
            "way_id",
            city.pieces["name"].gather(piece).alias("road"),
            pl.exclude("piece", "way_id"),
        )

    @cached_property
    def _networks(self) -> "tuple[Encoder, Gate | None]":
        from waylore.roads.semantic import Encoder, Gate

        with TemporaryDirectory() as name:
            self.save(folder := Path(name))
            encoder = Encoder.load(folder / _ENCODER)
            has_gate = (folder / _GATE).is_dir()
            return encoder, Gate.load(folder / _GATE, encoder) if has_gate else None
