"""`RoadModel`, and the public calls that fit, load, apply and evaluate one."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from waylore._core.display import log
from waylore._io.files import PathLike
from waylore._io.manifest import reading_manifest, whole_model_folder, write_manifest
from waylore._io.tables import vector_frame
from waylore.city import City
from waylore.errors import InputError, ModelError, UnavailableError
from waylore.roads.classes.classifier import (
    RoadClassifier,
    TooFewClassesError,
    class_table,
    map_kind,
)
from waylore.roads.classes.evaluation import evaluate_classifier
from waylore.roads.classes.tag_values import check_tag
from waylore.roads.classes.tags import evaluate_tag, tag_table
from waylore.roads.graph import Map, as_city, segment_table
from waylore.roads.labels import NO_CLASS, TooSmallToSplitError, tagged_classes

if TYPE_CHECKING:
    from waylore.roads.semantic import Encoder, Gate

_CLASSIFIER, _ENCODER, _GATE = "classifier", "encoder", "gate"  # a model's subfolders

FORMAT_VERSION = 2
_TASK = "roads"

_SCORE_SCHEMA = {
    "model": pl.String,
    "samples": pl.Int64,
    "split": pl.String,
    "city": pl.String,
    "pieces": pl.Int64,
    "macro_f1": pl.Float64,
    "accuracy": pl.Float64,
}


@dataclass(frozen=True, eq=False)
class _StoredEncoder:
    """An encoder and its gate, kept as file contents so that classifying never imports torch."""

    files: dict[str, bytes]
    settings: dict[str, Any]

    @classmethod
    def fit(cls, cities: list[City], gate: bool, seed: int, **settings: Any) -> "_StoredEncoder":
        """Train the encoder without labels; then, if asked, a gate for road class."""
        from waylore.roads.semantic import Encoder, Gate, Settings

        encoder = Encoder.fit(cities, Settings(**settings), seed)
        with TemporaryDirectory() as name:
            encoder.save(Path(name, _ENCODER))
            if gate and encoder.settings.samples:
                Gate.fit(encoder, cities, seed=seed).save(Path(name, _GATE))
            return cls.load(Path(name), asdict(encoder.settings))

    @classmethod
    def load(cls, folder: Path, settings: dict[str, Any]) -> "_StoredEncoder":
        paths = (path for part in (_ENCODER, _GATE) for path in (folder / part).rglob("*"))
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths if p.is_file()}
        return cls(files, settings)

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    @cached_property
    def networks(self) -> "tuple[Encoder, Gate | None]":
        from waylore.roads.semantic import Encoder, Gate

        with TemporaryDirectory() as name:
            self.save(Path(name))
            encoder, gate = Encoder.load(Path(name, _ENCODER)), Path(name, _GATE)
            return encoder, Gate.load(gate, encoder) if gate.is_dir() else None

    @property
    def gate(self) -> "Gate":
        _, gate = self.networks
        if gate:
            return gate
        raise ModelError(
            "This model has no gate, which needs POIs or land use and roads of two classes or "
            "more. Fit it on a map that has them."
        )


@dataclass(frozen=True, eq=False, repr=False)
class RoadModel:
    """A road classifier and a road encoder, either of which may be missing. It suits any city."""

    _classifier: RoadClassifier | None
    _embedder: _StoredEncoder | None
    record: dict[str, Any]
    """The `seed`, and the fingerprint, box and size of each of the `maps` that it was fitted on."""

    def classify(self, city: Map) -> pl.DataFrame:
        """A row for each segment of a street: its class, and whether its tag is `suspect`."""
        if self._classifier is None:
            raise ModelError(
                "This model has no classifier: its maps did not have roads of two classes or more."
            )
        return class_table(self._classifier, as_city(city))

    def embed(self, city: Map, *, gated: bool = False, geometry: bool = True) -> pl.DataFrame:
        """A row for each segment: `e0`, `e1` and so on. `gated` uses only the admitted context."""
        stored, city = self._require_embedder(), as_city(city)
        encoder, _ = stored.networks
        vectors = (stored.gate if gated else encoder).embed(city)
        return segment_table(city, np.arange(len(vectors)), vector_frame(vectors), geometry)

    def weights(self, city: Map) -> pl.DataFrame:
        """The gate's weight for each road's POIs and land uses, under its forward segment."""
        stored, city = self._require_embedder(), as_city(city)
        weights = stored.gate.weights(city)
        piece = weights["piece"].to_numpy()
        return weights.select(
            pl.Series("segment_id", city.network.segment_id[2 * piece]),
            "way_id",
            city.pieces["name"].gather(piece).alias("road"),
            pl.exclude("piece", "way_id"),
        )

    def save(self, path: PathLike) -> None:
        """Write the model's folder atomically."""
        with whole_model_folder(path, _TASK) as folder:
            if self._classifier:
                self._classifier.save(folder / _CLASSIFIER)
            if self._embedder:
                self._embedder.save(folder)
            contents = {
                "task": _TASK,
                "classifier": self._classifier and list(self._classifier.base_classifiers),
                "encoder": self._embedder and self._embedder.settings,
            }
            write_manifest(folder, FORMAT_VERSION, contents | self.record)

    @classmethod
    def load(cls, path: PathLike) -> "RoadModel":
        """Read a model's folder, checking every file against the manifest first."""
        with reading_manifest(path, FORMAT_VERSION) as (folder, manifest):
            if manifest["task"] != _TASK:
                raise ModelError(
                    f"{path} is a model for {manifest['task']}, not roads. Fit a road model."
                )
            kinds, settings = manifest["classifier"], manifest["encoder"]
            return cls(
                RoadClassifier.load(folder / _CLASSIFIER, kinds) if kinds else None,
                _StoredEncoder.load(folder, settings) if settings else None,
                {key: manifest[key] for key in ("seed", "maps")},
            )

    def _require_embedder(self) -> _StoredEncoder:
        if self._embedder is None:
            raise ModelError(
                "This model was fitted without embeddings. Fit it again, with the extra "
                '"neural" installed and without `embeddings=False`.'
            )
        return self._embedder

    def __repr__(self) -> str:
        parts = {"classes": self._classifier, "embeddings": self._embedder}
        pieces = sum(source["pieces"] for source in self.record["maps"])
        held = " and ".join(name for name, part in parts.items() if part)
        return f"<RoadModel of {held}, fitted on {pieces:,} pieces of road>"


def fit(
    maps: Map | Iterable[Map], *, embeddings: bool = True, seed: int = 0, **settings: Any
) -> RoadModel:
    """Fit road classes and, with the extra "neural", embeddings and their gate.

    `settings` are the encoder's: `text_model`, `samples`, `radius_m`, `width`, `steps` and so on.
    """
    _check_unused(embeddings, list(settings))
    cities = _distinct([as_city(given) for given in _as_list(maps)])
    if not cities:
        raise InputError("A road model needs at least one map to learn from.")
    classifier = embedder = None
    try:
        if embeddings:
            classes = np.setdiff1d(np.hstack([tagged_classes(city) for city in cities]), NO_CLASS)
            embedder = _StoredEncoder.fit(cities, len(classes) > 1, seed, **settings)
    except UnavailableError as error:
        log.warning("Fitting road classes only. %s", error)
    try:
        classifier = RoadClassifier.fit(cities, seed)
    except TooFewClassesError as error:
        if embedder is None:
            raise
        log.warning("Fitting embeddings only. %s", error)
    return RoadModel(classifier, embedder, _record(cities, seed))


def fit_embeddings(city: City, *, gate: bool, seed: int, **settings: Any) -> RoadModel:
    """Fit a model with no classifier, in order to embed this one map."""
    return RoadModel(
        None, _StoredEncoder.fit([city], gate, seed, **settings), _record([city], seed)
    )


def load(path: PathLike) -> RoadModel:
    """Read a saved road model."""
    return RoadModel.load(path)


def embed(
    city: Map, model: RoadModel | PathLike | None = None, *, gated: bool = False, seed: int = 0
) -> pl.DataFrame:
    """A vector for each segment. Without a model, an encoder is trained on this map first."""
    if model is not None:
        return _as_model(model).embed(city, gated=gated)
    city = as_city(city)
    return fit_embeddings(city, gate=gated, seed=seed).embed(city, gated=gated)


def classify(
    city: Map, model: RoadModel | PathLike | None = None, *, target: str = "highway", seed: int = 0
) -> pl.DataFrame:
    """Each street's class, and whether its tag is `suspect`. Without a model, one is fitted.

    With `target` "maxspeed", "lanes" or "surface", that tag is filled in where it is missing.
    """
    if target != "highway":
        tag = check_tag(target)
        if model is not None:
            raise InputError(f"{tag} is learned from the map's own tags, so leave out `model=`.")
        return tag_table(as_city(city), tag, seed)
    if model is not None:
        return _as_model(model).classify(city)
    city = as_city(city)
    return class_table(RoadClassifier.fit([city], seed, kinds=[map_kind(city)]), city)


def evaluate(
    city: Map,
    others: Map | Iterable[Map] | Mapping[str, Map] = (),
    *,
    target: str = "highway",
    embeddings: bool = True,
    sweep: Sequence[int] = (),
    seed: int = 0,
    **settings: Any,
) -> pl.DataFrame:
    """Macro-F1 of road class on held-out roads of `city`, and on `others` when trained on it.

    A row for each model and split. Each K in `sweep` trains one more encoder. With another
    `target`, the rows score the filling of that tag beside the commonest value for the class.
    """
    if target != "highway":
        tag = check_tag(target)
        if isinstance(others, City) or others or sweep or settings:
            raise InputError(f"{tag} is scored on one map alone, and with no encoder.")
        return pl.DataFrame(list(evaluate_tag(as_city(city), tag, seed)), _SCORE_SCHEMA)
    _check_unused(embeddings, ["sweep"] if sweep else list(settings))
    if not isinstance(others, Mapping):
        numbered = enumerate(_as_list(others), 1)
        others = {f"city {n}" if isinstance(one, City) else str(one): one for n, one in numbered}
    city, cities = as_city(city), {name: as_city(other) for name, other in others.items()}
    rows = list(evaluate_classifier(city, cities, seed))
    try:
        if embeddings:
            from waylore.roads.semantic import Settings, evaluate_encoder

            rows += evaluate_encoder(city, cities, Settings(**settings), seed, sweep)
    except (UnavailableError, TooSmallToSplitError) as error:
        if sweep:
            raise
        log.warning("Scoring the classifier only. %s", error)
    return pl.DataFrame(rows, _SCORE_SCHEMA)


def _check_unused(embeddings: bool, given: list[str]) -> None:
    if given and not embeddings:
        raise InputError(f"`{given[0]}=` is for embeddings, so it cannot be used without them.")


def _as_list(maps: Map | Iterable[Map]) -> list[Map]:
    single = isinstance(maps, City | str | os.PathLike) or not isinstance(maps, Iterable)
    return [maps] if single else list(maps)  # type: ignore[list-item, arg-type]


def _distinct(cities: list[City]) -> list[City]:
    """Each map once. A copy would weigh double, and hold the roads held out for calibration."""
    first: dict[object, City] = {}
    for city in cities:
        first.setdefault((city.fingerprint, city.box, city.profile), city)
    if len(first) < len(cities):
        log.warning("The same map was given more than once; it counts once.")
    return list(first.values())


def _as_model(model: RoadModel | PathLike) -> RoadModel:
    return model if isinstance(model, RoadModel) else load(model)


def _record(cities: list[City], seed: int) -> dict[str, Any]:
    maps = [
        {"fingerprint": city.fingerprint, "box": list(city.box), "pieces": len(city.pieces)}
        for city in cities
    ]
    return {"seed": seed, "maps": maps}
