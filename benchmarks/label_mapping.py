"""How often the vote over prompts puts a label where it belongs, and how long a prompt takes.

python benchmarks/label_mapping.py [--llm NAME] [--base-url URL] [LIST...]

The answers here are model-labelled. The prompts were chosen on the first three lists; `shops` was
written afterwards.
"""

import argparse
import time

from waylore.language import ChatSettings
from waylore.roads.alignment.taxonomy import HIGHWAY_MEANINGS
from waylore.roads.alignment.voting import map_labels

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lists", nargs="*", default=list(LISTS))
    parser.add_argument("--llm")
    parser.add_argument("--base-url")
    options = parser.parse_args()
    for name in options.lists:
        targets = {label: meaning for label, (meaning, _) in LISTS[name].items()}
        answers = {s: label for label, (_, sources) in LISTS[name].items() for s in sources.split()}
        sources = {source: HIGHWAY_MEANINGS.get(source) for source in answers}
        began = time.process_time()
        table = map_labels(sources, targets, chat=ChatSettings(options.llm, options.base_url))
        found = dict(table.select("source", "label").rows())
        wrong = [f"{s} as {label}" for s, label in found.items() if label != answers[s]]
        seconds = time.process_time() - began
        print(f"{name}: {len(found) - len(wrong)} of {len(found)} in {seconds:.0f} s of CPU", wrong)


if __name__ == "__main__":
    main()
