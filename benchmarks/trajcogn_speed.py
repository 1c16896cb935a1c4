"""Both presets against the plain recipe, on travel time for the same trips.

Usage: python benchmarks/trajcogn_speed.py TRIPS MAP [--trips 96] [--steps 3]
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from plain_recipe import BATCH, Plain
from torch.utils.flop_counter import FlopCounterMode

import waylore as wl
from waylore.engines.trajcogn.hardware import precision
from waylore.engines.trajcogn.network import build_network
from waylore.engines.trajcogn.prompts import QUESTION
from waylore.tasks import Dataset, find_task

TRAINING_TRIPS = 300
COMMAND_TRIPS = 27_000


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def operations(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def peak():
    """Operations a second in the best of several large matrix products."""
    square = torch.randn(2048, 2048).to(precision())
    return 2 * 2048**3 / min(timed(lambda: square @ square)[0] for _ in range(8))


def with_network(model, network):
    twin = copy.copy(model)
    twin.network = network
    return twin


def trainer(model, batch_of):
    weights = [weight for weight in model.network.parameters() if weight.requires_grad]
    optimiser = torch.optim.Adam(weights, model.params.rate, fused=True)

    def step(rows):
        optimiser.zero_grad()
        model.loss(batch_of(rows), True).backward()
        optimiser.step()

    return step


def paper_preset(train, asked, steps):
    """Prints the comparison, and returns the plain recipe's trips a second when predicting."""
    fitted = wl.fit("travel-time", train, engine="trajcogn", preset="paper", steps=2)
    model = fitted.pipeline.estimator
    protocol = find_task("travel-time").protocol(Dataset(asked), 0)
    for name, weight in model.weights.items():  # as after a long training
        weight += 0.01 * torch.randn_like(weight) * ("lora_" in name)
    model.set_weights(model.network.sizes, model.weights)
    examples = model.examples(protocol.questions, protocol.rows)
    examples = examples._replace(targets=np.column_stack([examples.targets, protocol.answers]))
    plain, best = Plain(model, examples), peak()
    theirs, batches = with_network(model, plain), np.split(protocol.rows, len(asked) // BATCH)

    def hidden(batch):
        return model.network(batch).hidden

    with torch.no_grad():
        plain(plain.batch(batches[0][:2]))
        plain_s, expected = timed(lambda: [plain(plain.batch(rows)).hidden for rows in batches])
    ours_s, found = timed(lambda: model.run(examples, hidden))
    expected, prompts = torch.cat(expected).numpy(), model.prompts(examples)
    packed = sum(len(prompts.batch(rows, [QUESTION]).source) for rows in prompts.sorted_batches())
    gap = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    print(f"{precision()}, {torch.get_num_threads()} threads, peak {best / 1e9:.0f} GFLOP/s")
    print(f"tokens a trip: {plain.tokens / len(asked):.0f} plain, {packed / len(asked):.0f} ours")
    print(f"greatest relative difference of a hidden state: {gap.max():.1e}")
    share = operations(lambda: model.run(examples, hidden)) / ours_s / best
    report("predicting", len(asked), plain_s, ours_s, share)

    network = build_network(
        model.params, model.backbone, model.network.sizes, model.weights, examples
    )
    ours = trainer(with_network(model, network), lambda rows: prompts.batch(rows, [QUESTION]))
    sides, seconds = (trainer(theirs, plain.batch), ours), np.zeros(2)
    for side in sides:  # the first step makes the optimiser's state
        side(batches[0][:2])
    for rows in batches[:steps]:
        seconds += [timed(lambda: side(rows))[0] for side in sides]  # noqa: B023
    share = operations(lambda: [ours(rows) for rows in batches[:steps]]) / seconds[1] / best
    report("training", steps * BATCH, *seconds, share)
    return len(asked) / plain_s


def report(work, trips, plain_s, ours_s, share):
    print(
        f"paper, {work}: plain {trips / plain_s:.2f} trips/s, ours {trips / ours_s:.2f}; "
        f"{plain_s / ours_s:.2f}x; {share:.0%} of the peak"
    )


def fast_preset(train, trips, source_map, plain_rate):
    """The whole command: start-up, reading, matching, predicting and writing."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        wl.fit("travel-time", train, engine="trajcogn", preset="fast", steps=2).save(
            folder / "model"
        )
        fixes = trips.fix_table().select("trip_id", "time", "lon", "lat")
        fixes.write_parquet(folder / "trips.parquet")
        command = [sys.executable, "-m", "waylore", "predict", "travel-time"]
        command += [folder / "trips.parquet", "--map", source_map, "--model", folder / "model"]
        seconds, _ = timed(lambda: subprocess.run([*command, "-o", folder / "o.csv"], check=True))
    rate = trips.whole.sum() / seconds
    print(f"fast, by `waylore predict`: {rate:.0f} trips/s; {rate / plain_rate:.0f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("map")
    parser.add_argument("--trips", type=int, default=96, help="a multiple of 16")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    os.environ["ACCELERATE_USE_CPU"] = "1"
    trips = wl.read_trips(options.source)
    rows = np.random.default_rng(0).permutation(len(trips))[:COMMAND_TRIPS]
    matched = wl.match(trips.take(rows), wl.read_city(options.map, around=trips))
    usable = np.flatnonzero(matched.whole)
    train, asked = matched.take(usable[:TRAINING_TRIPS]), matched.take(usable[-options.trips :])
    fast_preset(train, matched, options.map, paper_preset(train, asked, options.steps))


if __name__ == "__main__":
    main()
