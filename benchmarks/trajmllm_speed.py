"""The speed of segmentation and of `--export-requests`, and the size of real trips' requests.

    python benchmarks/trajmllm_speed.py TRIPS MAP [--trips 300] [--preset paper] [--task TASK]...

The command runs as a user would run it, start-up, reading and matching included, after one small
run that fills the caches. Text is counted with GPT-2's tokenizer, which is wasteful by today's
standards, and a picture as a token for 750 pixels.
"""

import argparse
import base64
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from tokenizers import Tokenizer

from waylore._core import ragged
from waylore.engines.trajmllm.trajectory import best_cuts
from waylore.language import Picture
from waylore.language.cost import picture_tokens
from waylore.trips import read_trips
from waylore.trips.clock import as_datetimes


def time_segmentation():
    random = np.random.default_rng(0)
    speed_mps, road = random.uniform(0, 20, 10_000), np.cumsum(random.random(10_000) < 0.01)
    seconds = []
    for _ in range(6):
        start = time.process_time()
        best_cuts(speed_mps, road, range(1, 5), 10)
        seconds.append(time.process_time() - start)
    print(f"Segmentation of 10,000 fixes: {np.median(seconds[1:]):.3f} s")


def write_sample(trips, count, path):
    trips = trips.take(np.sort(np.random.default_rng(0).permutation(len(trips))[:count]))
    fixes = trips.table[ragged.owners(trips.offsets)].select("trip_id")
    fixes.with_columns(time=as_datetimes(trips.time), lon=trips.lon, lat=trips.lat).write_csv(path)


def export(task, trips, city, folder, preset):
    """The files, and the wall and processor time."""
    command = [sys.executable, "-m", "waylore", "predict", task, trips, "--map", city]
    command += ["--preset", preset]
    command += ["--engine", "trajmllm", "--export-requests", folder / "requests.jsonl"]
    start, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    files = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return files, time.perf_counter() - start, cpu_s


def sizes(files, tokenizer):
    rows = []
    for file in files:
        with Path(file).open() as lines:
            for line in lines:
                system, user = (turn["content"] for turn in json.loads(line)["body"]["messages"])
                texts = [part["text"] for part in user if "text" in part]
                tokens = len(tokenizer.encode("\n".join([system, *texts])))
                urls = [part["image_url"]["url"] for part in user if "image_url" in part]
                pictures = [Picture(base64.b64decode(url.split(",")[1])) for url in urls]
                rows.append((len(urls), tokens + sum(map(picture_tokens, pictures))))
    return pl.DataFrame(rows, ["pictures", "tokens"], orient="row")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("map")
    parser.add_argument("--trips", type=int, default=300)
    parser.add_argument("--task", action="append")
    parser.add_argument("--preset", default="fast")
    arguments = parser.parse_args()
    time_segmentation()
    trips, gpt2 = read_trips(arguments.source), Tokenizer.from_pretrained("openai-community/gpt2")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_sample(trips, 5, folder / "few.csv")
        write_sample(trips, arguments.trips, folder / "trips.csv")
        place = arguments.map, folder, arguments.preset
        for task in arguments.task or ["travel-time"]:
            export(task, folder / "few.csv", *place)
            files, wall_s, cpu_s = export(task, folder / "trips.csv", *place)
            pictures, tokens = sizes(files, gpt2)
            print(
                f"{task}: {len(pictures)} requests, {len(pictures) / wall_s:.0f} a second "
                f"({len(pictures) / cpu_s:.0f} by processor time); pictures {pictures.mean():.1f} "
                f"on average and {pictures.max()} at most, tokens {tokens.mean():.0f} and "
                f"{tokens.max()}"
            )


if __name__ == "__main__":
    main()
