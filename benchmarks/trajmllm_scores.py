"""A small vision model's scores beside the baselines and `classic`, on a sample of test trips.

    python -m benchmarks.trajmllm_scores TASK TRIPS [--map MAP] [--sample 20] [--serve]

For mode, TRIPS is GeoLife's folder. `--serve` asks through `transformers serve` on loopback, where
nothing holds the model to the form of the answer.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import waylore as wl
from tests.real_server import SMOLVLM, serving
from waylore.language import ChatSettings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("source", type=Path)
    parser.add_argument("--map")
    parser.add_argument("--sample", type=int, default=20)
    parser.add_argument("--max-pictures", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument("--serve", action="store_true")
    parser.add_argument("--corpus", type=Path)
    options = vars(parser.parse_args())
    task, source, city = (options.pop(name) for name in ("task", "source", "map"))
    trips = wl.read_trips([path.parent for path in source.rglob("labels.txt")] or source)
    with serving() if options.pop("serve") else nullcontext(ChatSettings(SMOLVLM)) as chat:
        place = {"llm": chat.llm, "base_url": chat.base_url, "concurrency": 1}
        print(wl.evaluate(task, trips, city, engine=["classic", "trajmllm"], **place, **options))


if __name__ == "__main__":
    main()
