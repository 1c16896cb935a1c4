"""How often `map_labels` puts a label where it belongs.

python benchmarks/label_mapping.py [--llm NAME] [--base-url URL] [--shuffle] [LIST... | agencies]

The answers here are model-labelled, and the agencies' descriptions model-written. The prompts were
chosen on the first three lists; `shops` was written afterwards. Nothing was chosen on `agencies`.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import polars as pl

from waylore.language import ChatSettings
from waylore.roads.alignment.mapping import map_labels
from waylore.roads.alignment.taxonomy import HIGHWAY_MEANINGS

# Each target label has its description, and the source labels that belong under it.
LISTS = {
    "streets": {
        "Throughway": (
            "A controlled-access road for high speeds and long journeys, with grade-separated "
            "interchanges.",
            "motorway",
        ),
        "Boulevard": (
            "A wide, busy city road that moves large volumes of traffic across town.",
            "primary",
        ),
        "Avenue": ("A moderately busy road joining one district to the next.", "secondary"),
        "Connector": (
            "A lightly used road that takes traffic out of a neighbourhood to larger roads.",
            "tertiary",
        ),
        "Neighbourhood street": (
            "A quiet street whose purpose is access to homes and properties.",
            "residential living_street",
        ),
        "Laneway": ("A narrow service lane behind or into properties.", "service"),
    },
    "functions": {
        "Flow": (
            "Through roads that let traffic travel from origin to destination as quickly as "
            "possible, with no crossings at grade.",
            "motorway",
        ),
        "Distribute": (
            "Roads that connect residential areas and districts with the through roads, with "
            "traffic exchanging at intersections.",
            "secondary tertiary",
        ),
        "Access": (
            "Low-speed roads that give access to homes and businesses, where cars mix with "
            "cyclists and pedestrians.",
            "unclassified residential service",
        ),
        "Foot": ("Ways reserved for walking, closed to motor traffic.", "pedestrian"),
    },
    "places": {
        "Food and drink": ("Places that serve meals or drinks.", "pub"),
        "Health": ("Medical care and medicines.", "dentist"),
        "Education": ("Teaching and study.", "kindergarten"),
        "Retail": ("Shops that sell goods.", "shoes"),
        "Lodging": ("Places to stay overnight.", "hostel"),
        "Transport": ("Travel, parking and vehicles.", "fuel ferry_terminal"),
        "Finance": ("Money and banking.", "atm"),
    },
    "shops": {
        "Groceries": ("", "butcher supermarket"),
        "Clothing": ("", "boutique tailor"),
        "Car services": ("", "tyres car_wash"),
        "Personal care": ("", "hairdresser massage"),
        "Arts and culture": ("", "museum theatre"),
        "Sport": ("", "swimming_pool golf_course"),
        "Religion": ("", "place_of_worship"),
        "Government": ("", "townhall courthouse"),
        "Nightlife": ("", "bar"),
        "Electronics": ("", "mobile_phone"),
        "Pets": ("", "veterinary"),
    },
}


def hierarchies() -> dict[str, dict[str, tuple[str, str]]]:
    """Twelve agencies' classes, in the form of `LISTS`. None is among Waylore's examples."""
    table, found = pl.read_csv(Path(__file__).with_name("road_taxonomies.csv")), {}
    for system, highway, label, description in table.rows():
        found.setdefault(system, {})[label] = (description, highway)
    return found


def main() -> None:
    agencies = hierarchies()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lists", nargs="*", default=list(LISTS), help="or: agencies")
    parser.add_argument("--llm")
    parser.add_argument("--base-url")
    parser.add_argument("--shuffle", action="store_true", help="put the targets in random order")
    options = parser.parse_args()
    chat, random, rows = ChatSettings(options.llm, options.base_url), np.random.default_rng(0), []
    for name in agencies if options.lists == ["agencies"] else options.lists:
        classes = list((LISTS | agencies)[name].items())
        if options.shuffle:
            random.shuffle(classes)
        targets = {label: meaning for label, (meaning, _) in classes}
        answers = {s: label for label, (_, sources) in classes for s in sources.split()}
        sources = {source: HIGHWAY_MEANINGS.get(source) for source in answers}
        began = time.process_time()
        found = map_labels(sources, targets, chat=chat).select("source", "label", "share").rows()
        wrong = [f"{s} as {label}" for s, label, _ in found if label != answers[s]]
        seconds = time.process_time() - began
        print(f"{name}: {len(found) - len(wrong)} of {len(found)} in {seconds:.0f} s of CPU", wrong)
        rows += [(label == answers[s], share) for s, label, share in found]
    right, share = np.array(rows).T
    print(f"In all: {right.sum():.0f} of {len(right)}, with a mean share of {share.mean():.0%}")


if __name__ == "__main__":
    main()
