"""The TrajCogn paper's tables on any trips, with paired 95% intervals against each first row.

Usage: python -m benchmarks.trajcogn_tables TRIPS MAP [TABLE...] [--preset paper] [--budget 15m]

tasks      trajcogn and `auto` against classic, on four tasks (the paper's table 2)
baselines  trajcogn against t2vec and a BERT-style encoder, each with the same budget (table 2)
parts      destination with one part left out or replaced (table 3)
labels     a share of the training trips, with and without pretraining on all (figure 5)
init       travel time from 1,000 training trips, afresh and from the model of --init
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import torch
from torch import nn

import waylore as wl
from benchmarks import trajcogn_baselines
from waylore.engines.base import Config
from waylore.engines.registry import ENGINES
from waylore.engines.trajcogn.compact import fixes, pretraining
from waylore.engines.trajcogn.compact.destination import CompactDestination
from waylore.engines.trajcogn.compact.estimator import Fitting
from waylore.engines.trajcogn.compact.network import Recurrent
from waylore.engines.trajcogn.compact.pretraining import FixModel
from waylore.engines.trajcogn.config import (
    COMPACT,
    COMPACT_PARAMS,
    PARTS,
    Hyperparameters,
    TrajCognConfig,
)
from waylore.model.blending import blends, merit, resamples, validation_scores
from waylore.model.splits import split_trips
from waylore.tasks import Dataset, find_task

TASKS = ("travel-time", "destination", "similar", "driver")
PROTOCOLS = {
    "travel-time": ("driven route", "origin and destination", "time left"),
    "recovery": find_task("recovery").protocol_names,
}
COMPACT_PARTS = ("one-target", "map", "embeddings", "lstm", "gru", "gpt2", "random-gpt2")


class Study:
    """A method for each table."""

    def __init__(self, data, options):
        self.data, self.options = data, options
        self.config = TrajCognConfig(
            options.budget, options.steps, options.pretraining_steps, preset=options.preset
        )
        self.split = cache(lambda name: split_trips(find_task(name), data, 0.1, 0))

    def fit(self, label, training, engine="trajcogn", **changes):
        """With --keep, a model that is in that folder under this label is not fitted again."""
        kind = ENGINES[engine].estimator(training.task)
        folder = self.options.keep and self.options.keep / label / training.task.name
        if folder and folder.exists():
            return kind.load(folder).predict
        start = time.process_time()
        config = replace(self.config, **changes) if engine == "trajcogn" else Config()
        model = kind.fit(training, config)
        steps = {name: n for name, n in model.settings().items() if name.endswith("steps")}
        print(f"  {label}: {time.process_time() - start:.0f} CPU s {steps or ''} {model.caveat()}")
        if folder:
            folder.mkdir(parents=True)
            model.save(folder)
        return model.predict

    def show(self, name, models, protocols=(None,), blended=None):
        """Score each, and its change from the first. `blended` is the second's weight in auto."""
        task, shares = find_task(name), self.split(name)
        trips = shares.training.validation if self.options.validation else shares.test
        for protocol in (task.protocol(trips, 0, one) for one in protocols):
            print(f"{name}: {protocol.name}, {len(protocol.rows):,} questions")
            found, rates = {}, {}
            for label, predict in models.items():
                start = time.process_time()
                found[label] = predict(protocol.questions)
                rates[label] = f"{len(protocol.rows) / (time.process_time() - start):,.0f} a CPU s"
            if blended is not None:
                found[f"auto ({blended:.0%})"] = mixes(task, *found.values())[blended]
            errors = {label: task.errors(protocol, frame) for label, frame in found.items()}
            drawn = {
                label: np.array(
                    [task.metrics(one[rows])[task.headline] for rows in resamples(one, 0)]
                )
                for label, one in errors.items()
            }
            first = next(iter(errors))
            for label, one in errors.items():
                scores, base = task.metrics(one), task.metrics(errors[first])[task.headline]
                low, high = np.quantile(drawn[label] - drawn[first], [0.025, 0.975])
                change = f"{scores[task.headline] - base:+.2f} [{low:+.2f}, {high:+.2f}]"
                listed = " ".join(f"{metric} {value:.4g}" for metric, value in scores.items())
                print(f"  {label:22} {change:26} {listed}; {rates.get(label, '')}", flush=True)

    def tasks(self):
        for name in self.options.tasks:
            training, task = self.split(name).training, find_task(name)
            models = {one: self.fit(one, training, one) for one in ("classic", "trajcogn")}
            asked = training.validation_set.questions
            choices = mixes(task, *(predict(asked) for predict in models.values()))
            scores = {w: validation_scores(training, choices[w]) for w in sorted(choices)}
            listed = (f"{w:.0%} {one[task.headline]:.4g}" for w, one in scores.items())
            print("  validation, by trajcogn's weight:", ", ".join(listed))
            weight = max(choices, key=lambda w: merit(task, scores[w]))
            self.show(name, models, PROTOCOLS.get(name, (None,)), weight)

    def baselines(self):
        for name in self.options.tasks:
            training = self.split(name).training
            models = {"trajcogn": self.fit(f"trajcogn-{self.options.budget}", training)}
            for kind in (trajcogn_baselines.T2vec, trajcogn_baselines.Bert):
                models[kind.__name__] = trajcogn_baselines.fit(kind, training, self.config.budget_s)
            self.show(name, models)

    def parts(self):
        training, is_compact = self.split("destination").training, self.options.preset == COMPACT
        parts = COMPACT_PARTS if is_compact else (*PARTS[:5], "random-gpt2")
        models = {}
        for part in ("full", *(self.options.parts or parts)):
            with ExitStack() as stack:
                if is_compact:
                    models[part] = pretrained_only(part, training, self.config, stack)
                elif part == "random-gpt2":
                    folder = random_gpt2(stack.enter_context(tempfile.TemporaryDirectory()))
                    models[part] = self.fit(part, training, backbone=folder)
                else:
                    models[part] = self.fit(part, training, without=() if part == "full" else part)
        self.show("destination", models)

    def labels(self):
        for name in (one for one in self.options.tasks if one != "similar"):  # that has no labels
            for percent in self.options.percent:
                training = self.split(name).training
                few = replace(
                    training, train=sample(training.train, len(training.train) * percent // 100)
                )
                models = {
                    f"{percent}% alone": self.fit(f"alone-{percent}", replace(few, common=None)),
                    f"{percent}% pretrained on all": self.fit(f"pretrained-{percent}", few),
                    f"{percent}% classic": self.fit(f"classic-{percent}", few, "classic"),
                }
                self.show(name, models)

    def init(self):
        """The earliest 1,000 trips train, the next 100 validate, and all others are scored."""
        task = find_task("travel-time")
        usable = self.data.take(
            np.flatnonzero(~np.any(list(task.exclusions(self.data).values()), axis=0))
        )
        train, held, test = map(
            usable.take, np.split(np.argsort(usable.trips.departure), [1_000, 1_100])
        )
        shares = self.split(task.name)
        few = replace(shares.training, train=train, validation=held, common=None)
        models = {
            "init": self.fit("init", few, init=self.options.init),
            "afresh": self.fit("afresh", few),
            "classic": self.fit("classic-1000", few, "classic"),
        }
        with patch.object(self, "split", lambda _: shares._replace(training=few, test=test)):
            self.show(task.name, models, PROTOCOLS[task.name])


def mixes(task, first, second):
    """What `auto` chooses among, by the weight of the second."""
    return {0.0: first, 1.0: second} | blends(task, first, second)


def sample(data, count):
    return data.take(np.sort(np.random.default_rng(0).permutation(len(data))[:count]))


def random_gpt2(folder):
    from transformers import AutoConfig, AutoModel, AutoTokenizer

    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.from_pretrained(Hyperparameters.backbone)).save_pretrained(
        folder
    )
    AutoTokenizer.from_pretrained(Hyperparameters.backbone).save_pretrained(folder)
    return folder


class Gpt2Layer(nn.Module):
    """GPT-2's first layer, frozen, between two linear maps that are trained."""

    def __init__(self, width, is_random):
        from transformers import AutoConfig, AutoModel

        super().__init__()
        off = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        shape = AutoConfig.from_pretrained(
            Hyperparameters.backbone, n_layer=1, activation_function="gelu_pytorch_tanh", **off
        )
        load = lambda: AutoModel.from_pretrained(Hyperparameters.backbone, config=shape)  # noqa: E731
        model = AutoModel.from_config(shape) if is_random else load()
        model.ln_f, model.wte = nn.LayerNorm(shape.n_embd, elementwise_affine=False), None
        self.frozen = [
            model.requires_grad_(False).eval()
        ]  # in a list, to stay out of the optimiser
        self.into, self.back = nn.Linear(width, shape.n_embd), nn.Linear(shape.n_embd, width)

    def forward(self, tokens):
        model = self.frozen[0].to(tokens.device)
        return self.back(model(inputs_embeds=self.into(tokens) / 4, use_cache=False)[0]) / 4


class Gru(Recurrent):
    """In place of the LSTM."""

    def __init__(self, width):
        super().__init__(width)
        self.cell = nn.GRU(width, width, batch_first=True)


def pretrained_only(part, training, config, stack):
    """The place that the compact encoder gives, with all of the budget spent on pretraining."""
    cores = {
        "lstm": lambda _: nn.Identity(),
        "gru": Gru,
        "gpt2": lambda width: Gpt2Layer(width, False),
        "random-gpt2": lambda width: Gpt2Layer(width, True),
    }
    params = replace(COMPACT_PARAMS["fixes"], batch=64 if "gpt2" in part else 256)
    if part == "embeddings":
        params = replace(params, table_gain=0.0)
    if part in cores:
        stack.enter_context(
            patch("waylore.engines.trajcogn.compact.network.Recurrent", cores[part])
        )
    if "gpt2" in part:  # or validation would take most of a short budget
        stack.enter_context(patch.object(pretraining, "_VALIDATION_SEQUENCES", 128))
    if part == "one-target":
        only = np.arange(len(fixes.LOSS_WEIGHTS)) == fixes.NEAR
        stack.enter_context(patch.object(fixes, "LOSS_WEIGHTS", (1.0 * only).tolist()))
    stack.enter_context(patch.dict(COMPACT_PARAMS, fixes=params))
    stack.enter_context(
        patch.dict("os.environ", WAYLORE_CACHE=stack.enter_context(tempfile.TemporaryDirectory()))
    )
    trips = Dataset(training.train.trips, None if part == "map" else training.train.map)
    model = CompactDestination()
    model.fixes = Fitting(replace(training, train=trips, common=None), config).pretrain(
        FixModel, 1.0
    )
    print(f"  {part}: {model.fixes.steps} steps of {params.batch}", flush=True)

    def predict(questions):
        found = model.queries(questions, np.arange(len(questions)))
        lon, lat = model.fixes.vocabulary.frame.to_degrees(
            *(found.here + found.move).double().cpu().numpy().T
        )
        return pl.DataFrame({"lon": lon, "lat": lat})

    return predict


def parse(words=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("source")
    parser.add_argument("map")
    parser.add_argument("tables", nargs="*", default=["tasks", "baselines", "parts", "labels"])
    parser.add_argument("--preset", default=COMPACT)
    parser.add_argument("--budget", default="15m", help="for each model")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--pretraining-steps", type=int)
    parser.add_argument(
        "--cpu-clock", action="store_true", help="count the budget in processor time"
    )
    parser.add_argument("--validation", action="store_true", help="score the validation trips")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--parts", nargs="+")
    parser.add_argument("--percent", nargs="+", type=int, default=[60, 20, 5])
    parser.add_argument("--init", type=Path)
    parser.add_argument(
        "--keep", type=Path, help="a folder for the fitted models, to score them again"
    )
    return parser.parse_args(words)


def run(data, options):
    study = Study(data, options)
    with patch.object(
        time, "monotonic", time.process_time if options.cpu_clock else time.monotonic
    ):
        for table in options.tables:
            getattr(study, table)()


def main():
    options = parse()
    trips = wl.read_trips(options.source)
    run(Dataset(wl.match(trips, wl.read_city(options.map, around=trips))), options)


if __name__ == "__main__":
    main()
