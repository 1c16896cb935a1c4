"""The calls that `waylore.roads` offers."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from waylore._core.display import log
from waylore._io.files import PathLike
from waylore.city import City
from waylore.errors import InputError, UnavailableError
from waylore.roads.embeddings import Embedder
from waylore.roads.labels import count_classes
from waylore.roads.maps import Map, as_city
from waylore.roads.model import RoadModel

_SCORES = {
    "model": pl.String,
    "samples": pl.Int64,
    "split": pl.String,
    "city": pl.String,
    "pieces": pl.Int64,
    "macro_f1": pl.Float64,
    "accuracy": pl.Float64,
}


def fit(
    maps: Map | Iterable[Map], *, embeddings: bool = True, seed: int = 0, **settings: Any
) -> RoadModel:
    """Fit road classes and, with the extra "neural", embeddings and their gate.

    `settings` are the encoder's: `text_model`, `samples`, `radius_m`, `width`, `steps` and so on.
    """
    from waylore.roads.classes.classifier import Classifier, TooFewClassesError

    _check_unused(embeddings, list(settings))
    cities = [as_city(given) for given in _listed(maps)]
    if not cities:
        raise InputError("A road model needs at least one map to learn from.")
    classifier = embedder = None
    try:
        if embeddings:
            embedder = Embedder.fit(cities, count_classes(cities) > 1, seed, **settings)
    except UnavailableError as error:
        log.warning("Fitting road classes only. %s", error)
    try:
        classifier = Classifier.fit(cities, seed)
    except TooFewClassesError as error:
        if embedder is None:
            raise
        log.warning("Fitting embeddings only. %s", error)
    return RoadModel(classifier, embedder, _record(cities, seed))


def fit_embeddings(city: City, *, gate: bool, seed: int, **settings: Any) -> RoadModel:
    """A model with no classifier, for a map that is to be embedded at once."""
    return RoadModel(None, Embedder.fit([city], gate, seed, **settings), _record([city], seed))


def load(path: PathLike) -> RoadModel:
    """Read a model that `RoadModel.save` or `waylore roads fit` wrote."""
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
    city: Map, model: RoadModel | PathLike | None = None, *, seed: int = 0
) -> pl.DataFrame:
    """Each street's class, and whether its tag is `suspect`. Without a model, one is fitted."""
    from waylore.roads.classes.classifier import Classifier, kind_of
    from waylore.roads.classes.table import class_table

    if model is not None:
        return _as_model(model).classify(city)
    city = as_city(city)
    return class_table(Classifier.fit([city], seed, kinds=[kind_of(city)]), city)


def evaluate(
    city: Map,
    others: Map | Iterable[Map] | Mapping[str, Map] = (),
    *,
    embeddings: bool = True,
    sweep: Sequence[int] = (),
    seed: int = 0,
    **settings: Any,
) -> pl.DataFrame:
    """Macro-F1 of road class on held-out roads of `city`, and on `others` when trained on it.

    A row for each model and split. Each K in `sweep` trains one more encoder.
    """
    from waylore.roads.classes import evaluation

    _check_unused(embeddings, ["sweep"] if sweep else list(settings))
    city, cities = as_city(city), {name: as_city(other) for name, other in _named(others).items()}
    rows = list(evaluation.evaluate(city, cities, seed))
    try:
        if embeddings:
            from waylore.roads import semantic

            rows += semantic.evaluate(city, cities, semantic.Settings(**settings), seed, sweep)
    except UnavailableError as error:
        if sweep:
            raise
        log.warning("Scoring the classifier only. %s", error)
    return pl.DataFrame(rows, _SCORES)


def _check_unused(embeddings: bool, given: list[str]) -> None:
    if given and not embeddings:
        raise InputError(f"`{given[0]}` is for embeddings, so it cannot be used without them.")


def _listed(maps: Map | Iterable[Map]) -> list[Map]:
    single = isinstance(maps, City | str | os.PathLike) or not isinstance(maps, Iterable)
    return [maps] if single else list(maps)  # type: ignore[list-item, arg-type]


def _named(maps: Map | Iterable[Map] | Mapping[str, Map]) -> Mapping[str, Map]:
    if isinstance(maps, Mapping):
        return maps
    return {
        f"city {number}" if isinstance(given, City) else str(given): given
        for number, given in enumerate(_listed(maps), 1)
    }


def _as_model(model: RoadModel | PathLike) -> RoadModel:
    return model if isinstance(model, RoadModel) else load(model)


def _record(cities: list[City], seed: int) -> dict[str, Any]:
    maps = [
        {"fingerprint": city.fingerprint, "box": list(city.box), "pieces": len(city.pieces)}
        for city in cities
    ]
    return {"seed": seed, "maps": maps}
