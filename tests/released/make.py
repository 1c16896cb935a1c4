"""Makes the archive. Run it with Waylore 0.1.0, never with a later version: see README.md."""

import json
import os
import re
import string
import tarfile
import tempfile
import zlib
from contextlib import chdir
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers.pre_tokenizers import ByteLevel

import waylore as wl
from tests.chat_server import batch_output
from tests.released import cases

simulator = import_module("waylore.demo.simulator")  # where 0.1.0 has it

TRAINING = {"backbone": "backbone", "steps": 60, "pretraining_steps": 5}
SLOWER = {"car": 1.0, "bike": 1.3, "walk": 2.0}
FARE = """\
name = "fare"
visible = ["route", "departure"]
layers = ["road", "poi"]

[prompt]
task = "Say what this taxi ride cost."

[answer.euros]
type = "number"
minimum = 0
maximum = 200
description = "with no tip"

[answer.payment]
type = "choice"
choices = ["cash", "card"]

[answer.remark]
type = "text"
"""


def fixes_of(trips):
    row = np.repeat(np.arange(len(trips)), trips.fix_counts)
    columns = {"lon": trips.lon.round(6), "lat": trips.lat.round(6), "time": trips.time}
    return trips.table.select("trip_id", "driver")[row].with_columns(**columns)


def with_modes(fixes):
    """Each trip is slowed to the pace of one mode."""
    number = pl.col("trip_id").rank("dense") % len(SLOWER)
    mode = number.replace_strict(dict(enumerate(SLOWER)))
    start = pl.col("time").min().over("trip_id")
    time = start + ((pl.col("time") - start) * mode.replace_strict(SLOWER)).round()
    return fixes.with_columns(mode=mode, time=time)


def unambiguous(simulation, city):
    """Trips that are matched to their true route, and start and end well inside a segment."""
    matched, routes = wl.match(simulation.trips, city), simulation.routes
    for row in range(len(routes)):
        true, found = routes.take(np.array([row])), matched.routes.take(np.array([row]))
        rest_m = city.network.length_m[true.segment] - true.metres
        clear = min(*true.metres[[0, -1]], *rest_m[[0, -1]]) > 8
        same = np.array_equal(true.segment, found.segment)
        if clear and same and matched.duration_s[row] > 130:
            yield row


def write_inputs(city):
    Path("trips").mkdir()
    simulation = simulator.simulate(city, 600, interval_s=4, noise_m=1)
    rows = np.array([row for row in unambiguous(simulation, city) if row >= 240][:40])
    clean = fixes_of(simulation.trips.take(rows))
    # The first trip has a stretch moved 2 km north, where the map has no road to match it to.
    moved = pl.int_range(pl.len()).is_between(12, 20)
    odd = clean.with_columns(lat=pl.col("lat") + 0.018 * moved)
    for name, fixes in {"clean": clean, "odd": odd, "modes": with_modes(clean)}.items():
        fixes.write_parquet(f"trips/{name}.parquet")
    fares = clean.group_by("trip_id", maintain_order=True).agg(euros=4 + pl.len() / 10)
    fares.write_csv("fares.csv")
    Path("fare.toml").write_text(FARE)
    Path("local.txt").write_text("Trams have the right of way.\n")
    return fixes_of(simulation.trips.take(np.arange(240)))


def write_pretrained():
    """Tiny random stand-ins for GPT-2 and the text model, so that nothing is downloaded."""
    torch.manual_seed(0)
    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    ends = {"bos_token_id": 256, "eos_token_id": 256}
    shape = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 512, "initializer_range": 0.2}
    config = transformers.GPT2Config(vocab_size=len(tokens), **shape, **ends)
    transformers.GPT2Model(config).save_pretrained("backbone")
    vocab = {token: number for number, token in enumerate(tokens)}
    transformers.GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained("backbone")

    letters = [start + letter for start in ("", "##") for letter in string.ascii_lowercase]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    shape = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 64}
    depth = {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokens), **shape, **depth)
    with tempfile.TemporaryDirectory() as folder:
        transformers.BertModel(config).save_pretrained(folder)
        vocab = {token: number for number, token in enumerate(tokens)}
        transformers.BertTokenizer(vocab=vocab).save_pretrained(folder)
        SentenceTransformer(folder).save("text-model", create_model_card=False)


def script(call):
    """A valid reply that differs from one request to the next."""
    text, number = call.text, zlib.crc32(call.text.encode()) % 1000
    if "exactly one of these" in text:
        options = json.loads(text.rpartition("nothing else: ")[2])
        return options[number % len(options)]
    if "Write revision" in text:
        return {"reflection": "Too slow.", "task": "Time this trip.", "knowledge": "Go at 5 m/s."}
    if "open_at_night" in text:
        return {"reasoning": "It is a café.", "open_at_night": False}
    length_m = int(re.search(r"(\d+) m long", text)[1])
    ranking = [{"candidate": 2, "probability": 0.6}, {"candidate": 1, "probability": 0.3}]
    answers = {
        '"seconds"': {"seconds": length_m / (5 if "Go at 5 m/s." in text else 1)},
        '"ranking"': {"ranking": ranking},
        '"first_fix"': {"score": number / 1000, "reason": "ordinary"},
        '"purpose"': {"purpose": "work", "probability": number / 1000},
        '"euros"': {"euros": number / 10, "payment": "card", "remark": "None."},
        '"mode"': {"mode": "bike", "probability": number / 1000},
    }
    form = call.body["messages"][0]["content"].splitlines()[-1]
    reasoning = "Snow slows it." if "It is snowing." in text else f"Reason {number}."
    return {"reasoning": reasoning, **next(v for key, v in answers.items() if key in form)}


def store(name, tables):
    (folder := Path("answers", name)).mkdir(parents=True, exist_ok=True)
    for form, table in tables.items():
        table.write_parquet(folder / f"{form}.parquet", compression="uncompressed")


def store_model(name, model, city, **options):
    model.save(f"models/{name}")
    store(f"models/{name}", cases.model_answers(wl.load(f"models/{name}", **options), city))


def rounded(model):
    """Weights with their last 16 bits cleared compress to half the size."""
    weights = model.members[-1].answerer.weights
    for name, weight in weights.items():
        if weight.dim() > 1 and weight.is_floating_point():
            weights[name] = weight.bfloat16().to(weight.dtype)
    return model


def write_models(fixes, city):
    Path("models").mkdir()
    driven, modes = wl.match(wl.read_trips(fixes), city), wl.read_trips(with_modes(fixes))
    for task in cases.TASKS:
        trips = modes if task == "mode" else driven
        store_model(f"classic-{task}", wl.fit(task, trips, city, engine="classic"), city)
        model = wl.fit(task, trips, city, engine="trajcogn", **TRAINING)
        store_model(f"trajcogn-{task}", rounded(model), city)
    choices = (wl.fit("travel-time", driven, seed=seed, **TRAINING) for seed in range(20))
    store_model("blend", rounded(next(model for model in choices if "+" in model.engine)), city)


def write_road_models(city):
    small = {"text_model": "text-model", "width": 16, "samples": 4, "steps": 20}
    for name, settings in {"classes": {"embeddings": False}, "embeddings": small}.items():
        wl.roads.fit(city, **settings).save(folder := f"models/roads-{name}")
        store(folder, cases.road_answers(wl.roads.load(folder), city, name == "embeddings"))


def write_replies(city):
    with cases.serving(script):
        for name in cases.PROMPTS:
            store_model(f"trajmllm-{name}", cases.fit_prompt(name, city), city, **cases.SERVER)
        store("cached", {name: call(city) for name, call in cases.CACHED.items()})
        store("map", {"segments": cases.segment_ids(city)})
    Path("batches").mkdir()
    requests = Path(os.environ["WAYLORE_CACHE"], "requests.jsonl")
    for name in cases.BATCHES:
        cases.export_batch(name, city, requests)
        Path(f"batches/{name}.jsonl").write_text("".join(batch_output(requests, script)))
        store("batches", {name: cases.import_batch(name, city)})
    cases.export_evaluation(city, requests)
    Path("batches/evaluate.jsonl").write_text("".join(batch_output(requests, script)))
    store("batches", {"evaluate": cases.import_evaluation(city)})


def pack():
    kept = (path for path in Path().rglob("*") if path.parts[0] != "cache" and path.is_file())
    with tarfile.open(cases.ARCHIVE, "w:xz", preset=9) as archive:
        for path in sorted([*kept, *Path("cache/replies").rglob("*.reply")]):
            entry = tarfile.TarInfo(path.as_posix())  # with no owner or date
            entry.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(entry, file)


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        mock.patch.dict(os.environ, WAYLORE_CACHE=f"{folder}/cache", ACCELERATE_USE_CPU="1"),
        cases.float32(),
        # 0.1.0 would store the two pretrained folders' full paths, which no other machine has.
        mock.patch("waylore.engines.trajcogn.config.full_name", str),
        mock.patch("waylore.roads.semantic.encoder.full_name", str),
    ):
        city = wl.read_city(simulator.HELSINKI)
        fixes = write_inputs(city)
        write_pretrained()
        write_models(fixes, city)
        write_road_models(city)
        write_replies(city)
        Path("pillow.txt").write_text(version("pillow"))
        pack()


if __name__ == "__main__":
    main()
