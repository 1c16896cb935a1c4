"""Time and memory of road embeddings.

    python benchmarks/road_embeddings_speed.py DATA fit | epoch | million

`fit` reads Porto, encodes its texts and trains, in a new process with an empty cache.
`epoch` trains our network, and the same from torch-geometric's layers, on one loss and batches.
`million` embeds copies of Porto laid side by side, POIs and all, in a new process.
"""

import argparse
import copy
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from matching_speed import measured

from waylore._core import ragged
from waylore.city import read_city

EPOCHS, ROUNDS = 2, 3
SEGMENTS = 1_000_000


def fit(data, porto):
    from waylore.roads.semantic import Encoder

    Encoder.fit([porto])
    return f"{len(porto.pieces):,} pieces"


def epoch(data, porto):
    import torch
    from road_embeddings_peers import PlainSaRNSAGE

    from waylore.roads.semantic import Encoder, Settings
    from waylore.roads.semantic.encoder import BATCH_ROADS, batches, pretrain

    encoder = Encoder.fit([porto], Settings(steps=1, objective="paper"))
    net = encoder.net(porto)
    settings = replace(encoder.settings, steps=EPOCHS * -(-len(porto.pieces) // BATCH_ROADS))
    ours, plain = encoder.network, PlainSaRNSAGE(copy.deepcopy(encoder.network))
    torch.testing.assert_close(ours(net), plain(net), atol=1e-3, rtol=0)
    seconds = np.empty((ROUNDS, 2))
    for turn, side in np.ndindex(seconds.shape):
        network, loader = (ours, plain)[side], batches([net], [porto], 0)
        start = time.perf_counter()
        pretrain(network.requires_grad_(), loader, net.attributes.shape[1], settings)
        seconds[turn, side] = (time.perf_counter() - start) / EPOCHS
    fast, slow = np.median(seconds, axis=0)
    return f"an epoch: {fast:.2f} s, torch-geometric {slow:.2f} s, {slow / fast:.1f} times as long"


def side_by_side(city, copies):
    """Copies of a city's roads and POIs, each east of the last."""
    network, step = city.network, (city.box.east - city.box.west) * 1.1
    strides = {"lon": step, "segment_id": 1, "source": len(city), "target": len(city)}
    columns = {
        name: np.concatenate([column + n * strides.get(name, 0) for n in range(copies)])
        for name, column in network._asdict().items()
    }
    vertices = np.tile(np.diff(network.vertex_offsets), copies)
    columns["vertex_offsets"] = ragged.offsets_from(vertices)
    way, lon = pl.col("way_id"), pl.col("lon")
    return replace(
        city,
        network=type(network)(**columns),
        pieces=pl.concat(city.pieces.with_columns(way * copies + n) for n in range(copies)),
        pois=pl.concat(city.pois.with_columns(lon + n * step) for n in range(copies)),
    )


def million(data, porto):
    from waylore.roads.semantic import Encoder, Gate, Settings

    encoder = Encoder.fit([porto], Settings(steps=1))
    # Both directions of a piece are segments, but a one-way street has only one to drive on.
    city = side_by_side(porto, -(-SEGMENTS // np.count_nonzero(porto.network.access < 2)))
    start = time.perf_counter()
    encoder.embed(city)
    seconds = time.perf_counter() - start
    Gate.fit(encoder, [porto]).embed(city)
    return f"{len(city):,} segments, {len(city.pois):,} POIs: {seconds:.0f} s; then with a gate"


if __name__ == "__main__":
    figures = {figure.__name__: figure for figure in (fit, epoch, million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        print(figures[options.figure](options.data, read_city(options.data / "porto/map.osm.pbf")))
    else:
        with tempfile.TemporaryDirectory() as cache:
            if options.figure == "fit":
                os.environ["WAYLORE_CACHE"] = cache
            output, seconds, megabytes = measured([sys.executable, *sys.argv, "--inside"])
        print(f"{output.strip()}\nwhole process: {seconds:.0f} s, {megabytes:,.0f} MB")
