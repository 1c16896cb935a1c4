"""The figures of `roads classify`.

python benchmarks/road_classes.py DATA within|apart|transfer|cities|suspects|tags

DATA holds porto/, cities/, lisbon/, baltimore/ and san-francisco/.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.random import default_rng as rng

from waylore._core.arrays import f1_by_label
from waylore.city import City
from waylore.roads.classes.calibration import calibrated, recalibrated
from waylore.roads.classes.classifier import ALL_STREETS, RoadClassifier, class_table
from waylore.roads.classes.evaluation import cross_validate
from waylore.roads.classes.tag_values import FILLED_TAGS
from waylore.roads.classes.tags import held_out_tags
from waylore.roads.graph import as_city
from waylore.roads.labels import (
    CLASSES,
    NO_CLASS,
    SPLIT_KINDS,
    calibration_error,
    folds,
    is_street,
    macro_f1,
    scored_pieces,
    stretches,
    tagged_classes,
)
from waylore.roads.streets import street_network

CITIES = ("malta", "honolulu", "copenhagen", "helsinki")
UNSEEN = ("chengdu", "vancouver", "milan", "las-palmas", "porto-alegre")
"""No setting was chosen on these."""
NOISY_SHARE = LABELLED_SHARE = 0.02
DRAWS = 5


def read(folder: Path) -> City:
    return as_city(next(folder.glob("*.osm.pbf")))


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
    porto, random = read(data / "porto"), rng(seed)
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
    scores = [score(classifier, name, as_city(path)) for name, path in paths.items()]
    print(f"Mean of the four: {np.mean(scores):.3f}")


def transfer(data: Path, seed: int) -> None:
    """Trained on Porto."""
    classifier = RoadClassifier.fit([read(data / "porto")], seed)
    score_four(classifier, data)
    score(classifier, "lisbon", as_city(data / "lisbon" / "main-roads.gpkg"))
    for name in ("baltimore", "san-francisco"):
        score(classifier, name, read(data / name))


def ten_cities(data: Path) -> dict[str, City]:
    others = {name: as_city(data / "cities" / f"{name}.osm.pbf") for name in (*CITIES, *UNSEEN)}
    return {"porto": read(data / "porto"), **others}


def held_out_scores(city: City, scores: np.ndarray, labels: np.ndarray) -> list[float]:
    """Macro-F1, and the calibration error before and after calibration, where there is no label."""
    pieces = scored_pieces(city)
    pieces = pieces[labels[pieces] == NO_CLASS]
    actual, scores = tagged_classes(city)[pieces], scores[pieces]
    answer, share = scores.argmax(axis=1), np.mean(labels[is_street(city)] != NO_CLASS)
    both = (each[np.arange(len(pieces)), answer] for each in (scores, calibrated(scores, share)))
    return [macro_f1(actual, answer), *(calibration_error(it, answer == actual) for it in both)]


def tagged_map_error(city: City, scores: np.ndarray) -> float:
    """The calibration error when each half of the streets is calibrated by the other's tags."""
    pieces, tagged, answer = scored_pieces(city), tagged_classes(city), scores.argmax(axis=1)
    odd, probability = street_network(city).street[pieces] % 2 == 1, np.empty(len(pieces))
    for half in (odd, ~odd):
        found = recalibrated(calibrated(scores, 0), tagged, pieces[~half])
        probability[half] = found[pieces[half], answer[pieces[half]]]
    return calibration_error(probability, (answer == tagged)[pieces])


def print_means(rows: dict[str, np.ndarray]) -> None:
    unseen = np.array([name in UNSEEN for name in rows])
    table = np.array(list(rows.values()))
    for label, part in (("First five", ~unseen), ("Last five", unseen), ("All", slice(None))):
        print(label, table[part].mean(axis=0).round(3))


def cities(data: Path, seed: int) -> None:
    """Each city by a model of the other nine: with no labels, and with 2% of them."""
    maps, rows = ten_cities(data), {}
    print("No labels, 2% of streets, 2% of stretches: macro-F1, raw and calibrated error of each")
    print("Last: the calibration error on the fully tagged map")
    for name, city in maps.items():
        others = [other for other in maps.values() if other is not city]
        classifier = RoadClassifier.fit(others, seed, kinds=[ALL_STREETS])
        (base, found), tagged = classifier.probabilities(city), tagged_classes(city)
        row, random = [held_out_scores(city, found, np.full_like(tagged, NO_CLASS))], rng(seed)
        on_tagged = tagged_map_error(city, found)
        for group in (street_network(city).street, stretches(city)):
            units, draws = np.unique(group[scored_pieces(city)]), []
            for _ in range(DRAWS):
                drawn = random.choice(units, round(LABELLED_SHARE * len(units)), replace=False)
                labels = np.where(np.isin(group, drawn), tagged, NO_CLASS)
                found = classifier.given_labels(city, base, labels)
                draws.append(held_out_scores(city, found, labels))
            row.append(np.mean(draws, axis=0))
        rows[name] = np.append(row, on_tagged)
        print(name, rows[name].round(3), flush=True)
    print_means(rows)


def tags(data: Path, seed: int) -> None:
    """Five folds of whole streets, counted by stretch."""
    maps = ten_cities(data)
    for tag in FILLED_TAGS:
        print(f"{tag}: errors of the commonest value, of the model, share saved, calibration error")
        rows = {}
        for name, city in maps.items():
            ways = held_out_tags(city, tag, "streets", seed)
            held = ways[np.repeat(np.arange(len(ways)), ways["stretches"])]
            usual, right = (
                held["tag"].eq_missing(held[column]).to_numpy()
                for column in ("commonest", "answer")
            )
            gap = calibration_error(held["probability"].fill_null(0).to_numpy(), right)
            before, after = 1 - usual.mean(), 1 - right.mean()
            rows[name] = np.array([before, after, 1 - after / before, gap])
            print(name, f"{len(held):,} stretches", rows[name].round(3), flush=True)
        print_means(rows)


def with_label_noise(city: City, group: np.ndarray, seed: int) -> City:
    """The city with some groups of pieces each moved to another class, drawn at random."""
    random, classes, count = rng(seed), tagged_classes(city), group.max() + 1
    moved = (random.random(count) < NOISY_SHARE)[group] & (classes != NO_CLASS)
    wrong = (classes + random.integers(1, len(CLASSES), count)[group]) % len(CLASSES)
    road_class = np.where(np.repeat(moved, 2), np.repeat(wrong, 2), city.network.road_class)
    return replace(city, network=city.network._replace(road_class=road_class))


def suspects(data: Path, seed: int) -> None:
    """Counted by way. A flag on an unchanged tag counts as false, though some are real errors."""
    porto, malta = read(data / "porto"), as_city(data / "cities" / "malta.osm.pbf")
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
    chosen = within, apart, transfer, cities, suspects, tags
    figures = {figure.__name__: figure for figure in chosen}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    figures[options.figure](options.data, options.seed)
