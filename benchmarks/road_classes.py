"""The figures of `roads classify`.

python benchmarks/road_classes.py DATA within|apart|transfer|pooled|suspects

DATA holds porto/, cities/, lisbon/, baltimore/ and san-francisco/.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from waylore._core.arrays import f1_by_label
from waylore.city import City, read_city
from waylore.roads.classes.classifier import ALL_STREETS, RoadClassifier, class_table
from waylore.roads.classes.evaluation import cross_validate
from waylore.roads.labels import (
    CLASSES,
    NO_CLASS,
    SPLIT_KINDS,
    folds,
    scored_pieces,
    tagged_classes,
)
from waylore.roads.streets import street_network

CITIES = ("malta", "honolulu", "copenhagen", "helsinki")
NOISY_SHARE = 0.02


def read(folder: Path) -> City:
    return read_city(next(folder.glob("*.osm.pbf")))


def report(label: str, city: City, predicted: np.ndarray) -> float:
    actual = tagged_classes(city)[scored_pieces(city)]
    scores = f1_by_label(actual, predicted)[0]
    names = (CLASSES[number] for number in np.union1d(actual, predicted))
    each = ", ".join(f"{name} {score:.2f}" for name, score in zip(names, scores, strict=True))
    accuracy = np.mean(actual == predicted)
    print(f"{label}: {len(actual):,} pieces, macro-F1 {scores.mean():.3f}, {accuracy:.1%} ({each})")
    return scores.mean()


def within(data: Path, seed: int) -> None:
    porto = read(data / "porto")
    for kind in SPLIT_KINDS:
        fold = folds(porto, scored_pieces(porto), kind, seed)
        for model, predicted in cross_validate(porto, fold, seed).items():
            report(f"Porto, {kind}, {model}", porto, predicted)


def apart(data: Path, seed: int) -> None:
    """Folds of whole ways, which share a tag, and of whole named streets."""
    porto, random = read(data / "porto"), np.random.default_rng(seed)
    streets = street_network(porto)
    for unit, group in (
        ("ways", streets.tags.way),
        ("streets", streets.street),
    ):
        fold = random.integers(5, size=group.max() + 1)[group[scored_pieces(porto)]]
        for model, predicted in cross_validate(porto, fold, seed).items():
            report(f"Porto, whole {unit}, {model}", porto, predicted)


def score(classifier: RoadClassifier, name: str, city: City) -> float:
    return report(name, city, classifier.probabilities(city)[1][scored_pieces(city)].argmax(axis=1))


def score_four(classifier: RoadClassifier, data: Path) -> None:
    paths = {name: data / "cities" / f"{name}.osm.pbf" for name in CITIES}
    scores = [score(classifier, name, read_city(path)) for name, path in paths.items()]
    print(f"Mean of the four: {np.mean(scores):.3f}")


def transfer(data: Path, seed: int) -> None:
    """Trained on Porto."""
    classifier = RoadClassifier.fit([read(data / "porto")], seed)
    score_four(classifier, data)
    score(classifier, "lisbon", read_city(data / "lisbon" / "main-roads.gpkg"))
    for name in ("baltimore", "san-francisco"):
        score(classifier, name, read(data / name))


def pooled(data: Path, seed: int) -> None:
    """Trained on three cities."""
    cities = [read(data / name) for name in ("porto", "baltimore", "san-francisco")]
    score_four(RoadClassifier.fit(cities, seed, kinds=[ALL_STREETS]), data)


def with_label_noise(city: City, group: np.ndarray, seed: int) -> City:
    """The city with some groups of pieces each moved to another class, drawn at random."""
    random, classes, count = np.random.default_rng(seed), tagged_classes(city), group.max() + 1
    moved = (random.random(count) < NOISY_SHARE)[group] & (classes != NO_CLASS)
    wrong = (classes + random.integers(1, len(CLASSES), count)[group]) % len(CLASSES)
    road_class = np.where(np.repeat(moved, 2), np.repeat(wrong, 2), city.network.road_class)
    return replace(city, network=city.network._replace(road_class=road_class))


def suspects(data: Path, seed: int) -> None:
    """Counted by way. A flag on an unchanged tag counts as false, though some are real errors."""
    porto, malta = read(data / "porto"), read_city(data / "cities" / "malta.osm.pbf")
    from_porto = RoadClassifier.fit([porto], seed, kinds=[ALL_STREETS])
    for label, city, unit, classifier in (
        ("Porto, fitted on the noisy map", porto, "ways", None),
        ("Porto, fitted on the noisy map", porto, "streets", None),
        ("Malta, fitted on the noisy map", malta, "ways", None),
        ("Malta, fitted on Porto", malta, "ways", from_porto),
    ):
        streets, true = street_network(city), tagged_classes(city)
        way = streets.tags.way
        corrupted = with_label_noise(city, way if unit == "ways" else streets.street, seed + 1)
        tagged = tagged_classes(corrupted)
        classifier = classifier or RoadClassifier.fit([corrupted], seed, kinds=[ALL_STREETS])
        first = np.unique(way, return_index=True)[1]
        first = first[true[first] != NO_CLASS]
        flagged = class_table(classifier, corrupted).filter("suspect")["segment_id"]
        marked = np.isin(city.network.segment_id[2 * first], flagged)
        off = abs(tagged - true)[first]
        print(
            f"{label}, whole {unit}: {(off > 0).sum()} of {len(first):,} ways changed; found "
            f"{marked[off > 0].mean():.0%} ({marked[off == 1].mean():.0%} of those one class off, "
            f"{marked[off > 1].mean():.0%} of the rest); precision {(off[marked] > 0).mean():.0%}; "
            f"{marked[off == 0].mean():.2%} of other ways marked"
        )


if __name__ == "__main__":
    figures = {figure.__name__: figure for figure in (within, apart, transfer, pooled, suspects)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    figures[options.figure](options.data, options.seed)
