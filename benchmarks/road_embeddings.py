"""Macro-F1 of road class from frozen embeddings of Porto and a small MLP.

    python benchmarks/road_embeddings.py DATA baselines | sweep | transfer | lisbon

DATA holds porto/, cities/ and lisbon/. Encoders see no labels and are trained once; the split and
the MLP change with the seed. Cells are the mean and standard deviation over seeds. The objective is
the paper's, unless `--objective context` is given.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyogrio.raw
import torch

from waylore.city import read_city
from waylore.roads.labels import (
    CLASSES,
    SPLIT_KINDS,
    PieceSplit,
    class_split,
    scored_pieces,
    tagged_classes,
)
from waylore.roads.semantic import Encoder, Settings
from waylore.roads.semantic.encoder import batches, pretrain, seeded
from waylore.roads.semantic.evaluation import class_gate, class_probe
from waylore.roads.semantic.inputs import ALONG, build_net, fit_scales
from waylore.roads.semantic.network import SaRNSAGE

SAMPLES = (0, 1, 4, 32, 4096)
CITIES = ("malta", "honolulu", "copenhagen", "helsinki")


def show(label, scores):
    """A row of a table, from scores [seeds, columns]."""
    cells = zip(np.mean(scores, axis=0), np.std(scores, axis=0, ddof=1), strict=True)
    print(f"{label:44}", *(f"{mean:6.3f} ±{spread:.3f}" for mean, spread in cells), flush=True)


def f1(probe, embeddings, city, pieces):
    return probe.score(embeddings, city, pieces)["macro_f1"]


def within(embeddings, city, seeds):
    """Test scores, [seeds, random and blocks]."""

    def score(kind, seed):
        parts = class_split(city, kind, seed)
        return f1(class_probe(embeddings, city, parts, seed), embeddings, city, parts.test)

    return [[score(kind, seed) for kind in SPLIT_KINDS] for seed in seeds]


def baselines(data, porto, seeds, settings):
    from road_embeddings_peers import HOMOGENEOUS, Homogeneous, SaHAN, sa_mean

    settings = replace(settings, objective="paper")  # the peers take no surroundings
    scales = fit_scales([porto], settings)
    whole = build_net(porto, settings, scales)
    own = [not name.startswith(ALONG) for name in scales.columns]
    short = whole._replace(attributes=whole.attributes[:, own])
    for title, net in (("All attributes", whole), ("A piece's own attributes only", short)):
        print(f"{title:44}", *SPLIT_KINDS)
        show("handcrafted MLP", within(net.attributes.numpy(), porto, seeds))
        show("SaMean", within(sa_mean(net).numpy(), porto, seeds))
        shape = net.attributes.shape[1], net.texts.shape[1], settings.width, settings.layers
        with seeded(0):
            networks = {name: Homogeneous(name, *shape) for name in HOMOGENEOUS}
            networks |= {"SaHAN": SaHAN(*shape), "SaRNSAGE": SaRNSAGE(*shape)}
            for name, network in networks.items():
                pretrain(network, batches([net], [porto], 0), shape[0], settings)
                with torch.no_grad():
                    embeddings = network(net).numpy()
                show(name, within(embeddings, porto, seeds))


def sweep(data, porto, seeds, settings):
    Encoder.fit([porto], replace(settings, steps=1))
    print(f"{'':44}", *SPLIT_KINDS)
    for samples in SAMPLES:
        start = time.process_time()
        encoder = Encoder.fit([porto], replace(settings, samples=samples))
        label = f"K = {samples}, {time.process_time() - start:.1f} s of CPU"
        show(label, within(encoder.embed(porto), porto, seeds))


def transfer(data, porto, seeds, settings):
    """Also with each city's embeddings moved to Porto's mean, which needs none of its labels."""
    encoder, rows = Encoder.fit([porto], settings), {}
    cities = [read_city(data / "cities" / f"{name}.osm.pbf") for name in CITIES]
    for seed in seeds:
        parts = class_split(porto, "blocks", seed)
        gate = class_gate(encoder, porto, parts, seed)
        for name, model in (("SaRNSAGE", encoder), ("gated", gate)):
            probe, plain, centred = class_probe(model.embed(porto), porto, parts, seed), [], []
            for city in cities:
                embeddings, pieces = model.embed(city), scored_pieces(city)
                shift = probe.mean.numpy() - embeddings[pieces].mean(axis=0)
                plain.append(f1(probe, embeddings, city, pieces))
                centred.append(f1(probe, embeddings + shift, city, pieces))
            for label, scores in ((name, plain), (f"{name}, centred", centred)):
                rows.setdefault(label, []).append([*scores, np.mean(scores)])
    print(f"{'':44}", *CITIES, "mean")
    for label, scores in rows.items():
        show(label, scores)


def main_roads(data, porto):
    """Porto as Lisbon's layer has Lisbon: main roads only, with no tag but class and name."""
    kinds = pyogrio.raw.read(data / "lisbon/main-roads.gpkg", columns=["highway"])[3][0]
    layer, _, lines, fields = pyogrio.raw.read(
        data / "porto/map.osm.pbf", layer="lines", columns=["osm_id", "name", "highway"]
    )
    kept = np.isin(fields[2], list(set(kinds)))
    with tempfile.TemporaryDirectory() as folder:
        path, shape = f"{folder}/main.gpkg", {"geometry_type": "LineString", "crs": layer["crs"]}
        columns = [field[kept] for field in fields]
        pyogrio.raw.write(path, lines[kept], columns, layer["fields"], **shape)
        return replace(read_city(path), pois=porto.pois)


def lisbon(data, porto, seeds, settings):
    city = read_city(data / "lisbon/main-roads.gpkg", pois=data / "lisbon/pois.gpkg")
    encoder, main = Encoder.fit([porto], settings), main_roads(data, porto)
    for label, model, source in (
        ("encoder and MLP: Porto", encoder, porto),
        ("encoder: Porto; MLP: its main roads", encoder, main),
        ("encoder and MLP: Porto's main roads", Encoder.fit([main], settings), main),
    ):
        home, away, scores = model.embed(source), model.embed(city), []
        is_main = tagged_classes(source) < CLASSES.index("local")
        for seed in seeds:
            parts = PieceSplit(
                *(rows[is_main[rows]] for rows in class_split(source, "blocks", seed))
            )
            probe = class_probe(home, source, parts, seed)
            scores.append([f1(probe, away, city, scored_pieces(city))])
        show(label, scores)
    print(f"{'MLP trained in Lisbon':44}", *SPLIT_KINDS)
    show("encoder: Porto", within(encoder.embed(city), city, seeds))
    show("encoder: Lisbon", within(Encoder.fit([city], settings).embed(city), city, seeds))


if __name__ == "__main__":
    figures = {figure.__name__: figure for figure in (baselines, sweep, transfer, lisbon)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--objective", choices=["paper", "context"], default="paper")
    options = parser.parse_args()
    settings = Settings(objective=options.objective)
    porto = read_city(options.data / "porto/map.osm.pbf")
    figures[options.figure](options.data, porto, range(options.seeds), settings)
