"""What each part of trajcogn is worth on `destination`, at equal steps of fine-tuning.

Usage: python benchmarks/trajcogn_study.py TRIPS MAP [--steps N] [--pretraining-steps N] [RUN...]

Scores are on the test trips, with the paired difference from the first run and its 95% interval.
"""

import argparse
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

import waylore as wl
from waylore.engines.trajcogn.config import PARTS, PRESETS, Hyperparameters, TrajCognConfig
from waylore.engines.trajcogn.destination import TrajCognDestination
from waylore.model.splits import split_trips
from waylore.tasks import Dataset, find_task

ABLATIONS = [part for part in PARTS if part != "contrast"]
RUNS = [
    "full",
    "other-seed",
    *ABLATIONS,
    "random",
    "gru",
    "smollm2",
    "two-layers",
    "data-20",
    "data-60",
]
GRU_WIDTH = 128


class Gru(torch.nn.Module):
    """In place of the language model: one layer trained from scratch, on random word vectors."""

    def __init__(self, _, backbone):
        super().__init__()
        words = torch.randn(backbone.model.config.vocab_size, GRU_WIDTH) * 0.1
        self.register_buffer("words", words, persistent=False)
        self.lora_free = torch.nn.GRU(GRU_WIDTH, GRU_WIDTH, batch_first=True)

    def forward(self, tokens, layout):
        states = self.lora_free(tokens[layout.grid])[0].flatten(0, 1)[layout.home[layout.read]]
        return torch.nn.functional.layer_norm(states + tokens[layout.read], [GRU_WIDTH])

    def merge_lora(self):
        pass

    def cast_frozen(self, _):
        pass


def random_backbone(folder):
    torch.manual_seed(0)
    shape = AutoConfig.from_pretrained(Hyperparameters.backbone, num_hidden_layers=2)
    AutoModel.from_config(shape).save_pretrained(folder)
    AutoTokenizer.from_pretrained(Hyperparameters.backbone).save_pretrained(folder)
    return folder


def fit(run, training, config, folder):
    setting = nullcontext()
    if run in ABLATIONS:
        config = replace(config, without=(run,))
    elif run == "other-seed":
        training = replace(training, seed=1)
    elif run == "random":
        config = replace(config, backbone=random_backbone(folder))
    elif run == "smollm2":
        config = replace(config, backbone="HuggingFaceTB/SmolLM2-135M-Instruct")
    elif run == "two-layers":
        setting = patch.dict(PRESETS, fast=Hyperparameters(layers=2))
    elif run == "gru":  # another name, so that it does not meet GPT-2's pretraining in the cache
        config = replace(config, backbone=random_backbone(folder + "/gru"))
        setting = patch("waylore.engines.trajcogn.network.LoraEncoder", Gru)
    elif run.startswith("data-"):  # pretraining gets no more trips than fine-tuning does
        rows = np.random.default_rng(0).permutation(len(training.train))
        some = training.train.take(np.sort(rows[: len(rows) * int(run[5:]) // 100]))
        training = replace(training, train=some, common=None)
    with setting:
        return TrajCognDestination.fit(training, config)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("map")
    parser.add_argument("runs", nargs="*", default=RUNS, help=", ".join(RUNS))
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--pretraining-steps", type=int, default=40)
    options = parser.parse_intermixed_args()
    trips, task = wl.read_trips(options.source), find_task("destination")
    data = Dataset(wl.match(trips, wl.read_city(options.map, around=trips)))
    training, test, _, _ = split_trips(task, data, 0.1, 0)
    protocol, first = task.protocol(test, 0), None
    config = TrajCognConfig(steps=options.steps, pretraining_steps=options.pretraining_steps)
    for run in options.runs:
        start = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            model = fit(run, training, config, folder)
        spent_s = time.process_time() - start
        errors = task.errors(protocol, model.predict(protocol.questions))
        scores, error_m = task.metrics(errors), errors["error_m"].to_numpy()
        first = error_m if first is None else first
        change = error_m - first
        print(
            f"{run:14} {scores['mean_error_m']:.1f} m, {change.mean():+.1f} "
            f"± {1.96 * change.std() / len(change) ** 0.5:.1f}; Acc@5 {scores['acc5_pct']:.1f}%; "
            f"{spent_s:.0f} CPU s",
            flush=True,
        )


if __name__ == "__main__":
    main()
